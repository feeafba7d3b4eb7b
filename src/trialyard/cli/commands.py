"""The subcommands. Each imports what it needs only when it runs."""

import typer

from trialyard.cli import (
    check,
    data,
    evaluate,
    export,
    init,
    ls,
    predict,
    report,
    rerun,
    results,
    resume,
    rm,
    run,
    serve,
    sweep,
    tune,
    ui,
)


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Tune PyTorch and Lightning models on NNI.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    searching = (tune.tune, run.run, resume.resume, rerun.rerun, init.init, data.data, check.check)
    # Its flags end where the command starts, even without `--`.
    app.command(context_settings={"allow_interspersed_args": False})(sweep.sweep)
    reading = (ls.ls, rm.rm, results.results, report.report)
    shipping = (export.export, predict.predict, evaluate.evaluate, serve.serve)
    for command in (*searching, ui.ui, *reading, *shipping):
        app.command()(command)
    return app

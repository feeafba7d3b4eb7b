"""The `trialyard` command. Each subcommand imports what it needs only when it runs."""

import sys

import typer

from trialyard.cli import (
    check,
    data,
    export,
    init,
    predict,
    report,
    rerun,
    results,
    resume,
    run,
    sweep,
    tune,
)
from trialyard.errors import TrialyardError


def main() -> None:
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
    for command in (*searching, results.results, report.report, export.export, predict.predict):
        app.command()(command)
    try:
        app()
    except TrialyardError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)

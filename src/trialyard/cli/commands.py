"""Builds the `trialyard` application. Each command imports what it needs only when it runs."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import typer
from typer.core import TyperGroup

from trialyard.cli.experiments import ls, report, results, rm, ui
from trialyard.cli.model import evaluate, export, predict, serve
from trialyard.cli.search import attach, check, data, init, rerun, resume, run, sweep
from trialyard.cli.tune import tune

TASKS: dict[str, tuple[Callable[..., None], ...]] = {
    "Start a search": (sweep, tune, run),
    "Prepare one": (init, check, data),
    "Watch it and read its results": (ui, attach, ls, results, report),
    "Go on with it, or delete it": (resume, rerun, rm),
    "Use its model": (export, predict, evaluate, serve),
}


class _ByTask(TyperGroup):
    """Lists the commands in `--help` under the task that they serve."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for task, functions in TASKS.items():
            names = (function.__name__ for function in functions)
            rows = [(one.ljust(width), self.commands[one].get_short_help_str(200)) for one in names]
            with formatter.section(task):
                formatter.write_dl(rows)


def build_app() -> typer.Typer:
    app = typer.Typer(
        cls=_ByTask,
        help="Tune your own script, function or data, and end with a model that you can use.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in chain(*TASKS.values()):
        # A sweep's flags end where the user's command starts, even without `--`.
        settings = {"allow_interspersed_args": command is not sweep}
        app.command(context_settings=settings)(command)
    return app

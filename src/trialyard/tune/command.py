"""Runs a planned search, and leaves its model and its report."""

import gc
import os
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path

from trialyard.core.status import Status
from trialyard.errors import TrialyardError
from trialyard.images.recipe import DEADLINE_VARIABLE
from trialyard.report.page import write_report
from trialyard.results.experiment import Experiment
from trialyard.runner.search import SearchEnded, SearchFailed, run_search
from trialyard.text import duration, printable
from trialyard.tune.budget import Budget
from trialyard.tune.output import REPORT
from trialyard.tune.search import CONFIG, Search, write_search

LEAST_SECONDS = 2  # no trial ends sooner after the start of a search

Conclude = Callable[[Experiment, Path], list[str]]  # writes the bundle, and says what it holds


def search_and_export(
    search: Search, conclude: Conclude, folder: Path, budget: Budget, port: int | None
) -> None:
    _say(search.lines)
    for warning in search.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    overtime = search.overtime * budget.seconds
    config = write_search(search, folder)
    if budget.left + overtime < LEAST_SECONDS:
        spent = time.time() - budget.started
        late = budget.too_small(f"getting the data ready took {duration(spent)}", needed=3 * spent)
        if search.needs_trial:
            raise late
        print(f"warning: there is no search and no report, since {late}", file=sys.stderr)
        _say(["", *conclude(Experiment(search.name, folder, config={}, trials=[]), folder)])
        _say_what_next(folder, budget)
        return

    os.environ[DEADLINE_VARIABLE] = repr(budget.deadline)
    ended: SearchEnded | None = None
    try:
        experiment = run_search(config, port=port, deadline=budget.deadline, overtime=overtime)
    except SearchEnded as error:
        experiment, ended = error.experiment, error
    gc.freeze()  # or Python spends seconds of the budget on collecting torch's objects as it exits
    if experiment.why_no_best():
        _refuse_failure(experiment, ended)
        if search.needs_trial:
            raise budget.too_small("no trial finished in it")

    _say(["", experiment.headline(), *conclude(experiment, folder)])
    write_report(experiment, folder / REPORT)
    _say_what_next(folder, budget)
    if ended:
        raise ended


def _say_what_next(folder: Path, budget: Budget) -> None:
    report, config = folder / REPORT, folder / CONFIG
    _say(
        [
            "",
            f"Wrote the model to {folder} in {duration(time.time() - budget.started)}. Next:",
            f"  trialyard predict {shlex.quote(str(folder))} INPUT",
            *([f"  open {report} in a browser"] if report.exists() else []),
            f"  trialyard run {shlex.quote(str(config))}   # to search again, after any edit",
        ]
    )


def _refuse_failure(experiment: Experiment, ended: SearchEnded | None) -> None:
    """Of a search with no result. It passes if only its time was short."""
    if any(trial.status in (Status.FAILED, Status.DIVERGED) for trial in experiment.trials):
        raise TrialyardError(f"{experiment.why_no_best()}\nThe logs are in {experiment.folder}")
    if isinstance(ended, SearchFailed):
        raise ended
    if ended:
        raise SearchEnded("stopped before a trial had finished", experiment, ended.exit_code)


def _say(lines: list[str]) -> None:
    print(*map(printable, lines), sep="\n", flush=True)

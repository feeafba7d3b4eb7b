"""Runs a planned search, and leaves its model and its report."""

import gc
import os
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path

from trialyard.bundles.export import export
from trialyard.errors import TrialyardError
from trialyard.launch.foreground import SearchEnded, SearchFailed, run_search
from trialyard.report import write_report
from trialyard.results.experiment import Experiment
from trialyard.results.records import flattened
from trialyard.results.text import assignments, brief, duration, printable
from trialyard.tune.budget import DEADLINE_VARIABLE, Budget
from trialyard.tune.output import REPORT
from trialyard.tune.search import Search, write_search

LEAST_SECONDS = 2  # no trial ends sooner after the start of a search

Conclude = Callable[[Experiment, Path], list[str]]  # writes the bundle, and says what it holds


def search_and_export(
    search: Search, conclude: Conclude, folder: Path, budget: Budget, port: int | None
) -> None:
    _say(search.lines)
    for warning in search.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    end = budget.deadline + search.overtime * budget.seconds
    if end - time.time() < LEAST_SECONDS:
        spent = time.time() - budget.started
        raise budget.too_small(f"getting the data ready took {duration(spent)}", needed=3 * spent)

    config = write_search(search, folder)
    os.environ[DEADLINE_VARIABLE] = repr(budget.deadline)
    ended: SearchEnded | None = None
    try:
        experiment = run_search(config, port=port, deadline=end)
    except SearchEnded as error:
        experiment, ended = error.experiment, error
    gc.freeze()  # or Python spends seconds of the budget on collecting torch's objects as it exits
    if experiment.why_no_best():
        raise _why_no_model(experiment, ended, budget)

    _say(["", experiment.headline(), *conclude(experiment, folder)])
    write_report(experiment, folder / REPORT)
    _say(
        [
            "",
            f"Wrote the model to {folder} in {duration(time.time() - budget.started)}. Next:",
            f"  trialyard predict {shlex.quote(str(folder))} INPUT",
            f"  open {folder / REPORT} in a browser",
            f"  trialyard run {shlex.quote(str(config))}   # to search again, after any edit",
        ]
    )
    if ended:
        raise ended


def export_network(experiment: Experiment, folder: Path) -> list[str]:
    manifest, best = export(experiment, folder, overwrite=True), experiment.best()
    return [
        f"Best: trial {best.number}, score {brief(best.score)}",
        f"  {assignments(flattened(best.parameters))}",
        *(f"  {split}: {assignments(scores)}" for split, scores in manifest.scores.items()),
    ]


def _why_no_model(
    experiment: Experiment, ended: SearchEnded | None, budget: Budget
) -> TrialyardError:
    if any(trial.status in ("FAILED", "DIVERGED") for trial in experiment.trials):
        return TrialyardError(f"{experiment.why_no_best()}\nThe logs are in {experiment.folder}")
    if isinstance(ended, SearchFailed):
        return ended
    if ended:
        return SearchEnded("stopped before a trial had finished", experiment, ended.exit_code)
    return budget.too_small("no trial finished in it")


def _say(lines: list[str]) -> None:
    print(*map(printable, lines), sep="\n", flush=True)

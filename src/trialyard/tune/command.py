"""The driver of `trialyard tune`: read and prepare, search, select and export, report."""

import gc
import os
import shlex
import sys
import time
from pathlib import Path

from trialyard.config.cluster import Cluster
from trialyard.core.status import Status
from trialyard.errors import InputError, TrialyardError
from trialyard.images.recipe import DEADLINE_VARIABLE
from trialyard.report.page import write_report
from trialyard.results.experiment import Experiment
from trialyard.runner.search import SearchEnded, SearchFailed, run_search
from trialyard.tables.options import is_table
from trialyard.text import duration, printable
from trialyard.tune.budget import Budget
from trialyard.tune.cluster import fit_cluster, on_cluster
from trialyard.tune.output import REPORT, output_folder
from trialyard.tune.search import CONFIG, PREPARED, Search, write_search
from trialyard.tune.task import Request, Task

LEAST_SECONDS = 2  # no trial ends sooner after the start of a search


def tune_model(
    request: Request, *, port: int | None, force: bool, cluster: Cluster | None = None
) -> None:
    data, folder = request.data, request.folder
    if not data:
        raise InputError("DATA is empty; give a table, an image folder or a data set's name")
    if Path(data).expanduser().resolve().is_relative_to(folder.resolve() / PREPARED):
        raise InputError(f"the search would replace {folder / PREPARED}; choose another folder")
    with output_folder(folder, force):
        task = _task_for(request)
        if cluster:
            cluster, capacity = fit_cluster(cluster, task)
            search = on_cluster(task.prepare(capacity), cluster, capacity)
        else:
            search = task.prepare(None)
        search_and_export(task, search, request, port)


def _task_for(request: Request) -> Task:
    """Each is imported late, to spare it the other's libraries."""
    if is_table(request.data):
        from trialyard.tune.tables import TableTask

        return TableTask(request)
    # On a busy machine, threads that spin while they wait for each other are many times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    from trialyard.tune.images import ImageTask

    return ImageTask(request)


def search_and_export(task: Task, search: Search, request: Request, port: int | None) -> None:
    folder, budget = request.folder, request.budget
    _say(*search.lines)
    for warning in search.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    overtime = task.overtime * budget.seconds
    config = write_search(search, folder)
    if budget.left + overtime < LEAST_SECONDS:
        spent = time.time() - budget.started
        late = budget.too_small(f"getting the data ready took {duration(spent)}", needed=3 * spent)
        if task.needs_trial:
            raise late
        print(f"warning: there is no search and no report, since {late}", file=sys.stderr)
        _say("", *task.export(Experiment(search.name, folder, config={}, trials=[])))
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
        if task.needs_trial:
            raise budget.too_small("no trial finished in it")

    _say("", experiment.headline(), *task.export(experiment))
    write_report(experiment, folder / REPORT)
    _say_what_next(folder, budget)
    if ended:
        raise ended


def _say_what_next(folder: Path, budget: Budget) -> None:
    report, config = folder / REPORT, folder / CONFIG
    _say(
        "",
        f"Wrote the model to {folder} in {duration(time.time() - budget.started)}. Next:",
        f"  trialyard predict {shlex.quote(str(folder))} INPUT",
        *([f"  open {report} in a browser"] if report.exists() else []),
        f"  trialyard run {shlex.quote(str(config))}   # to search again, after any edit",
    )


def _refuse_failure(experiment: Experiment, ended: SearchEnded | None) -> None:
    """Of a search with no result. It passes if only its time was short."""
    if any(trial.status in (Status.FAILED, Status.DIVERGED) for trial in experiment.trials):
        raise TrialyardError(f"{experiment.why_no_best()}\nThe logs are in {experiment.folder}")
    if isinstance(ended, SearchFailed):
        raise ended
    if ended:
        raise SearchEnded("stopped before a trial had finished", experiment, ended.exit_code)


def _say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", flush=True)

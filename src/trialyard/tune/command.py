"""The driver of `trialyard tune`: read and prepare, search, select and export, report."""

import contextlib
import gc
import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from nni.experiment.management import generate_experiment_id

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import DATABASE, experiments_home, make_experiment_folder
from trialyard.core.process import interruptible, usable_cores
from trialyard.core.status import Status
from trialyard.core.text import duration, printable
from trialyard.engine.backends.ray.connection import query_node_sizes
from trialyard.engine.config import TIME, TUNER
from trialyard.engine.config.cluster import Cluster
from trialyard.engine.nni_fixes.runtime import shorten_spins
from trialyard.engine.runner.search import (
    SearchEnded,
    SearchFailed,
    raised_limits,
    resume_search,
    run_search,
)
from trialyard.models.bundles.folder import USE_FORCE, bundle_stamp, output_folder, refuse_existing
from trialyard.results.experiment import Experiment
from trialyard.tables.options import is_table
from trialyard.trial import DEADLINE_VARIABLE
from trialyard.tune.output import (
    REPORT,
    WORK,
    publish,
    read_unfinished,
    relocated,
    search_to_resume,
    store_config,
    write_record,
)
from trialyard.tune.task import CONFIG, PREPARED, Budget, Request, Search, Task, write_search

MIN_SECONDS = 2  # no trial ends sooner after the start of a search

Searched = tuple[Experiment | None, SearchEnded | None]  # if there was time; if it ended early


def tune_model(
    request: Request,
    *,
    port: int | None,
    force: bool,
    resume: bool = False,
    cluster: Cluster | None = None,
) -> None:
    data, folder = request.data, request.folder
    if not data:
        raise InputError("DATA is empty; give a table, an image folder or a data set's name")
    for own in (PREPARED, WORK):
        if Path(data).expanduser().resolve().is_relative_to(folder.resolve() / own):
            raise InputError(f"the search would replace {folder / own}; choose another folder")
    request = replace(request, folder=folder / WORK)
    outcome = partial(_outcome, folder, bundle_stamp(folder))
    with interruptible(outcome), output_folder(folder):
        if unfinished := search_to_resume(request, cluster, resume=resume, force=force):
            request = replace(request, budget=unfinished.rest_of(request.budget))
        else:
            shutil.rmtree(request.folder, ignore_errors=True)
            if not force:
                refuse_existing(folder, USE_FORCE)
        with _working_in(request.folder, outcome), _new_experiment() as home:
            task = _task_for(request)
            if unfinished:
                experiment, ended = _resume(task, request, cluster, unfinished.experiment, port)
            else:
                experiment, ended = _start(task, request, cluster, home, port)
            if experiment:
                lines = _export(task, request, experiment, ended)
            else:
                lines = task.export(Experiment(request.data, home, config={}, trials=[]))
            publish(folder, experiment)
    _say("", *lines)
    _say_what_next(folder, request.budget)
    if ended:
        raise ended


@contextlib.contextmanager
def _working_in(work: Path, outcome: Callable[[], str]) -> Iterator[None]:
    """Make the folder `work`.

    After a failure, keep it only if it has finished trials, and say so.
    """
    try:
        try:
            work.mkdir(exist_ok=True)
            yield
        except OSError as error:
            raise TrialyardError(f"{error.filename or work.parent}: {error.strerror}") from None
        finally:
            found = read_unfinished(work)
            if not found or found.experiment.why_no_best():
                shutil.rmtree(work, ignore_errors=True)
    except TrialyardError as error:
        if work.exists() or not isinstance(error, InputError):
            error.args = (f"{error}\n{outcome()}",)
        raise


@contextlib.contextmanager
def _new_experiment() -> Iterator[Path]:
    """Make a new experiment's folder. The rows put there stay only if its search begins."""
    home = experiments_home() / generate_experiment_id()
    make_experiment_folder(home)
    try:
        yield home
    finally:
        if not (home / DATABASE).exists():
            shutil.rmtree(home / PREPARED, ignore_errors=True)
            with contextlib.suppress(OSError):
                home.rmdir()


def _outcome(folder: Path, stamp_before: bytes | None) -> str:
    """Say what a failure has left."""
    if bundle_stamp(folder) != stamp_before:
        return f"{folder} holds the new model."
    state = f"{folder} keeps its earlier model." if stamp_before else "no model was written."
    if found := read_unfinished(folder / WORK):
        return f"{state} The finished trials are kept; go on with:\n  {found.command}"
    return f"{state} Run the command again to start anew."


def _task_for(request: Request) -> Task:
    """Choose the task. Each is imported late, to spare it the other's libraries."""
    if is_table(request.data) and request.images.image is None:
        from trialyard.tune.tables import TableTask

        if request.gpus:
            raise InputError("--gpus is for images; the models of a table train on the CPU")
        return TableTask(request)
    shorten_spins()  # before torch loads
    from trialyard.tune.images import ImageTask

    return ImageTask(request)


def _start(
    task: Task, request: Request, cluster: Cluster | None, home: Path, port: int | None
) -> Searched:
    budget = request.budget
    if cluster:
        fitted, capacity = fit_cluster(cluster, task)
        search = on_cluster(task.prepare(capacity, home / PREPARED), fitted, capacity)
    else:
        search = task.prepare(None, home / PREPARED)
    _say(*search.lines)
    for warning in search.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    if not _has_time(task, budget):
        spent = time.time() - budget.started
        late = budget.too_small(f"getting the data ready took {duration(spent)}", needed=3 * spent)
        if task.needs_trial:
            raise late
        print(f"warning: there is no search and no report, since {late}", file=sys.stderr)
        return None, None
    config = write_search(search, request.folder)
    write_record(request, cluster, home)
    return _search(partial(run_search, config, port=port, id_=home.name), task, budget)


def _resume(
    task: Task, request: Request, cluster: Cluster | None, experiment: Experiment, port: int | None
) -> Searched:
    budget = request.budget
    if not _has_time(task, budget):
        _say(f"The budget is spent, so the model comes from the trials of {experiment.id} so far.")
        return experiment, None
    _say(f"Going on with {experiment.id} for {duration(max(0, budget.left))}.")
    store_config(experiment := relocated(experiment, request.folder))  # it may have been moved
    seconds = max(1, budget.left)
    changes = raised_limits(experiment, None, seconds) if experiment.config.get(TIME) else {}
    write_record(request, cluster, experiment.folder)
    return _search(partial(resume_search, experiment, changes, port=port), task, budget)


def _has_time(task: Task, budget: Budget) -> bool:
    return budget.left - task.spare + task.overtime * budget.seconds >= MIN_SECONDS


def _search(run: Callable[..., Experiment], task: Task, budget: Budget) -> Searched:
    deadline = budget.deadline - task.spare
    os.environ[DEADLINE_VARIABLE] = repr(deadline)
    try:
        return run(deadline=deadline, overtime=task.overtime * budget.seconds), None
    except SearchEnded as error:
        return error.experiment, error
    finally:
        gc.freeze()  # or Python spends seconds of the budget on collecting objects as it exits


def _export(
    task: Task, request: Request, experiment: Experiment, ended: SearchEnded | None
) -> list[str]:
    if experiment.why_no_best():
        _refuse_failure(experiment, ended)
        if task.needs_trial:
            raise request.budget.too_small("no trial finished in it")
    return [experiment.headline(), *task.export(experiment)]


def _say_what_next(folder: Path, budget: Budget) -> None:
    report, config = folder / REPORT, folder / CONFIG
    again = f"  trialyard run {shlex.quote(str(config))}   # to search again, after any edit"
    _say(
        "",
        f"Wrote the model to {folder} in {duration(time.time() - budget.started)}. Next:",
        f"  trialyard predict {shlex.quote(str(folder))} INPUT",
        *([f"  open {report} in a browser"] if report.exists() else []),
        *([again] if config.exists() else []),
    )


def _refuse_failure(experiment: Experiment, ended: SearchEnded | None) -> None:
    """Raise the cause of a search without a result, unless only its time was short."""
    if any(trial.status in (Status.FAILED, Status.DIVERGED) for trial in experiment.trials):
        raise TrialyardError(f"{experiment.why_no_best()}\nThe logs are in {experiment.folder}")
    if isinstance(ended, SearchFailed):
        raise ended
    if ended:
        raise SearchEnded("stopped before a trial had finished", experiment, ended.exit_code)


def _say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", flush=True)


# Suits a search to a Ray cluster.

MAX_AT_ONCE = 64


def fit_cluster(cluster: Cluster, task: Task) -> tuple[Cluster, int]:
    """Return what each trial asks for, and how many of them run at once."""
    sizes = query_node_sizes(cluster)
    if task.uses_all_cores and not cluster.has_chosen_cpus:  # the plan rests on this machine
        most = max(cpus for cpus, gpus in sizes if gpus >= cluster.gpus)
        cluster = Cluster(cluster.address, min(usable_cores(), most), cluster.gpus)
    return cluster, min(cluster.capacity(sizes), MAX_AT_ONCE)


def on_cluster(search: Search, cluster: Cluster, capacity: int) -> Search:
    # A staged search needs each trial's result before the last one starts.
    count = capacity if search.tuner == TUNER else 1
    line = f"Cluster: {cluster.address}; {count} at once, each with {cluster.needs}."
    return replace(search, lines=[*search.lines, line], concurrency=count, cluster=cluster)

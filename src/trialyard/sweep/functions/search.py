"""`trialyard.optimize`, a search over the argument of a function, and its result."""

import functools
import html
import inspect
import os
import shlex
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import OUTPUT, STDERR
from trialyard.core.objective import DIRECTIONS, Direction, Objective, listed
from trialyard.core.space import is_alike
from trialyard.core.text import assignments, brief, parse_duration, printable, say
from trialyard.engine.backends.warm import forks
from trialyard.engine.config.algorithms import check_space
from trialyard.engine.config.cluster import Cluster, Slurm, chosen_place
from trialyard.engine.config.files import Findings, trial_command
from trialyard.engine.nni_fixes.python_api import hide_traceback
from trialyard.engine.runner.search import (
    SearchEnded,
    SearchInterrupted,
    check_cluster,
    resume_search,
)
from trialyard.results.code import Revision, read_revisions, record_revision
from trialyard.results.experiment import Experiment, open_experiment
from trialyard.results.folders import folders_named, refuse_in_use
from trialyard.results.records import by_cause, log_tail
from trialyard.search.arguments import Names
from trialyard.sweep import search
from trialyard.sweep.code import code_of
from trialyard.sweep.functions import optuna_trial, pickling
from trialyard.sweep.functions.space import Space, labelled, read_space
from trialyard.sweep.output.curve import LAST

if TYPE_CHECKING:
    import pandas as pd

MODULE = "trialyard.sweep.function_trial"
JOB = "function.pickle"  # in the experiment's folder
TRACEBACK_BYTES = 8000
SHOWN_TRIALS = 5

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class BestTrial:
    """The best trial of a search, as `Result.best` gives it.

    Attributes
    ----------
    number : int
        The trial's number, counted from 0.
    parameters : dict
        The parameters as the function got them, with nested dicts and objects in place.
    score : float
        The value of the first goal.
    metrics : dict
        All metrics of its result. The score is also under the key "default".
    folder : pathlib.Path
        The folder with the files that the trial saved.
    """

    number: int
    parameters: dict[str, Any]  # as the function got them
    score: float
    metrics: dict[str, Any] = field(repr=False)
    folder: Path = field(repr=False)  # with the files that it saved


class Result:
    """The outcome of `trialyard.optimize`. It prints as a summary, and in a notebook as a table.

    Attributes
    ----------
    id : str
        The experiment's id, which `trialyard.load_results` and the commands take.
    best : BestTrial or None
        The best trial, with its `number`, `parameters`, `score`, `metrics` and `folder`. It is
        None if no trial has finished within the limits of `require`.
    trials : pandas.DataFrame
        One row for each trial, the best first, as `trialyard.load_results` returns them.
    front : pandas.DataFrame
        The rows of `trials` on the Pareto front of the goals.

    Examples
    --------
    >>> result = trialyard.optimize(lambda p: p["x"] ** 2, {"x": [1, 2, 3]}, minimize="loss")
    >>> result.best.parameters, result.best.score
    ({'x': 1}, 1.0)
    >>> len(result.trials)
    3
    """

    def __init__(self, experiment: Experiment, space: Space) -> None:
        from trialyard.results.formats import as_frame  # no trial should wait for pandas

        self.id: str = experiment.id
        self.trials: pd.DataFrame = as_frame(experiment)
        on_front = self.trials["id"].isin([trial.id for trial in experiment.front()])
        self.front: pd.DataFrame = self.trials[on_front].reset_index(drop=True)
        self.best: BestTrial | None = None
        self._lines = [experiment.headline()]
        self._shown = (
            self.front if len(experiment.objective.goals) > 1 else self.trials[:SHOWN_TRIALS]
        )
        if problem := experiment.why_no_best():
            self._lines.append(problem)
        else:
            best = experiment.best()
            assert best.score is not None
            folder = best.folder / OUTPUT
            parameters = space.values(best.parameters, folder if space.specs else None)
            parameters |= optuna_trial.chosen_objects(best.folder)
            self.best = BestTrial(best.number, parameters, best.score, best.metrics, folder)
            values = assignments(best.parameters)
            self._lines.append(f"Best: trial {best.number}, score {brief(best.score)}, {values}")

    def __repr__(self) -> str:
        return "\n".join(self._lines)

    def _repr_html_(self) -> str:
        shown = self._shown.drop(columns=["id", "curve", "error"])
        lines = "<br>".join(map(html.escape, self._lines))
        return f"<p>{lines}</p>{shown.to_html(index=False)}"


class _WrittenFirst(list[str]):
    """The metrics to minimize, in a call that names them before those to maximize."""


def _noting_the_order_of_goals(function: Function) -> Function:
    """Let `optimize` know the order of its keywords, which is that of an objective's tuple."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if [name for name in keywords if name in DIRECTIONS] == ["minimize", "maximize"]:
            keywords["minimize"] = _WrittenFirst(listed(keywords["minimize"]))
        return function(*arguments, **keywords)

    return cast(Function, call)


@_noting_the_order_of_goals
def optimize(
    function: Callable[[Any], Any],
    space: Mapping[str, Any] | None = None,
    *,
    maximize: Names = None,
    minimize: Names = None,
    require: Names = None,
    trials: int | None = None,
    budget: str | float | None = None,
    jobs: int = 1,
    name: str | None = None,
    seed: int | None = None,
    start: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    ray: str | None = None,
    slurm: str | None = None,
    score: str = LAST,
    progress: str | None = None,
    grace: float | None = None,
    early_stopping: bool = True,
    timeout: str | float | None = None,
    reuse_workers: bool = False,
    gpus: float | None = None,
) -> Result:
    """Search `space` for the parameters with which `function(parameters)` scores best.

    Each trial is a process of its own, which works in a copy of the working folder. The search is
    an ordinary experiment, so the dashboard, `trialyard results` and `trialyard resume` work on it.

    Parameters
    ----------
    function : callable
        Takes a dict of parameters, and returns a number or a dict of metrics. A generator yields
        one of those after each epoch, which lets poor trials be stopped early. The function and
        all that it refers to must be picklable by cloudpickle.

        With no `space`, it is an Optuna objective: it takes a trial, asks that for its parameters
        with `suggest_float`, `suggest_int` and `suggest_categorical`, and may `report` scores and
        raise `optuna.TrialPruned`. For several goals it returns a tuple, in the order in which
        this call names them, or a dict.
    space : dict, optional
        For each parameter, a distribution such as "loguniform(1e-5, 1e-1)", "uniform(0, 1)",
        "int(1, 8)", "logint(16, 1024)" or "choice(adam, sgd)"; a list of options; a dict of
        further parameters; NNI's `{"_type": ..., "_value": ...}`; or a constant. "{trial_dir}" in
        a text stands for the folder of the trial's files. "uniform(0, 1) if optimizer=sgd" exists
        only under that option, and "{lr}" or "{lr}/10" follows another parameter.
    maximize, minimize : str or list of str, optional
        The metrics to optimize, of which one at least must be given. The score is the first to
        maximize, or else the first to minimize. A bare number from the function takes its name.
    require : str or list of str, optional
        Limits that the best trial must meet, such as "latency_ms <= 5".
    trials : int, optional
        The number of trials. The default is 30, or no limit if there is a `budget`.
    budget : str or float, optional
        The time for the search, such as "10m", or in seconds.
    jobs : int, default=1
        The number of trials that run at once.
    name : str, optional
        The experiment's name, by default the function's. A name that was given before goes on
        with that search, unless the function or its data have changed. `trials` is then the total.
    seed : int, optional
        Seeds the tuner, from 0 to 2**31 - 1. Each trial starts with `random`, NumPy and torch
        seeded by this, or 0, plus its number. Without it, the tuner's suggestions vary by call.
    start : dict or list of dict, optional
        Points to try first, written as the function gets them. They may leave parameters out.
    ray : str, optional
        The address of a Ray cluster on which the trials run, as "HOST:PORT" or "ray://HOST:PORT".
    slurm : str, optional
        The options of `sbatch`, such as "--partition gpu --gpus 1 --time 60", with which each trial
        runs as a Slurm job. The nodes must share this machine's folders. Not with `ray` or `gpus`.
    gpus : float, optional
        The GPUs that each trial reserves, or a share of one, such as 0.5. With 0, trials see none.
        By default, several jobs on this machine get one card each, and a single job sees all.
    score : {"last", "best", "mean:K"}, default="last"
        Which of the yielded values is a trial's result. "mean:3" averages the last three.
    progress : str, optional
        The name of a yielded metric that is the share of the training done, from 0 to 1. Trials
        of different lengths are compared at the same share.
    grace : float, optional
        The share of its length before which no trial is stopped early.
    early_stopping : bool, default=True
        Whether to stop trials that cannot win.
    timeout : str or float, optional
        The time after which a trial is stopped, such as "10m", or in seconds.
    reuse_workers : bool, default=False
        Whether a process goes on to the next trial once its own has succeeded. That is faster,
        but the next trial finds what the function has changed in memory. Not on a cluster.

    Returns
    -------
    Result
        `best` has the best trial's `parameters`, `score`, `metrics` and `folder`, `trials` is a
        DataFrame of all trials, `front` its Pareto front, and `id` the experiment's id. After
        Ctrl-C it holds what has finished.

    Raises
    ------
    InputError
        A ValueError, if an argument is invalid or the function cannot be pickled. No trial has
        then started.
    TrialyardError
        If the first trials all fail, with the traceback of one, or if the search has to stop.

    Examples
    --------
    >>> import trialyard
    >>> def objective(params):
    ...     weight = 0.0
    ...     for epoch in range(20):
    ...         weight -= params["lr"] * (weight - 1)
    ...         yield {"val_loss": (weight - 1) ** 2}
    >>> space = {"lr": "loguniform(1e-3, 1)"}
    >>> result = trialyard.optimize(objective, space, minimize="val_loss", trials=12, seed=0)
    >>> result.best.score < 0.01
    True
    """
    try:
        objective = search.objective_of(maximize, minimize, require, flag='{}="NAME"')
        seconds = None if budget is None else parse_duration("budget", str(budget))
        cluster = chosen_place(slurm, ray or None, gpus=gpus)
        limits = search.Limits(trials, seconds, jobs, None if cluster else gpus)
        longest = None if timeout is None else parse_duration("timeout", str(timeout))
        rules = search.Rules(score, progress, grace, early_stopping, longest)
        _check(function, name, seed)
        flags = rules.trial_flags(objective, seed) + _worker_flags(reuse_workers, cluster)
        job = pickling.Job(function, _checked_space(space, start))
        if space is None:
            flags += _returned_goals(
                job.inner_function, objective, isinstance(minimize, _WrittenFirst)
            )
        experiment = _search(job, objective, limits, rules, name, seed, flags, cluster)
    except InputError:
        hide_traceback()
        raise
    _show_failures(experiment)
    if space is None:
        _warn_of_changed_starts(experiment, job.space.starts)
    if experiment.trials and (problem := experiment.why_no_best()):
        print(f"warning: {problem}", file=sys.stderr)
    if note := search.note_on_best_value(experiment, 'score="best"'):
        say(note)
    for doubt in experiment.caveats():
        say(f"Note: {doubt}")
    return Result(experiment, job.space)


def _check(function: Any, name: Any, seed: Any) -> None:
    """Raise `InputError` for a call from within a trial, or for a bad function, name or seed."""
    if os.environ.get(pickling.TRIAL_VARIABLE) or MODULE in sys.orig_argv:
        raise InputError("a trial calls optimize again; call it under `if __name__ == '__main__':`")
    try:
        inspect.signature(function).bind({})
    except (TypeError, ValueError):
        raise InputError(
            f"the function must take one argument, its parameters or its trial; "
            f"got {function!r:.80}"
        ) from None
    if name is not None and not (isinstance(name, str) and name):
        raise InputError(f"name must be text, got {name!r}")
    if seed is not None and not (type(seed) is int and 0 <= seed < 2**31):
        raise InputError(f"seed must be a whole number from 0 to 2^31 - 1, got {seed!r}")


def _worker_flags(reuse_workers: Any, cluster: Cluster | Slurm | None) -> list[str]:
    if not isinstance(reuse_workers, bool):
        raise InputError(f"reuse_workers must be True or False, got {reuse_workers!r}")
    if reuse_workers and cluster:
        where = cluster.flags()[0].lstrip("-")
        raise InputError(f"reuse_workers is for trials on this machine; leave it out, or `{where}`")
    return [forks.FLAG] * reuse_workers


def _checked_space(given: Mapping[str, Any] | None, start: Any) -> Space:
    """Return the space with its first points. That of an Optuna objective is still empty."""
    points = listed(start)
    if not all(isinstance(point, Mapping) and point for point in points):
        raise InputError(
            f'start must be a list of points, as in [{{"lr": 0.1}}]; got {start!r:.80}'
        )
    if given is None:
        stored = [{name: labelled([x])[0][0] for name, x in point.items()} for point in points]
        return Space(starts=stored)
    space, findings = read_space(given), Findings("space")
    check_space(space.specs, {}, findings)
    findings.raise_errors()
    for place, point in enumerate(points):
        space.add_start(point, f"start[{place}]")
    return space


def _returned_goals(function: Any, objective: Objective, minimizes_first: bool) -> list[str]:
    """Return the flags that name the values of an Optuna objective, in their order."""
    if inspect.isgeneratorfunction(function):
        raise InputError("a generator needs a space; an Optuna objective calls trial.report")
    first = Direction.MINIMIZE if minimizes_first else Direction.MAXIMIZE
    goals = sorted(objective.goals, key=lambda goal: goal.direction is not first)
    if len(goals) > 1:
        optuna_trial.check_order(function, goals)
        say(f"The objective's values are read as ({', '.join(goal.metric for goal in goals)}).")
    return list(map(optuna_trial.goal_flag, goals))


def _warn_of_changed_starts(experiment: Experiment, starts: list[dict[str, Any]]) -> None:
    """Name the values of `start` that an objective did not ask for, or not with such a range."""
    for place, (given, trial) in enumerate(zip(starts, experiment.trials, strict=False)):
        got = trial.parameters
        lost = {n: x for n, x in given.items() if n not in got or not is_alike(got[n], x)}
        if lost and trial.was_evaluated:
            say(
                f"warning: trial {trial.number} did not get {assignments(lost)} of start[{place}], "
                "since the objective asked for no such name or value."
            )


def _search(
    job: pickling.Job,
    objective: Objective,
    limits: search.Limits,
    rules: search.Rules,
    name: str | None,
    seed: int | None,
    flags: list[str],
    cluster: Cluster | Slurm | None,
) -> Experiment:
    """Start the search, or go on with the one of this name, and return it when it has ended."""
    deadline = limits.deadline
    revision, modules = code_of(job.function, job.space.objects)
    pickled = pickling.pickle_job(job, modules)
    earlier = _experiment_to_continue(name, objective, flags, revision) if name else None
    if cluster:
        check_cluster(cluster, limits.jobs)

    def prepare(folder: Path) -> dict[str, Any]:
        pickling.write(folder / JOB, pickled)
        record_revision(folder, revision)
        command = trial_command(MODULE, [str(folder / JOB), *flags], cluster)
        return {"trialCommand": command, "trialCodeDirectory": os.getcwd()}

    try:
        if earlier:
            changes = prepare(earlier.folder) | limits.settings(spent=earlier.seconds)
            changes |= rules.settings() | {"searchSpace": job.space.specs or earlier.space}
            if job.space.starts not in ([], _first_points(earlier)):
                say(f"note: {earlier.id} has begun, so its first points stay as they were.")
                job.space.starts.clear()
            if changes["assessor"]:
                changes["assessor"]["classArgs"] |= search.tuner_arguments(objective)
                changes["assessor"]["codeDirectory"] = os.getcwd()
            return resume_search(earlier, changes, deadline=deadline, watch=search.SweepWatch())
        title = name or getattr(job.inner_function, "__name__", "function").strip("<>")
        space = job.space
        config = search.new_config(title, objective, space.specs, space.starts, limits, rules, seed)
        with search.new_folder() as folder:
            return search.start(config | prepare(folder), folder, None, deadline)
    except SearchInterrupted as stop:
        if stop.exit_code > 128 and stop.exit_code != 128 + signal.SIGINT:
            signal.raise_signal(stop.exit_code - 128)  # it was meant for the caller too
        print(f"Stopped. Go on with: trialyard resume {stop.experiment.id}", file=sys.stderr)
        return stop.experiment
    except SearchEnded as failure:
        if not search.has_only_failed(failure.experiment):
            raise
        trial = [trial for trial in failure.experiment.trials if trial.error][-1]
        message = f"no trial has given a score. Trial {trial.number} ended with:\n"
        raise TrialyardError(message + _traceback(trial.folder, trial.error)) from None


def _experiment_to_continue(
    name: str, objective: Objective, flags: list[str], revision: Revision
) -> Experiment | None:
    """Return the earlier search of this name, if its scores compare with the new ones."""
    if not (folders := folders_named(name)):
        return None
    earlier = open_experiment(folders[0])
    refuse_in_use(earlier.folder)
    is_ours = MODULE in earlier.trial_command and (earlier.folder / JOB).exists()
    words = shlex.split(earlier.trial_command) if is_ours else []
    has_metrics = _flags_of_the_score(words) == _flags_of_the_score(flags)
    if not has_metrics or earlier.objective.arguments != search.tuner_arguments(objective):
        raise InputError(
            f"name={name!r} is that of {earlier.id}, which is no call of optimize with these "
            "goals, limits and score; choose another name"
        )
    if not any(last.agrees_with(revision) for last in read_revisions(earlier.folder)[-1:]):
        say(
            f"note: the function or its data are not those of {earlier.id}, so their scores would "
            f"not compare. A new search takes the name {name!r}."
        )
        return None
    return earlier


def _flags_of_the_score(words: list[str]) -> list[str]:
    meaningful = ("--metric=", "--score=", "--direction=", "--returns=")
    return [word for word in words if word.startswith(meaningful)]


def _first_points(experiment: Experiment) -> list[dict[str, Any]]:
    return list(experiment.config["tuner"]["classArgs"].get("initial_points") or [])


def _show_failures(experiment: Experiment) -> None:
    """Print a traceback for each of the three commonest causes of failure."""
    for group in by_cause(experiment.trials)[:3]:
        trial, others = group[0], f" and {len(group) - 1} more" * (len(group) > 1)
        print(f"Trial {trial.number}{others} ended with:", file=sys.stderr)
        print(_traceback(trial.folder, trial.error), file=sys.stderr)


def _traceback(folder: Path, error: str | None) -> str:
    """Return the traceback in a trial's log, or else its one line of `error`."""
    log = log_tail(folder / STDERR, TRACEBACK_BYTES)
    lines = log[log.find("Traceback (most") :].splitlines() if "Traceback (most" in log else []
    return "\n".join(map(printable, lines or [error or ""]))

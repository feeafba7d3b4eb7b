"""`trialyard.optimize`: a search over the argument of a function."""

import inspect
import os
import shlex
import signal
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trialyard.config.algorithms import check_space
from trialyard.config.cluster import Cluster
from trialyard.config.findings import Findings
from trialyard.config.writing import trial_command
from trialyard.core.duration import parse_duration
from trialyard.core.layout import STDERR
from trialyard.core.objective import Objective
from trialyard.errors import InputError, TrialyardError
from trialyard.launch.cluster.preflight import check_capacity
from trialyard.patches.experiment import hide_traceback
from trialyard.results.activity import refuse_in_use
from trialyard.results.experiment import Experiment, open_experiment
from trialyard.results.failures import by_cause, log_tail
from trialyard.results.locate import folders_named
from trialyard.runner.search import SearchEnded, SearchInterrupted, resume_search
from trialyard.search.arguments import Names
from trialyard.sweep import pickling, search
from trialyard.sweep.function_space import Space, read_space
from trialyard.sweep.result import Result
from trialyard.text import printable

MODULE = "trialyard.sweep.function_trial"
JOB = "function.pickle"  # in the experiment's folder
TRACEBACK_BYTES = 8000


def optimize(
    function: Callable[[dict[str, Any]], Any],
    space: Mapping[str, Any],
    *,
    maximize: Names = None,
    minimize: Names = None,
    require: Names = None,
    trials: int | None = None,
    budget: str | float | None = None,
    jobs: int = 1,
    name: str | None = None,
    seed: int | None = None,
    ray: str | None = None,
) -> Result:
    """Search `space` for the parameters with which `function(parameters)` scores best.

    The function returns a number or a dict of metrics, or yields one after each epoch. `maximize`
    or `minimize` names the score, or a list of goals, and `require` a limit such as
    "latency_ms <= 5". Each of the `trials` is a process of its own, `jobs` at once, for
    a `budget` such as "10m". A `name` that was used before goes on with that search.
    """
    try:
        objective = search.objective_of(maximize, minimize, require, flag='{}="NAME"')
        seconds = None if budget is None else parse_duration("budget", str(budget))
        limits, cluster = search.Limits(trials, seconds, jobs), ray and Cluster(ray)
        _check(function, name, seed)
        job = pickling.Job(function, _checked_space(space))
        experiment = _search(job, objective, limits, name, seed, cluster or None)
    except InputError:
        hide_traceback()
        raise
    _show_failures(experiment)
    if experiment.trials and (problem := experiment.why_no_best()):
        print(f"warning: {problem}", file=sys.stderr)
    return Result(experiment, job.space)


def _check(function: Any, name: Any, seed: Any) -> None:
    if MODULE in sys.orig_argv:
        raise InputError("a trial calls optimize again; call it under `if __name__ == '__main__':`")
    try:
        inspect.signature(function).bind({})
    except (TypeError, ValueError):
        raise InputError(
            f"the function must take one argument, the dict of parameters; got {function!r:.80}"
        ) from None
    if name is not None and not (isinstance(name, str) and name):
        raise InputError(f"name must be text, got {name!r}")
    if seed is not None and not (type(seed) is int and 0 <= seed < 2**31):
        raise InputError(f"seed must be a whole number from 0 to 2^31 - 1, got {seed!r}")


def _checked_space(given: Mapping[str, Any]) -> Space:
    space, findings = read_space(given), Findings("space")
    check_space(space.specs, {}, findings)
    findings.raise_errors()
    return space


def _search(
    job: pickling.Job,
    objective: Objective,
    limits: search.Limits,
    name: str | None,
    seed: int | None,
    cluster: Cluster | None,
) -> Experiment:
    deadline, pickled = limits.deadline, pickling.pickled(job)
    earlier = _earlier(name, objective) if name else None
    if cluster:
        check_capacity(cluster, limits.jobs)

    def prepare(folder: Path) -> dict[str, Any]:
        pickling.write(folder / JOB, pickled)
        arguments = [str(folder / JOB), *search.metric_flags(objective), f"--seed={seed or 0}"]
        command = trial_command(MODULE, arguments, cluster)
        return {"trialCommand": command, "trialCodeDirectory": os.getcwd()}

    try:
        if earlier:
            changes = prepare(earlier.folder) | limits.settings(spent=earlier.seconds)
            changes["searchSpace"] = job.space.specs
            return resume_search(earlier, changes, deadline=deadline, give_up=search.gives_no_score)
        title = name or getattr(job.inner_function, "__name__", "function").strip("<>")
        config = search.new_config(title, objective, job.space.specs, job.space.start, limits, seed)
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


def _earlier(name: str, objective: Objective) -> Experiment | None:
    if not (folders := folders_named(name)):
        return None
    earlier = open_experiment(folders[0])
    refuse_in_use(earlier.folder)
    is_ours = MODULE in earlier.trial_command and (earlier.folder / JOB).exists()
    words = shlex.split(earlier.trial_command) if is_ours else []
    has_metrics = set(search.metric_flags(objective)) <= set(words)
    if not has_metrics or earlier.objective.arguments != search.tuner_arguments(objective):
        raise InputError(
            f"name={name!r} is that of {earlier.id}, which is no call of optimize with these goals "
            "and limits; choose another name"
        )
    return earlier


def _show_failures(experiment: Experiment) -> None:
    for group in by_cause(experiment.trials)[:3]:
        trial, others = group[0], f" and {len(group) - 1} more" * (len(group) > 1)
        print(f"Trial {trial.number}{others} ended with:", file=sys.stderr)
        print(_traceback(trial.folder, trial.error), file=sys.stderr)


def _traceback(folder: Path, error: str | None) -> str:
    log = log_tail(folder / STDERR, TRACEBACK_BYTES)
    lines = log[log.find("Traceback (most") :].splitlines() if "Traceback (most" in log else []
    return "\n".join(map(printable, lines or [error or ""]))

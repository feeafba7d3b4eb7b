"""What `optimize` returns."""

import html
import inspect
import os
import shlex
import signal
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import OUTPUT, STDERR
from trialyard.core.objective import Objective
from trialyard.core.text import assignments, brief, parse_duration, printable, say
from trialyard.engine.backends.ray.connection import check_capacity
from trialyard.engine.backends.warm import forks
from trialyard.engine.config.algorithms import check_space
from trialyard.engine.config.cluster import Cluster
from trialyard.engine.config.files import trial_command
from trialyard.engine.config.findings import Findings
from trialyard.engine.nni_fixes.python_api import hide_traceback
from trialyard.engine.runner.search import SearchEnded, SearchInterrupted, resume_search
from trialyard.results.code import Revision, read_revisions, record_revision
from trialyard.results.experiment import Experiment, open_experiment
from trialyard.results.folders import folders_named, refuse_in_use
from trialyard.results.records import by_cause, log_tail
from trialyard.search.arguments import Names
from trialyard.sweep import pickling, search
from trialyard.sweep.code import code_of
from trialyard.sweep.function_space import Space, read_space
from trialyard.sweep.output.curve import LAST

if TYPE_CHECKING:
    import pandas as pd

SHOWN_TRIALS = 5


@dataclass(frozen=True)
class Best:
    number: int
    parameters: dict[str, Any]  # as the function got them
    score: float
    metrics: dict[str, Any] = field(repr=False)
    folder: Path = field(repr=False)  # with the files that it saved


class Result:
    """`best` is None if no trial has finished within the limits. `front` is a part of `trials`."""

    def __init__(self, experiment: Experiment, space: Space) -> None:
        from trialyard.results.formats import as_frame  # no trial should wait for pandas

        self.id: str = experiment.id
        self.trials: pd.DataFrame = as_frame(experiment)
        on_front = self.trials["id"].isin([trial.id for trial in experiment.front()])
        self.front: pd.DataFrame = self.trials[on_front].reset_index(drop=True)
        self.best: Best | None = None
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
            parameters = space.values(best.parameters, folder)
            self.best = Best(best.number, parameters, best.score, best.metrics, folder)
            values = assignments(best.parameters)
            self._lines.append(f"Best: trial {best.number}, score {brief(best.score)}, {values}")

    def __repr__(self) -> str:
        return "\n".join(self._lines)

    def _repr_html_(self) -> str:
        shown = self._shown.drop(columns=["id", "curve", "error"])
        lines = "<br>".join(map(html.escape, self._lines))
        return f"<p>{lines}</p>{shown.to_html(index=False)}"


# JOINED: `trialyard.optimize`: a search over the argument of a function.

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
    score: str = LAST,
    progress: str | None = None,
    grace: float | None = None,
    early_stopping: bool = True,
    timeout: str | float | None = None,
    reuse_workers: bool = False,
) -> Result:
    """Search `space` for the parameters with which `function(parameters)` scores best.

    The function returns a number or a dict of metrics, or yields one after each epoch. `maximize`
    or `minimize` names the score, or a list of goals, and `require` a limit such as
    "latency_ms <= 5". Each of the `trials` is a process of its own, `jobs` at once, for
    a `budget` such as "10m". A `name` that was used before goes on with that search, unless the
    function or its data have changed.

    `score` says which yielded value is a trial's result: "last", "best" or "mean:K". `progress`
    names a yielded share of the training, from 0 to 1, at which trials are compared. None is
    stopped before the share `grace`, or at all without `early_stopping`, but for a trial that
    runs longer than `timeout`. What a trial saves in its working folder is kept as its own, and
    `result.best.folder` has the winner's.

    With `reuse_workers`, a process goes on to the next trial once its own has succeeded. That is
    faster, but the next then finds what the function has changed in memory.
    """
    try:
        objective = search.objective_of(maximize, minimize, require, flag='{}="NAME"')
        seconds = None if budget is None else parse_duration("budget", str(budget))
        limits, cluster = search.Limits(trials, seconds, jobs), ray and Cluster(ray)
        longest = None if timeout is None else parse_duration("timeout", str(timeout))
        rules = search.Rules(score, progress, grace, early_stopping, longest)
        _check(function, name, seed)
        flags = rules.trial_flags(objective, seed) + _worker_flags(reuse_workers, ray)
        job = pickling.Job(function, _checked_space(space))
        experiment = _search(job, objective, limits, rules, name, seed, flags, cluster or None)
    except InputError:
        hide_traceback()
        raise
    _show_failures(experiment)
    if experiment.trials and (problem := experiment.why_no_best()):
        print(f"warning: {problem}", file=sys.stderr)
    if note := search.other_winner(experiment, 'score="best"'):
        say(note)
    for doubt in experiment.caveats():
        say(f"Note: {doubt}")
    return Result(experiment, job.space)


def _check(function: Any, name: Any, seed: Any) -> None:
    if os.environ.get(pickling.TRIAL_VARIABLE) or MODULE in sys.orig_argv:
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


def _worker_flags(reuse_workers: Any, ray: str | None) -> list[str]:
    if not isinstance(reuse_workers, bool):
        raise InputError(f"reuse_workers must be True or False, got {reuse_workers!r}")
    if reuse_workers and ray:
        raise InputError("reuse_workers is for trials on this machine; leave it out, or `ray`")
    return [forks.FLAG] * reuse_workers


def _checked_space(given: Mapping[str, Any]) -> Space:
    space, findings = read_space(given), Findings("space")
    check_space(space.specs, {}, findings)
    findings.raise_errors()
    return space


def _search(
    job: pickling.Job,
    objective: Objective,
    limits: search.Limits,
    rules: search.Rules,
    name: str | None,
    seed: int | None,
    flags: list[str],
    cluster: Cluster | None,
) -> Experiment:
    deadline = limits.deadline
    revision, modules = code_of(job.function, job.space.objects)
    pickled = pickling.pickled(job, modules)
    earlier = _earlier(name, objective, rules, revision) if name else None
    if cluster:
        check_capacity(cluster, limits.jobs)

    def prepare(folder: Path) -> dict[str, Any]:
        pickling.write(folder / JOB, pickled)
        record_revision(folder, revision)
        command = trial_command(MODULE, [str(folder / JOB), *flags], cluster)
        return {"trialCommand": command, "trialCodeDirectory": os.getcwd()}

    try:
        if earlier:
            changes = prepare(earlier.folder) | limits.settings(spent=earlier.seconds)
            changes |= rules.settings() | {"searchSpace": job.space.specs}
            if changes["assessor"]:
                changes["assessor"]["classArgs"] |= search.tuner_arguments(objective)
                changes["assessor"]["codeDirectory"] = os.getcwd()
            return resume_search(earlier, changes, deadline=deadline, watch=search.Watch())
        title = name or getattr(job.inner_function, "__name__", "function").strip("<>")
        space = job.space
        config = search.new_config(title, objective, space.specs, space.start, limits, rules, seed)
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


def _earlier(
    name: str, objective: Objective, rules: search.Rules, revision: Revision
) -> Experiment | None:
    if not (folders := folders_named(name)):
        return None
    earlier = open_experiment(folders[0])
    refuse_in_use(earlier.folder)
    is_ours = MODULE in earlier.trial_command and (earlier.folder / JOB).exists()
    words = shlex.split(earlier.trial_command) if is_ours else []
    flags = [word for word in words if word.startswith(("--metric=", "--score=", "--direction="))]
    has_metrics = flags == rules.flags(objective)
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


def _show_failures(experiment: Experiment) -> None:
    for group in by_cause(experiment.trials)[:3]:
        trial, others = group[0], f" and {len(group) - 1} more" * (len(group) > 1)
        print(f"Trial {trial.number}{others} ended with:", file=sys.stderr)
        print(_traceback(trial.folder, trial.error), file=sys.stderr)


def _traceback(folder: Path, error: str | None) -> str:
    log = log_tail(folder / STDERR, TRACEBACK_BYTES)
    lines = log[log.find("Traceback (most") :].splitlines() if "Traceback (most" in log else []
    return "\n".join(map(printable, lines or [error or ""]))

"""`trialyard sweep`: a search over the arguments of a command."""

import contextlib
import os
from pathlib import Path

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import CONFIG, OUTPUT, OUTPUT_MARKER, STDERR, STDOUT
from trialyard.core.objective import Objective
from trialyard.core.text import printable
from trialyard.engine.backends.ray.connection import check_capacity
from trialyard.engine.config.cluster import Cluster
from trialyard.engine.config.files import trial_command
from trialyard.engine.runner.search import SearchFailed
from trialyard.results.code import record_revision, revision_of
from trialyard.results.experiment import Experiment
from trialyard.results.folders import refuse_in_use
from trialyard.results.records import log_tail
from trialyard.sweep import NoMetric, search
from trialyard.sweep.command import Command
from trialyard.sweep.lines import Lines
from trialyard.sweep.printed import Reader
from trialyard.sweep.sources import Sources
from trialyard.sweep.stored import MODULE, StoredSweep

SHOWN_LINES = 8  # of each stream


def sweep(
    command: Command,
    objective: Objective,
    limits: search.Limits,
    rules: search.Rules,
    *,
    name: str | None,
    seed: int | None,
    pattern: str | None,
    port: int | None,
    cluster: Cluster | None,
) -> Experiment:
    deadline = limits.deadline
    command.check()
    Reader(objective.metrics, pattern)  # which checks the pattern
    if cluster:
        check_capacity(cluster, limits.jobs)

    parameters = command.parameters
    space = {name: parameter.spec for name, parameter in parameters.items()}
    start = {name: value for name, parameter in parameters.items() for value in parameter.start}
    config = search.new_config(name or command.name, objective, space, start, limits, rules, seed)
    sources = Sources(command.words)
    flags = rules.trial_flags(objective, seed) + ["--distributed"] * sources.is_distributed
    flags += [] if pattern is None else [f"--pattern={pattern}"]
    config["trialCommand"] = trial_command(MODULE, [*flags, "--", *command.words], cluster)

    try:
        with search.new_folder() as folder:
            record_revision(folder, revision_of(sources.files, sources.places))
            return search.start(config, folder, port, deadline)
    except SearchFailed as failure:
        if search.has_only_failed(failure.experiment):
            raise _no_score(failure.experiment) from None
        raise


def record_code(experiment: Experiment) -> None:
    """Before a resume, find a sweep's files anew, since an edit may have added an import."""
    folder = experiment.trial_setting("trialCodeDirectory") or os.curdir
    if (stored := StoredSweep.of(experiment)) and os.path.isdir(folder):
        refuse_in_use(experiment.folder)
        with contextlib.chdir(folder):
            if problem := stored.command.why_it_cannot_run():
                raise InputError(problem)
            sources = Sources(stored.command.words)
        record_revision(experiment.folder, revision_of(sources.files, sources.places))


def best_lines(experiment: Experiment) -> list[str]:
    """The best trial's command, ready to paste. Nothing for an experiment that is no sweep."""
    if not (stored := StoredSweep.of(experiment)) or experiment.why_no_best():
        return []
    best = experiment.best()
    lines = ["", "Best command:", f"  {stored.line_of(best)}"]
    if stored.repeat_folder:
        stored.repeat_folder.mkdir(exist_ok=True)
    if (best.folder / OUTPUT_MARKER).exists():
        lines.append(f"Its files: {best.folder / OUTPUT}")
    note = search.other_winner(experiment, "--score best")
    return [*lines, f"Config: {experiment.folder / CONFIG}", *(["", note] if note else [])]


def _no_score(experiment: Experiment) -> TrialyardError:
    trial = next(trial for trial in experiment.trials if trial.error)
    lines = [f"no trial has given a score. Trial {trial.number} ended with:"]
    lines += [f"  | {line}" for log in (STDOUT, STDERR) for line in _last_lines(trial.folder / log)]
    if trial.ending.exit_code == NoMetric.exit_code:
        lines.append("Give one of its names as the score, or find the number with --pattern.")
    return TrialyardError("\n".join(map(printable, [*lines, f"Its logs are in {trial.folder}"])))


def _last_lines(log: Path) -> list[str]:
    lines = Lines().feed(f"{log_tail(log)}\n".encode())
    return [line.text for line in lines][-SHOWN_LINES:]

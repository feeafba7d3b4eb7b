"""Shows the progress and the result of a search in the terminal."""

import contextlib
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nni.experiment.config.utils import parse_time
from rich import progress as bars
from rich.text import Text

from trialyard.core.files import MODEL_FOLDER, OUTPUT_MARKER, STDERR, STDOUT, TRIALS
from trialyard.core.masking import Mask
from trialyard.core.objective import ASSUMED, Objective
from trialyard.core.status import Status
from trialyard.core.text import assignments, brief, counted, duration, printable, prints_to_file
from trialyard.engine.config import TIME
from trialyard.results.comparison import Comparison, rerun_arguments
from trialyard.results.database import Database
from trialyard.results.experiment import Experiment
from trialyard.results.follower import estimate_end_time, planned_trials
from trialyard.results.formats import as_table, comparison_lines, objective_columns
from trialyard.results.history import History, record_of
from trialyard.results.records import TrialRecord, flattened

QUIET_SECONDS = 60  # the longest that a log goes without a line
SILENT_SECONDS, SILENT_FACTOR = 10, 5  # a trial may hang after this, and these times the others'
SHOWN_FRONT = 10
COLOURS = {Status.SUCCEEDED: "", Status.FAILED: "red", Status.DIVERGED: "yellow"}


class Progress:
    """Follows a search in its database, reading only what is new."""

    def __init__(
        self, folder: Path, deadline: float | None, past: Experiment | None = None
    ) -> None:
        self._folder, self.deadline = folder, deadline
        self._database, self._history = Database(folder), History()
        self._config: dict[str, Any] = {}
        self._started, self._seconds_before = time.time(), past.seconds if past else 0
        self._reports_before = 0
        self._seen: set[str] = set()
        self._running: set[str] = set()
        self._waiting: set[str] = set()  # for a place to run, such as in a cluster's queue
        self._longest_silence = 0.0  # between two reports of a trial that has ended
        self._runs: dict[str, TrialRecord] = {}  # of a rerun, which has a comparison and no best
        self._comparison: Comparison | None = None
        self.best: TrialRecord | None = None
        self.ended: list[TrialRecord] = []  # since the search started or resumed
        if past:
            list(self.news())
            self.ended, self._reports_before = [], self._count_reports()
            self._config = {}  # the resume may change it

    def news(self) -> Iterator[TrialRecord]:
        """Yield each trial that has ended since the last call, and count it as it is yielded."""
        rows = self._database.read()
        self._history.add(rows)
        if rows.profile:
            self._update_config(json.loads(rows.profile[0]))
        objective = Objective.of_config(self._config) or ASSUMED
        for id_ in dict.fromkeys(event[2] for event in rows.events):
            job = self._history.jobs.get(id_)
            is_running = job and job.events[-1].status is Status.RUNNING
            (self._running.add if is_running else self._running.discard)(id_)
            is_waiting = job and job.events[-1].message.startswith("Waiting")
            (self._waiting.add if is_waiting else self._waiting.discard)(id_)
            if job and not job.has_ended:
                self._seen.discard(id_)  # it was killed, and runs again
            elif job and id_ not in self._seen:
                self._seen.add(id_)
                self.ended.append(trial := record_of(job, job, self._folder / TRIALS, is_live=True))
                if trial.spans and not trial.ending.timed_out:
                    start, end = trial.spans[-1]
                    times = [start, *(t / 1000 for t in job.report_times if t / 1000 > start), end]
                    gaps = (later - earlier for earlier, later in itertools.pairwise(times))
                    self._longest_silence = max(self._longest_silence, *gaps)
                if rerun_arguments(self._config):
                    self._runs[id_] = trial
                    self._comparison = Comparison.of(
                        self._config, [*self._runs.values()], objective
                    )
                elif objective.is_feasible(trial):
                    self.best = objective.ranked([trial, self.best or trial])[0]
                yield trial

    def _update_config(self, config: dict[str, Any]) -> None:
        """Take the latest config. A time limit that a user has changed replaces the deadline."""
        if self._config and config.get(TIME) != self._config.get(TIME) and self.deadline:
            self.deadline = self._time_limit_ends(config)
        self._config = config

    def _time_limit_ends(self, config: dict[str, Any]) -> float | None:
        limit = config.get(TIME)
        return self._started + parse_time(limit) - self._seconds_before if limit else None

    def _count_reports(self) -> int:
        return sum(len(job.report_times) for job in self._history.jobs.values())

    @property
    def has_reports(self) -> bool:
        """Whether any trial has reported since the search started or resumed."""
        return self._count_reports() > self._reports_before

    @property
    def has_queued_trial(self) -> bool:
        """Whether a trial that a user has queued is yet to end."""
        ended = {job.number for job in self._history.jobs.values() if job.has_ended}
        return any(number is not None and number not in ended for number, _ in self._history.added)

    @property
    def done(self) -> int:
        return len(self._seen)

    @property
    def concurrency(self) -> int:
        return self._config.get("trialConcurrency") or 1

    @property
    def total(self) -> int | None:
        return planned_trials(self._config)

    def seconds_left(self) -> float | None:
        ends = [self.deadline, self._time_limit_ends(self._config)]
        if self.total and self.ended:
            times = [trial.ended or self._started for trial in self.ended]
            to_go = self.total - self.done
            ends.append(estimate_end_time(times, self._started, to_go, self.concurrency))
        end = min(filter(None, ends), default=None)
        return None if end is None else max(0, end - time.time())

    def silence(self) -> str | None:
        """Describe a running trial that has been silent far longer than any other ever was."""
        if not self.ended:
            return None
        patience = max(SILENT_SECONDS, SILENT_FACTOR * self._longest_silence)
        for id_ in self._running:
            job = self._history.jobs[id_]
            signs = [job.events[-1].time / 1000, *(when / 1000 for when in job.report_times[-1:])]
            for log in (STDOUT, STDERR):
                with contextlib.suppress(OSError):
                    signs.append((self._folder / TRIALS / id_ / log).stat().st_mtime)
            if (silent := time.time() - max(signs)) > patience:
                has_limit = self._config.get("maxTrialDuration")
                advice = "" if has_limit else "; stop it in the dashboard, or give trials a timeout"
                return f"trial {job.number} has been silent for {duration(silent)}{advice}"
        return None

    def summary(self) -> str:
        done = self.done
        noun = "run" if rerun_arguments(self._config) else "trial"
        count = f"{done}/{self.total} {noun}s" if self.total else counted(done, noun)
        parts = [f"{count} done"]
        if self._waiting:
            parts.append(f"{len(self._waiting)} waiting")
        if self.best:
            parts.append(f"best {brief(self.best.score)} (trial {self.best.number})")
        elif self._comparison and (leader := self._comparison.leader):
            parts.append(f"best mean {brief(leader.mean)} ({leader.name})")
        if silence := self.silence():
            parts.append(silence)
        elif (left := self.seconds_left()) is None:
            parts.append(f"{duration(self._seconds_before + time.time() - self._started)} so far")
        elif done != self.total:
            parts.append(f"about {duration(max(1, left))} left")
        return ", ".join(parts)

    def line(self, trial: TrialRecord) -> str:
        name = self._comparison.name_of(trial) if self._comparison else f"trial {trial.number}"
        detail = trial.error or ("" if trial.score is None else brief(trial.score))
        return printable(f"{name} {trial.status_word}: {detail}".rstrip(": "))


@contextlib.contextmanager
def showing(
    progress: Progress, lines_on: Callable[[TrialRecord], list[str]]
) -> Iterator[Callable[[], None]]:
    """Show a progress bar, or else log lines, and yield the function that refreshes them."""
    bar = bars.Progress(
        bars.SpinnerColumn(),
        bars.BarColumn(bar_width=20),
        bars.TextColumn("{task.description}"),
        auto_refresh=False,
        transient=True,
    )
    task = bar.add_task("", total=None)
    last_line, is_silent = time.monotonic(), False

    def redraw() -> None:
        for trial in progress.news():
            text = f"{progress.line(trial)}  {printable(assignments(flattened(trial.parameters)))}"
            style = "bold green" if trial is progress.best else COLOURS.get(trial.status, "dim")
            bar.console.print(Text(text, style), no_wrap=True, overflow="ellipsis")
            for line in lines_on(trial):
                bar.console.print(Text(printable(line)))
        done, summary = progress.done, progress.summary()
        bar.update(task, completed=done, total=progress.total, description=summary, refresh=True)

    def log() -> None:
        nonlocal last_line, is_silent
        lines = []
        for trial in progress.news():
            lines.append(f"{progress.line(trial)} | {progress.summary()}")
            lines += map(printable, lines_on(trial))
        was_silent, is_silent = is_silent, bool(progress.silence())
        if lines or is_silent > was_silent or time.monotonic() - last_line > QUIET_SECONDS:
            print(*lines or [progress.summary()], sep="\n", flush=True)
            last_line = time.monotonic()

    if sys.stdout.isatty() and bar.console.is_interactive:
        with bar:
            yield redraw
    else:
        yield log


def closing_lines(experiment: Experiment, details: Sequence[str] = ()) -> list[str]:
    """Return the lines that name the best trial and the commands to type next."""
    lines = ["", experiment.headline()]
    commands = [f"results {experiment.id}", f"report {experiment.id} -o report.html"]
    commands.append(f"ui {experiment.id}")
    if comparison := experiment.comparison:
        lines += ["", *comparison_lines(comparison)]
    if not experiment.why_no_best():
        best = experiment.best()
        if not comparison:
            lines.append(f"Best: trial {best.number} ({best.id}), score {brief(best.score)}")
            lines.append(f"  {assignments(flattened(best.parameters))}")
        if (best.folder / MODEL_FOLDER).is_dir() or (best.folder / OUTPUT_MARKER).exists():
            commands.append(f"export {experiment.id} -o model")
    if len(experiment.objective.goals) > 1 and (front := experiment.front()):
        table = as_table(front[:SHOWN_FRONT], objective_columns(experiment, front[:SHOWN_FRONT]))
        lines += ["", f"The Pareto front has {counted(len(front), 'trial')}:", *table.splitlines()]
        commands.insert(1, f"results {experiment.id} --front")
    if experiment.trials:
        lines += [f"Note: {note}" for note in experiment.caveats()]
        lines += [*details, "", "Next:", *(f"  trialyard {command}" for command in commands)]
    if prints_to_file():
        lines = list(map(Mask(experiment.config).command, lines))
    return [printable(line) for line in lines]

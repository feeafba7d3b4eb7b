"""What `trialyard run` shows of a search."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nni.experiment.config.utils import parse_time
from rich import progress as bars
from rich.text import Text

from trialyard.core.layout import MODEL_FOLDER, TRIALS
from trialyard.core.objective import ASSUMED, Objective
from trialyard.core.status import Status
from trialyard.results.database import Database
from trialyard.results.experiment import Experiment
from trialyard.results.formats import as_table, objective_columns
from trialyard.results.history import History, record_of
from trialyard.results.outlook import last_trial_ends, planned_trials
from trialyard.results.records import TrialRecord, flattened
from trialyard.runner.limits import TIME
from trialyard.text import assignments, brief, counted, duration, printable

QUIET_SECONDS = 60  # the longest that a log goes without a line
SHOWN_FRONT = 10
COLOURS = {Status.SUCCEEDED: "", Status.FAILED: "red", Status.DIVERGED: "yellow"}


class Progress:
    """Follows the database, reading only what is new."""

    def __init__(
        self, folder: Path, deadline: float | None, past: Experiment | None = None
    ) -> None:
        self._folder, self.deadline = folder, deadline
        self._database, self._history = Database(folder), History()
        self._config: dict[str, Any] = {}
        self._started, self._seconds_before = time.time(), past.seconds if past else 0
        self._reports_before = 0
        self._seen: set[str] = set()
        self.best: TrialRecord | None = None
        self.ended: list[TrialRecord] = []  # since the search started or resumed
        if past:
            list(self.news())
            self.ended, self._reports_before = [], self._count_reports()
            self._config = {}  # the resume may change it

    def news(self) -> Iterator[TrialRecord]:
        """Each trial that has ended since the last call, counted only as it is yielded."""
        rows = self._database.read()
        self._history.add(rows)
        if rows.profile:
            self._adopt(json.loads(rows.profile[0]))
        objective = Objective.of_config(self._config) or ASSUMED
        for id_ in dict.fromkeys(event[2] for event in rows.events):
            job = self._history.jobs.get(id_)
            if job and not job.has_ended:
                self._seen.discard(id_)  # it was killed, and runs again
            elif job and id_ not in self._seen:
                self._seen.add(id_)
                self.ended.append(trial := record_of(job, job, self._folder / TRIALS, is_live=True))
                if objective.admits(trial):
                    self.best = objective.ranked([trial, self.best or trial])[0]
                yield trial

    def _adopt(self, config: dict[str, Any]) -> None:
        """A time limit that a user changes during the search takes the place of the deadline."""
        if self._config and config.get(TIME) != self._config.get(TIME) and self.deadline:
            self.deadline = self._time_runs_out(config)
        self._config = config

    def _time_runs_out(self, config: dict[str, Any]) -> float | None:
        limit = config.get(TIME)
        return self._started + parse_time(limit) - self._seconds_before if limit else None

    def _count_reports(self) -> int:
        return sum(len(job.report_times) for job in self._history.jobs.values())

    @property
    def has_reports(self) -> bool:
        """Whether any trial has reported since the search started or resumed."""
        return self._count_reports() > self._reports_before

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
        ends = [self.deadline, self._time_runs_out(self._config)]
        if self.total and self.ended:
            times = [trial.ended or self._started for trial in self.ended]
            to_go = self.total - self.done
            ends.append(last_trial_ends(times, self._started, to_go, self.concurrency))
        end = min(filter(None, ends), default=None)
        return None if end is None else max(0, end - time.time())

    def summary(self) -> str:
        done = self.done
        count = f"{done}/{self.total} trials" if self.total else counted(done, "trial")
        parts = [f"{count} done"]
        if self.best:
            parts.append(f"best {brief(self.best.score)} (trial {self.best.number})")
        if (left := self.seconds_left()) is None:
            parts.append(f"{duration(time.time() - self._started)} so far")
        elif done != self.total:
            parts.append(f"about {duration(max(1, left))} left")
        return ", ".join(parts)


def _line(trial: TrialRecord) -> str:
    detail = trial.error or ("" if trial.score is None else brief(trial.score))
    return printable(f"trial {trial.number} {trial.status.word}: {detail}".rstrip(": "))


@contextlib.contextmanager
def showing(progress: Progress) -> Iterator[Callable[[], None]]:
    """Yields the function that brings the display up to date."""
    bar = bars.Progress(
        bars.SpinnerColumn(),
        bars.BarColumn(bar_width=20),
        bars.TextColumn("{task.description}"),
        auto_refresh=False,
        transient=True,
    )
    task = bar.add_task("", total=None)
    last_line = time.monotonic()

    def redraw() -> None:
        for trial in progress.news():
            text = f"{_line(trial)}  {printable(assignments(flattened(trial.parameters)))}"
            style = "bold green" if trial is progress.best else COLOURS.get(trial.status, "dim")
            bar.console.print(Text(text, style), no_wrap=True, overflow="ellipsis")
        done, summary = progress.done, progress.summary()
        bar.update(task, completed=done, total=progress.total, description=summary, refresh=True)

    def log() -> None:
        nonlocal last_line
        lines = [f"{_line(trial)} | {progress.summary()}" for trial in progress.news()]
        if lines or time.monotonic() - last_line > QUIET_SECONDS:
            print(*lines or [progress.summary()], sep="\n", flush=True)
            last_line = time.monotonic()

    if sys.stdout.isatty() and bar.console.is_interactive:
        with bar:
            yield redraw
    else:
        yield log


def closing_lines(experiment: Experiment, details: Sequence[str] = ()) -> list[str]:
    """The best trial, and what to type next."""
    lines = ["", experiment.headline()]
    commands = [f"results {experiment.id}", f"report {experiment.id} -o report.html"]
    commands.append(f"ui {experiment.id}")
    if not experiment.why_no_best():
        best = experiment.best()
        lines.append(f"Best: trial {best.number} ({best.id}), score {brief(best.score)}")
        lines.append(f"  {assignments(flattened(best.parameters))}")
        if (best.folder / MODEL_FOLDER).is_dir():
            commands.append(f"export {experiment.id} -o model")
    if len(experiment.objective.goals) > 1 and (front := experiment.front()):
        table = as_table(front[:SHOWN_FRONT], objective_columns(experiment, front[:SHOWN_FRONT]))
        lines += ["", f"The Pareto front has {counted(len(front), 'trial')}:", *table.splitlines()]
        commands.insert(1, f"results {experiment.id} --front")
    if experiment.trials:
        lines += [*details, "", "Next:", *(f"  trialyard {command}" for command in commands)]
    return [printable(line) for line in lines]

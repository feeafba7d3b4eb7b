"""What the pages show of one experiment, kept cheap enough for them to ask every second."""

import functools
import math
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import psutil

from trialyard.core.errors import InputError
from trialyard.core.files import Holder, holder
from trialyard.core.masking import Mask
from trialyard.core.objective import SCORE
from trialyard.core.text import assignments, printable, stored_seconds
from trialyard.engine.config import TIME, TRIALS
from trialyard.engine.config.resources import describe_resources
from trialyard.report.charts import (
    Columns,
    SearchClock,
    comparison_data,
    describe_range,
    evenly_spaced,
    objective_data,
    points_of,
    ranges_in,
    rows_of,
)
from trialyard.results.experiment import Experiment, masked_experiment, masked_trial
from trialyard.results.folders import (
    Activity,
    LiveManager,
    Managers,
    activity_of,
    is_experiment,
    live_managers,
    read_last_status,
)
from trialyard.results.follower import Follower, estimate_end_time, planned_trials
from trialyard.results.inventory import DAMAGE, State, state_of
from trialyard.results.provenance import read_starts
from trialyard.results.records import TrialRecord, flattened, score_or_nan
from trialyard.results.reruns import finding_of, reruns_of
from trialyard.results.retention import saved_files
from trialyard.sweep.search import score_reading, why_it_failed
from trialyard.ui.forms import as_lines


class ChangeLog:
    """Values by section and key, of which a page can ask for those that have changed.

    None stands for a value that is gone.
    """

    def __init__(self) -> None:
        self._name, self._version = secrets.token_hex(4), 0
        self._entries: dict[tuple[str, str], tuple[int, Any]] = {}  # the latest change last

    def put(self, section: str, values: dict[str, Any]) -> None:
        """Set some values of a section."""
        for key, value in values.items():
            if self._entries.get((section, key), (0, None))[1] != value:
                self._version += 1
                self._entries.pop((section, key), None)
                self._entries[section, key] = self._version, value

    def since(self, cursor: str) -> dict[str, Any]:
        """Return the changes after a cursor. Another log's, as before a restart, gets all."""
        name, _, version = cursor.partition("-")
        is_ours = name == self._name and version.isdecimal()
        known, changes = int(version) if is_ours else 0, dict[str, dict[str, Any]]()
        for (section, key), (changed, value) in reversed(self._entries.items()):
            if changed <= known:
                break
            changes.setdefault(section, {})[key] = value
        return {"cursor": f"{self._name}-{self._version}", "isWhole": not is_ours, **changes}


CPU_SHARE = 0.01  # of a core
FREE_SECONDS = 3  # so that the first results, with the imports that they need, come at once
Result = TypeVar("Result")


class ThrottledCache(Generic[Result]):
    """The result of costly work, which is redone when its input changes.

    It uses only a small share of a core, so that it does not take the CPU from a search.
    """

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work, self._lock = work, threading.Lock()
        self._done: tuple[object, Result] | None = None
        self._next_allowed = time.monotonic() - FREE_SECONDS / CPU_SHARE

    def get(self, stamp: object) -> tuple[Result, bool]:
        """Return the result, and whether it is for the input that `stamp` stands for."""
        with self._lock:
            is_stale = self._done and self._done[0] != stamp
            if not self._done or (is_stale and time.monotonic() >= self._next_allowed):
                before = time.thread_time()
                self._done = stamp, self._work()
                cost = (time.thread_time() - before) / CPU_SHARE
                self._next_allowed = (
                    max(self._next_allowed, time.monotonic() - FREE_SECONDS / CPU_SHARE) + cost
                )
            return self._done[1], self._done[0] == stamp


RESCAN_SECONDS = 5  # for managers that hold no lock


class Usage(NamedTuple):
    """What is being done with an experiment, and by which manager."""

    activity: Activity
    manager: LiveManager | None


@functools.lru_cache(maxsize=32)
def _managers(_holder: Holder | None, _period: float) -> Managers:
    return live_managers()


def usage_of(folder: Path) -> Usage:
    """Return who is using an experiment.

    It looks through the machine's processes only now and then, or when the lock changes hands.
    """
    known = _managers(holder(folder), time.monotonic() // RESCAN_SECONDS)
    managers = {place: one for place, one in known.items() if psutil.pid_exists(one.pid)}
    return Usage(activity_of(folder, managers), managers.get(folder.resolve()))


STORED_EVERY = 10  # seconds; so often the manager stores how long it has searched
MOST_POINTS = 1000  # in a curve of a single trial


class ExperimentView:
    """One experiment for the pages. Any thread may call its public methods."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock, self._importance = threading.Lock(), ThrottledCache(self._fit_importance)
        self._reset()

    def _reset(self) -> None:
        self._follower, self._changes, self._columns = Follower(self.folder), ChangeLog(), Columns()
        self._clock, self._summarized = SearchClock(0, ()), object()
        self._summary: dict[str, Any] = {}
        self._unsent: set[str] = set()
        self.mask = Mask({})
        self._expected_end: float | None = None  # when its last trial will end
        self._stored = 0.0, 0.0  # the seconds that the search has stored, and since when
        self._reruns = ThrottledCache(self._find_reruns)

    def summary(self) -> dict[str, Any]:
        with self._lock:
            self._refresh()
            return self._summary

    def changes(self, cursor: str) -> dict[str, Any]:
        """Return the `summary` and the `trials`, as far as they have changed."""
        with self._lock:
            self._refresh()
            experiment = self._follower.experiment
            if self._unsent:
                clock = SearchClock.of(experiment)
                if clock != self._clock or experiment.comparison:  # whose ranks go by the means
                    self._clock, self._unsent = clock, self._unsent | set(self._follower.trials)
                records = self._follower.trials | {one.id: one for one in experiment.imported}
                changed = sorted(map(records.__getitem__, self._unsent), key=lambda t: t.number)
                self._unsent = set()
                self._changes.put("trials", self._rows(experiment, changed))
            is_running = self._summary["status"] is State.RUNNING
            now = math.ceil(self._clock.at(time.time())) if is_running else None
            columns = self._columns.described(experiment.space)
            period = time.monotonic() // RESCAN_SECONDS
            reruns = [] if self._summary.get("problem") else self._reruns.get(period)[0]
            added = {"columns": columns, "now": now, "reruns": reruns}
            self._changes.put("summary", self._summary | added)
            return self._changes.since(cursor)

    def experiment(self) -> Experiment:
        """Return the experiment as it is now, without curves."""
        with self._lock:
            self._refresh()
            if problem := self._summary.get("problem"):
                raise InputError(problem)
            return self._follower.experiment

    def trial(self, id_: str) -> TrialRecord:
        with self._lock:
            if not self._summary:
                self._refresh()
            imported = {one.id: one for one in self._follower.experiment.imported}
            if found := self._follower.trials.get(id_) or imported.get(id_):
                return found
        raise InputError(f"{self.folder.name} has no trial {id_!r}")

    def details(self, trial: TrialRecord) -> dict[str, Any]:
        """Return how a trial's score was read, and the files that it saved."""
        reading = list(map(self.mask.output, score_reading(trial)))
        return {"scoreReading": reading, "saved": saved_files(trial)}

    def curves(self, skipped: dict[str, int]) -> dict[str, Any]:
        """Return each trial's scores after the reports that the page already has."""
        with self._lock:
            reports = self._follower.reports(skipped)
        return {id_: points_of(some, skipped[id_]) for id_, some in reports.items()}

    def metric_curves(self, id_: str, skipped: int) -> dict[str, list[tuple[int, float]]]:
        """Return a trial's curve of each metric, after its first `skipped` reports."""
        with self._lock:
            reports = self._follower.reports([id_]).get(id_, [])
        curves: dict[str, list[tuple[int, float]]] = {}
        for step in evenly_spaced(list(range(skipped, len(reports))), MOST_POINTS):
            named = flattened(reports[step]) if isinstance(reports[step], dict) else {}
            for name, value in ({SCORE: score_or_nan(reports[step])} | named).items():
                if isinstance(value, int | float):
                    curves.setdefault(printable(name), []).append((step + 1, score_or_nan(value)))
        return curves

    def importance(self) -> dict[str, Any]:
        """Return the parameters' importance.

        `isCurrent` is false if the trials have changed since, and it is too soon to refit.
        """
        experiment = self.experiment()
        judged = len(experiment.trials) - len(self._follower.unfinished)
        found, is_current = self._importance.get(judged)
        return found | {"isCurrent": is_current}

    def _fit_importance(self) -> dict[str, Any]:
        from trialyard.report.importance import importance_of  # NumPy would delay the first page

        experiment = self._follower.experiment
        found = importance_of(experiment.trials, experiment.objective)
        return vars(found) if found else {}

    def _find_reruns(self) -> list[dict[str, str]]:
        search = self._follower.experiment
        return [{"id": one.id, "finding": finding_of(one, search)} for one in reruns_of(search)]

    def _rows(self, experiment: Experiment, trials: list[TrialRecord]) -> dict[str, Any]:
        masked = [masked_trial(trial, self.mask) for trial in trials]
        rows = {row["id"]: row for row in rows_of(experiment, masked, self._columns, self._clock)}
        for id_ in self._follower.unfinished & rows.keys():
            count, report = self._follower.latest_report(id_)
            latest = score_or_nan(report)
            rows[id_] |= {"reports": count, "latest": latest if math.isfinite(latest) else None}
        return rows

    def _refresh(self) -> None:
        usage = usage_of(self.folder)
        try:
            if self._summary.get("problem"):
                self._reset()
            self._read(usage)
        except (*DAMAGE, OSError) as error:
            self._reset()
            self._summary = self._unreadable(usage, error)

    def _read(self, usage: Usage) -> None:
        if not is_experiment(self.folder):
            gone = not self.folder.is_dir()
            raise InputError(f"{self.folder} {'is gone' if gone else 'has no database'}")
        is_live, known = usage.activity is Activity.SEARCHING, self._follower.experiment.imported
        changed = self._follower.refresh(is_live)
        experiment = self._follower.experiment
        changed += experiment.imported[len(known) :]
        self._unsent.update(trial.id for trial in changed)
        queued, last = self._follower.queued, read_last_status(self.folder)
        situation = usage, last, experiment.config, experiment.seconds, queued
        if changed or situation != self._summarized:
            self._summarized = situation
            self._summary = self._summarize(state_of(experiment, is_live), usage)
            self._summary["queued"] = [
                {"number": number, "parameters": self._described(parameters)}
                for number, parameters in queued.items()
            ]
        self._summary = self._summary | self._times()

    def _described(self, parameters: Any) -> str:
        named = parameters if isinstance(parameters, dict) else {"value": parameters}
        return printable(assignments(flattened(self.mask.value(named))))

    def _summarize(self, state: State, usage: Usage) -> dict[str, Any]:
        experiment, front = self._follower.experiment, self._follower.front
        config, limit = experiment.config, experiment.config.get(TIME)
        self.mask = Mask(config)
        space = self.mask.value(experiment.space)
        error = why_it_failed(experiment) if state is State.FAILED else None
        comparison = experiment.comparison and comparison_data(masked_experiment(experiment))
        resources = describe_resources(config, experiment.trial_command)
        ended = len(experiment.trials) - len(self._follower.unfinished)
        planned = planned_trials(config)
        self._expected_end = self._estimate_end(planned, ended) if state is State.RUNNING else None
        return self._basics(state, usage) | {
            "name": printable(experiment.name),
            "started": experiment.started,
            "isNas": config.get("experimentType") == "nas",
            "objective": printable(str(experiment.objective)),
            "objectiveData": objective_data(experiment, front),
            "comparison": comparison,
            "resources": resources and printable(self.mask.command(resources)),
            "best": experiment.best_score() if comparison else front[0].score if front else None,
            "ended": ended,
            "planned": planned,
            "trialLimit": config.get(TRIALS),
            "timeLimit": stored_seconds(limit) if limit else None,
            "concurrency": config.get("trialConcurrency"),
            "notes": experiment.notes(),
            "error": error and self.mask.output(error),
            "space": as_lines(space),
            "ranges": [
                [printable(part) for part in (".".join(keys), describe_range(one), option)]
                for keys, one, option in ranges_in(space)
            ],
        }

    def _basics(self, state: State, usage: Usage) -> dict[str, Any]:
        return {
            "id": self.folder.name,
            "folder": str(self.folder),
            "status": state,
            "isInUse": usage.activity is not Activity.IDLE,
            "hasManager": usage.manager is not None,
            "takesChanges": bool(usage.manager)
            and usage.activity is Activity.SEARCHING
            and state in (State.RUNNING, State.DONE),
        }

    def _unreadable(self, usage: Usage, error: Exception) -> dict[str, Any]:
        """Summarize an experiment that is damaged, or is starting and has no database yet."""
        if usage.activity is Activity.SEARCHING:
            return self._basics(State.RUNNING, usage) | {"problem": "It is starting."}
        cause = str(error) if isinstance(error, InputError) else repr(error)
        return self._basics(State.DAMAGED, usage) | {"problem": printable(cause)}

    def _estimate_end(self, planned: int | None, ended: int) -> float | None:
        experiment, starts = self._follower.experiment, read_starts(self.folder)
        started = starts[-1]["time"] if starts else experiment.started or 0
        unfinished = self._follower.unfinished
        ends = [
            trial.ended
            for trial in experiment.trials
            if trial.ended and trial.ended > started and trial.id not in unfinished
        ]
        at_once = experiment.config.get("trialConcurrency") or 1
        return (
            estimate_end_time(ends, started, planned - ended, at_once) if planned and ends else None
        )

    def _times(self) -> dict[str, Any]:
        """Return the seconds that it has searched, and those that it has left."""
        seconds, now = self._follower.experiment.seconds, time.time()
        if self._summary["status"] is not State.RUNNING:
            self._stored = 0, 0
            return {"seconds": seconds, "left": None}
        if seconds != self._stored[0] or not self._stored[1]:
            self._stored = seconds, now if seconds else self._summary["started"] or now
        seconds += min(now - self._stored[1], STORED_EVERY)
        limit = self._summary["timeLimit"]
        lefts = [limit - seconds] if limit else []
        lefts += [self._expected_end - now] if self._expected_end else []
        return {"seconds": round(seconds), "left": max(0, round(min(lefts))) if lefts else None}

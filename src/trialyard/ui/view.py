"""What the pages show of one experiment."""

import math
import threading
import time
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.masking import Mask
from trialyard.core.objective import SCORE, Objective
from trialyard.core.text import printable, stored_seconds
from trialyard.engine.config import TIME, TRIALS
from trialyard.report.charts import (
    Clock,
    Columns,
    aims_of,
    describe_range,
    points_of,
    ranges_in,
    row_of,
    thinned,
)
from trialyard.results.experiment import Experiment, masked_trial
from trialyard.results.folders import Activity, is_experiment, read_last_status
from trialyard.results.follower import Follower, last_trial_ends, planned_trials
from trialyard.results.inventory import DAMAGE, State, state_of
from trialyard.results.provenance import read_starts
from trialyard.results.records import TrialRecord, flattened, number_in, search_error
from trialyard.ui.feed import Feed
from trialyard.ui.forms import as_lines
from trialyard.ui.presence import Presence, presence_of
from trialyard.ui.rationed import Rationed

STORED_EVERY = 10  # seconds; so often the manager stores how long it has searched
MOST_POINTS = 1000  # in a curve of a single trial


class View:
    """Any thread may call its public methods."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock, self._importance = threading.Lock(), Rationed(self._weigh_parameters)
        self._start_anew()

    def _start_anew(self) -> None:
        self._follower, self._feed, self._columns = Follower(self.folder), Feed(), Columns()
        self._clock, self._situation = Clock(0, ()), object()
        self._summary: dict[str, Any] = {}
        self._unsent: set[str] = set()
        self.mask = Mask({})
        self._through: float | None = None  # when its last trial will end
        self._stored = 0.0, 0.0  # the seconds that the search has stored, and since when

    def summary(self) -> dict[str, Any]:
        with self._lock:
            self._refresh()
            return self._summary

    def changes(self, cursor: str) -> dict[str, Any]:
        """The `summary` and the `trials`, as far as they have changed."""
        with self._lock:
            self._refresh()
            experiment = self._follower.experiment
            if self._unsent:
                if (clock := Clock.of(experiment)) != self._clock:
                    self._clock, self._unsent = clock, self._unsent | set(self._follower.trials)
                records = self._follower.trials | {one.id: one for one in experiment.imported}
                changed = sorted(map(records.__getitem__, self._unsent), key=lambda t: t.number)
                objective, self._unsent = experiment.objective, set()
                self._feed.put("trials", {one.id: self._row(one, objective) for one in changed})
            is_running = self._summary["status"] is State.RUNNING
            now = math.ceil(self._clock.at(time.time())) if is_running else None
            columns = self._columns.described(experiment.space)
            self._feed.put("summary", self._summary | {"columns": columns, "now": now})
            return self._feed.since(cursor)

    def experiment(self) -> Experiment:
        """Without curves."""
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

    def curves(self, skipped: dict[str, int]) -> dict[str, Any]:
        """For each trial, the scores after the reports that the page has."""
        with self._lock:
            reports = self._follower.reports(skipped)
        return {id_: points_of(some, skipped[id_]) for id_, some in reports.items()}

    def metric_curves(self, id_: str, skipped: int) -> dict[str, list[tuple[int, float]]]:
        with self._lock:
            reports = self._follower.reports([id_]).get(id_, [])
        curves: dict[str, list[tuple[int, float]]] = {}
        for step in thinned(list(range(skipped, len(reports))), MOST_POINTS):
            named = flattened(reports[step]) if isinstance(reports[step], dict) else {}
            for name, value in ({SCORE: number_in(reports[step])} | named).items():
                if isinstance(value, int | float):
                    curves.setdefault(printable(name), []).append((step + 1, number_in(value)))
        return curves

    def importance(self) -> dict[str, Any]:
        """`isCurrent` is false if the trials have changed since, and it is too soon to refit."""
        experiment = self.experiment()
        judged = len(experiment.trials) - len(self._follower.unfinished)
        found, is_current = self._importance.get(judged)
        return found | {"isCurrent": is_current}

    def _weigh_parameters(self) -> dict[str, Any]:
        from trialyard.report.importance import importance_of  # NumPy would delay the first page

        experiment = self._follower.experiment
        if not (found := importance_of(experiment.trials, experiment.objective)):
            return {}
        return vars(found) | {"shares": found.printable_shares}

    def _row(self, trial: TrialRecord, objective: Objective) -> dict[str, Any]:
        row = row_of(masked_trial(trial, self.mask), objective, self._columns, self._clock)
        if trial.id in self._follower.unfinished:
            count, report = self._follower.latest_report(trial.id)
            latest = number_in(report)
            row |= {"reports": count, "latest": latest if math.isfinite(latest) else None}
        return row

    def _refresh(self) -> None:
        presence = presence_of(self.folder)
        try:
            if self._summary.get("problem"):
                self._start_anew()
            self._read(presence)
        except (*DAMAGE, OSError) as error:
            self._start_anew()
            self._summary = self._unreadable(presence, error)

    def _read(self, presence: Presence) -> None:
        if not is_experiment(self.folder):
            gone = not self.folder.is_dir()
            raise InputError(f"{self.folder} {'is gone' if gone else 'has no database'}")
        is_live, known = presence.activity is Activity.SEARCHING, self._follower.experiment.imported
        changed = self._follower.refresh(is_live)
        experiment = self._follower.experiment
        changed += experiment.imported[len(known) :]
        self._unsent.update(trial.id for trial in changed)
        queued, last = self._follower.queued, read_last_status(self.folder)
        situation = presence, last, experiment.config, experiment.seconds, queued
        if changed or situation != self._situation:
            self._situation = situation
            self._summary = self._summarize(state_of(experiment, is_live), presence)
            self._summary["queued"] = queued
        self._summary = self._summary | self._times()

    def _summarize(self, state: State, presence: Presence) -> dict[str, Any]:
        experiment, front = self._follower.experiment, self._follower.front
        config, limit = experiment.config, experiment.config.get(TIME)
        self.mask = Mask(config)
        space = self.mask.value(experiment.space)
        error = search_error(self.folder) if state is State.FAILED else None
        ended = len(experiment.trials) - len(self._follower.unfinished)
        planned = planned_trials(config)
        self._through = self._last_trial_ends(planned, ended) if state is State.RUNNING else None
        return self._basics(state, presence) | {
            "name": printable(experiment.name),
            "started": experiment.started,
            "isNas": config.get("experimentType") == "nas",
            "objective": printable(str(experiment.objective)),
            "aims": aims_of(experiment.objective, front),
            "best": front[0].score if front else None,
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

    def _basics(self, state: State, presence: Presence) -> dict[str, Any]:
        return {
            "id": self.folder.name,
            "folder": str(self.folder),
            "status": state,
            "isInUse": presence.activity is not Activity.IDLE,
            "hasManager": presence.manager is not None,
            "takesChanges": bool(presence.manager)
            and presence.activity is Activity.SEARCHING
            and state in (State.RUNNING, State.DONE),
        }

    def _unreadable(self, presence: Presence, error: Exception) -> dict[str, Any]:
        """One that is starting has no database yet."""
        if presence.activity is Activity.SEARCHING:
            return self._basics(State.RUNNING, presence) | {"problem": "It is starting."}
        cause = str(error) if isinstance(error, InputError) else repr(error)
        return self._basics(State.DAMAGED, presence) | {"problem": printable(cause)}

    def _last_trial_ends(self, planned: int | None, ended: int) -> float | None:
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
            last_trial_ends(ends, started, planned - ended, at_once) if planned and ends else None
        )

    def _times(self) -> dict[str, Any]:
        """The seconds that it has searched, and those that it has left."""
        seconds, now = self._follower.experiment.seconds, time.time()
        if self._summary["status"] is not State.RUNNING:
            self._stored = 0, 0
            return {"seconds": seconds, "left": None}
        if seconds != self._stored[0] or not self._stored[1]:
            self._stored = seconds, now if seconds else self._summary["started"] or now
        seconds += min(now - self._stored[1], STORED_EVERY)
        limit = self._summary["timeLimit"]
        lefts = [limit - seconds] if limit else []
        lefts += [self._through - now] if self._through else []
        return {"seconds": round(seconds), "left": max(0, round(min(lefts))) if lefts else None}

"""Follows a running search: reads only what is new, and estimates when it will end."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from trialyard.core.files import DATABASE, TRIALS
from trialyard.core.space import Choice, parse
from trialyard.results.database import Database
from trialyard.results.experiment import Experiment, experiment_of, open_experiment
from trialyard.results.history import History, Job, record_of
from trialyard.results.records import TrialRecord


class Follower:
    """An experiment that is kept up to date.

    Its trials are those of `open_experiment`, but their curves come from `reports`.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.experiment = Experiment(folder.name, folder, {}, [])
        self.trials: dict[str, TrialRecord] = {}  # by id
        self.unfinished: set[str] = set()
        self.front: list[TrialRecord] = []  # the best first
        self._database, self._history = Database(folder, curves=False), History()
        self._owners: dict[Job, Job] = {}
        self._unread_curves: set[str] = set()
        self._was_live: bool | None = None

    @property
    def queued(self) -> dict[int, Any]:
        """The parameters of the trials that a user has added and that wait, by their numbers."""
        return self._history.queued

    def refresh(self, is_live: bool) -> list[TrialRecord]:
        """Read what is new, and return the trials that changed by more than their running time."""
        has_database = (self.folder / DATABASE).exists()
        changed = self._read_database(is_live) if has_database else self._read_files()
        if changed:
            ids = {trial.id for trial in changed}
            has_lost_one = any(trial.id in ids for trial in self.front)
            rivals = self.experiment.trials if has_lost_one else self.front + changed
            self.front = self.experiment.objective.front(rivals)
        return changed

    def reports(self, ids: Collection[str]) -> dict[str, list[Any]]:
        """Return the intermediate results of those of the trials that exist."""
        jobs = self._history.jobs
        if unread := self._unread_curves.intersection(ids, jobs):
            history = History()
            history.add(Database(self.folder, unread).read())
            for id_, job in history.jobs.items():
                jobs[id_].curve = job.curve
            self._unread_curves -= unread
        known = (self.trials[id_] for id_ in ids if id_ in self.trials)
        return {one.id: jobs[one.id].reports if one.id in jobs else one.curve for one in known}

    def latest_report(self, id_: str) -> tuple[int, Any]:
        """Return the number of a running trial's reports, and the latest of them."""
        curve = self._history.jobs[id_].curve
        return len(curve), curve[max(curve)] if curve else None

    def _read_database(self, is_live: bool) -> list[TrialRecord]:
        rows, jobs = self._database.read(), self._history.jobs
        self._history.add(rows)
        if not self._database.curves:  # most of a large database, and few of them are ever drawn
            self._database.curves = True
            self._unread_curves = {row[2] for row in rows.metrics if row[4] == "FINAL"}
        ids = {row[2] for row in rows.events + rows.metrics if row[2] in jobs}
        if any(jobs[id_].reported_as not in (None, jobs[id_].parameter_id) for id_ in ids):
            before, self._owners = self._owners, self._history.swaps()
            ids |= {job.id for job, _ in before.items() ^ self._owners.items()}
        if is_live != self._was_live:
            ids, self._was_live = ids | self.unfinished, is_live
        place, stale = self.folder / TRIALS, ids | self.unfinished if is_live else ids
        for job in sorted((jobs[id_] for id_ in stale), key=lambda job: job.number):
            owner = self._owners.get(job, job)
            self.trials[job.id] = trial = record_of(job, owner, place, is_live, curve=False)
            (self.unfinished.discard if trial.status.has_ended else self.unfinished.add)(job.id)
        trials = list(self.trials.values()) if stale else self.experiment.trials
        self.experiment = experiment_of(
            self.folder, rows, trials, self._history, self._owners, has_curves=False
        )
        return sorted((self.trials[id_] for id_ in ids), key=lambda trial: trial.number)

    def _read_files(self) -> list[TrialRecord]:
        """Read an architecture search without a manager, whose stored trials never change."""
        self.experiment, before = open_experiment(self.folder), self.trials
        self.trials = {trial.id: trial for trial in self.experiment.trials}
        folders = {(trial.id, trial.folder) for trial in before.values()}
        return [one for one in self.experiment.trials if (one.id, one.folder) not in folders]


def planned_trials(config: dict[str, Any]) -> int | None:
    """Return how many trials the search will run, if that is known."""
    return min(filter(None, [config.get("maxTrialNumber"), _grid_size(config)]), default=None)


def estimate_end_time(ends: list[float], started: float, to_go: int, at_once: int) -> float:
    """Estimate when the last trial will end, as time.time().

    `ends` are those of the trials since the search `started` or resumed. The first trials load the
    libraries, so later ones tell the pace better.
    """
    ends = sorted(ends)
    if len(ends) < 2 * at_once:
        pace = (ends[-1] - started) / len(ends)
    else:
        pace = (ends[-1] - ends[at_once - 1]) / (len(ends) - at_once)
    return ends[-1] + pace * to_go


def _grid_size(config: dict[str, Any]) -> int | None:
    """Return the number of trials of a grid search over plain choices."""
    if str((config.get("tuner") or {}).get("name")).lower() != "gridsearch":
        return None
    size = 1
    for one in map(parse, (config.get("searchSpace") or {}).values()):
        if not isinstance(one, Choice) or any(isinstance(o, dict | list) for o in one.options):
            return None
        size *= len(one.options)
    return size

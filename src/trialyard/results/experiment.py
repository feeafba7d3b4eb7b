"""An experiment as its folder has it, whether it is running, stopped or crashed."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trialyard.errors import InputError, TrialyardError
from trialyard.results.database import DATABASE, Database
from trialyard.results.failures import by_cause
from trialyard.results.history import History, imported_records, record_of
from trialyard.results.locate import find_folder, is_searching
from trialyard.results.nas import read_trials_in_process, with_strategy
from trialyard.results.records import TrialRecord
from trialyard.search.scores import Direction, direction_of
from trialyard.text import counted, printable

TRIALS = Path("environments", "local-env", "trials")
STATUS_WORDS = {
    "EARLY_STOPPED": "stopped early",
    "USER_CANCELED": "canceled",
    "SYS_CANCELED": "canceled",
}


@dataclass
class Experiment:
    id: str
    folder: Path
    config: dict[str, Any] = field(repr=False)
    trials: list[TrialRecord] = field(repr=False)  # by number
    started: float | None = None  # as time.time()
    moved: int = 0  # scores that stock NNI stored under another trial's parameters
    imported: list[TrialRecord] = field(default_factory=list, repr=False)

    @property
    def name(self) -> str:
        return str(self.config.get("experimentName") or self.id)

    @property
    def space(self) -> dict[str, Any]:
        space = self.config.get("searchSpace")
        return space if isinstance(space, dict) else {}

    @property
    def direction(self) -> Direction:
        return direction_of(self.config) or "maximize"  # as NNI's web UI assumes

    def ranked(self) -> list[TrialRecord]:
        """Finished trials by score, then those stopped early by their last, then the rest."""
        direction = self.direction
        return sorted(self.trials, key=lambda trial: trial.standing(direction))

    def listed(self) -> list[TrialRecord]:
        """The ranked trials, and after them the imported results."""
        direction = self.direction
        return self.ranked() + sorted(self.imported, key=lambda one: one.standing(direction))

    def best(self) -> TrialRecord:
        if problem := self.why_no_best():
            raise TrialyardError(problem)
        return self.ranked()[0]

    def why_no_best(self) -> str | None:
        if any(trial.succeeded for trial in self.trials):
            return None
        if not self.trials:
            return f"experiment {printable(self.id)} has run no trial"
        problem = f"no trial of {self.id} has succeeded with a score: {self.tally()}."
        if causes := by_cause(self.trials):
            problem += f" Trial {causes[0][-1].number}: {causes[0][-1].error}"
        elif messages := [trial.message for trial in self.trials if trial.message]:
            problem += f" {messages[-1]}"
        return printable(problem)

    def tally(self) -> str:
        """Such as `7 succeeded, 1 failed`."""
        counts = Counter(status_word(trial.status) for trial in self.ranked())
        return ", ".join(f"{count:,} {word}" for word, count in counts.items())

    def headline(self) -> str:
        title = self.id if self.name == self.id else f"{self.name} ({self.id})"
        better = "higher" if self.direction == "maximize" else "lower"
        return f"{title}: {self.tally() or 'no trials'}; {better} scores are better"

    def notes(self) -> list[str]:
        """What a reader of the ranking should know."""
        notes = []
        if self.moved:
            notes.append(
                f"Moved {counted(self.moved, 'score')} back under the true parameters: "
                "stock NNI had swapped them between trials."
            )
        if self.imported:
            count = counted(len(self.imported), "imported result")
            notes.append(f"The list ends with {count} that no trial of this search gave.")
        if not direction_of(self.config):
            notes.append("The config states no optimize_mode, so higher scores rank first.")
        return notes


def status_word(status: str) -> str:
    return STATUS_WORDS.get(status, status.lower())


def open_experiment(exp: str | Path | None = None) -> Experiment:
    """`exp` is an id or a folder, by default the latest experiment."""
    folder = find_folder(exp)
    if not (folder / DATABASE).exists():
        trials = read_trials_in_process(folder)
        return Experiment(folder.name, folder, with_strategy({}, folder), trials)
    rows = Database(folder).read()
    try:
        params, id_, started, _ = rows.profile or ()
        config = dict(json.loads(params))
    except (TypeError, ValueError):
        raise InputError(f"the experiment in {folder} never started, or is damaged") from None
    history = History()
    history.add(rows)
    jobs, owners = history.jobs.values(), history.swaps()
    is_live = not all(job.has_ended for job in jobs) and is_searching(folder)
    place = folder / TRIALS
    trials = [record_of(job, owners.get(job, job), place, is_live) for job in jobs]
    return Experiment(
        id=str(id_),
        folder=folder,
        config=with_strategy(config, folder),
        trials=sorted(trials, key=lambda trial: trial.number),
        started=started / 1000 if started else None,
        moved=sum(bool(job.report_times) for job in owners),
        imported=imported_records(history.imported, folder),
    )

"""An experiment as its folder has it, whether it is running, stopped or crashed."""

import json
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import DATABASE, TRIALS
from trialyard.core.masking import Mask
from trialyard.core.objective import ASSUMED, Objective
from trialyard.core.text import assignments, brief, counted, printable, stored_seconds
from trialyard.results.code import is_older, read_revisions
from trialyard.results.comparison import Comparison
from trialyard.results.database import Database, Rows
from trialyard.results.folders import find_folder, is_searching
from trialyard.results.history import (
    History,
    Job,
    imported_records,
    read_trials_in_process,
    record_of,
    with_strategy,
)
from trialyard.results.records import TrialRecord, by_cause

WRAP_UP_SECONDS = 5  # a search that ends at a deadline has spent a little less, by its own clock


@dataclass
class Experiment:
    """The config and the trials of one search, as they were when it was opened."""

    id: str
    folder: Path
    config: dict[str, Any] = field(repr=False)
    trials: list[TrialRecord] = field(repr=False)  # by number
    started: float | None = None  # as time.time()
    seconds: float = 0  # that it has searched, without its pauses
    moved: int = 0  # scores that stock NNI stored under another trial's parameters
    imported: list[TrialRecord] = field(default_factory=list, repr=False)
    has_curves: bool = field(default=True, repr=False)  # in its trials, and not only on disk

    @property
    def name(self) -> str:
        return str(self.config.get("experimentName") or self.id)

    @property
    def space(self) -> dict[str, Any]:
        space = self.config.get("searchSpace")
        return space if isinstance(space, dict) else {}

    @property
    def trial_command(self) -> str:
        return self.trial_setting("trialCommand") or ""

    def trial_setting(self, key: str) -> str | None:
        """Return a setting that may stand in the config or in its `trainingService`."""
        service = self.config.get("trainingService")
        return self.config.get(key) or (service.get(key) if isinstance(service, dict) else None)

    @cached_property
    def objective(self) -> Objective:
        return Objective.of_config(self.config) or ASSUMED

    def has_reached_a_limit(self) -> bool:
        """Return whether the search has used up its trials or its time."""
        most, limit = self.config.get("maxTrialNumber"), self.config.get("maxExperimentDuration")
        if most and sum(trial.status.has_ended for trial in self.trials) >= most:
            return True
        return bool(limit) and self.seconds + WRAP_UP_SECONDS >= stored_seconds(limit or 0)

    @cached_property
    def comparison(self) -> Comparison | None:
        """The candidates of a rerun. Any other experiment has none."""
        return Comparison.of(self.config, self.trials, self.objective)

    @cached_property
    def _ranking(self) -> list[TrialRecord]:
        if not (comparison := self.comparison):
            return self.objective.ranked(self.trials)
        others = (one for one in self.trials if one.id not in comparison.by_run)
        runs = [run for candidate in comparison.candidates for run in candidate.ranked_runs()]
        return runs + self.objective.ranked(others)

    def ranked(self) -> list[TrialRecord]:
        """Return the trials, the best first.

        A rerun's go by their candidates' means, so that a lucky seed gains nothing.
        """
        return list(self._ranking)

    def listed(self) -> list[TrialRecord]:
        """Return the ranked trials, and after them the ranked imported results."""
        return self.ranked() + self.ranked_imports()

    def ranked_imports(self) -> list[TrialRecord]:
        return sorted(self.imported, key=self.objective.rank_key)

    def front(self) -> list[TrialRecord]:
        """Return the Pareto front, the best trial first."""
        if self.comparison:
            return self._ranking[:1] if self.comparison.leader else []
        return self.objective.front(self.trials)

    def ids_with_curves(self) -> set[str]:
        if self.has_curves:
            return {trial.id for trial in self.trials if trial.curve}
        return Database(self.folder).ids_with_curves()

    def curves_of(self, trials: list[TrialRecord]) -> dict[str, list[float]]:
        """Return the learning curves of these trials by id, and read them if need be."""
        ids = [trial.id for trial in trials]
        whole = trials if self.has_curves else read_trials(self.folder, ids)[0]
        curves = {trial.id: trial.curve for trial in whole}
        return {id_: curves[id_] for id_ in ids}

    def trial(self, number_or_id: str) -> TrialRecord:
        """Return the trial with this number or id, or raise InputError.

        In a rerun, a candidate's number stands for its typical run.
        """
        found = [one for one in self.trials if number_or_id in (str(one.number), one.id)][:1]
        for candidate in self.comparison.candidates if self.comparison else ():
            if candidate.name == f"trial {number_or_id}" and candidate.runs:
                typical = candidate.ranked_runs()[0]
                if found and found[0] not in candidate.runs.values():
                    raise InputError(
                        f"{number_or_id} has two meanings in the rerun {self.id}. Give "
                        f"{typical.id} for the search's {candidate.name}, or {found[0].id} for "
                        f"run {number_or_id}"
                    )
                found = found or [typical]
        if found:
            return found[0]
        raise InputError(f"{self.id} has no trial {number_or_id!r}; trialyard results lists them")

    def name_of(self, trial: TrialRecord) -> str:
        """Return `trial 3`, or in a rerun `run 3 (trial 17)`, with the candidate that it ran."""
        return self.comparison.name_of(trial) if self.comparison else f"trial {trial.number}"

    def best(self) -> TrialRecord:
        """Return the best trial, or raise a TrialyardError that says why there is none.

        Of a rerun it is the typical run of the leading candidate.
        """
        if problem := self.why_no_best():
            raise TrialyardError(problem)
        return self._ranking[0]

    def best_score(self) -> float | None:
        """Return the best trial's score, or of a rerun the leading candidate's mean."""
        if self.comparison:
            return self.comparison.candidates[0].mean
        return None if self.why_no_best() else self.best().score

    def why_no_best(self) -> str | None:
        """Return the reason why there is no best trial, or None if there is one."""
        if self.comparison.leader if self.comparison else any(t.succeeded for t in self.trials):
            limits = self.objective.requirements
            if not limits or any(map(self.objective.is_feasible, self.trials)):
                return None
            nearest = self._ranking[0]
            values = {one.metric: nearest.metrics.get(one.metric) for one in limits}
            return printable(
                f"no trial of {self.id} meets {' and '.join(map(str, limits))}. "
                f"The nearest is trial {nearest.number}, with {assignments(values)}"
            )
        if not self.trials:
            return f"experiment {printable(self.id)} has run no trial"
        problem = f"no trial of {self.id} has succeeded with a score: {self.status_counts()}."
        if causes := by_cause(self.trials):
            problem += f" Trial {causes[0][-1].number}: {causes[0][-1].error}"
        elif messages := [trial.message for trial in self.trials if trial.message]:
            problem += f" {messages[-1]}"
        return printable(problem)

    def status_counts(self) -> str:
        """Count the trials by their status, as in `7 succeeded, 1 failed`."""
        counts = Counter(trial.status_word for trial in self._ranking)
        return ", ".join(f"{count:,} {word}" for word, count in counts.items())

    def headline(self) -> str:
        """Return one line with the search's name, its trials and its objective."""
        title = self.id if self.name == self.id else f"{self.name} ({self.id})"
        return f"{title}: {self.status_counts() or 'no trials'}; {self.objective}"

    def notes(self) -> list[str]:
        """Return the sentences that a reader of the ranking should know."""
        notes = []
        if self.moved:
            notes.append(
                f"Moved {counted(self.moved, 'score')} back under the true parameters: "
                "stock NNI had swapped them between trials."
            )
        if self.imported:
            count = counted(len(self.imported), "imported result")
            notes.append(f"The list ends with {count} that no trial of this search gave.")
        if not Objective.of_config(self.config):
            notes.append("The config states no optimize_mode, so higher scores rank first.")
        return notes + self.caveats()

    def with_older_code(self) -> set[str]:
        """Return the ids of the trials that ran before the code was edited."""
        if len(revisions := read_revisions(self.folder)) < 2:
            return set()
        ended = (trial for trial in self.trials if trial.spans and trial.status.has_ended)
        return {trial.id for trial in ended if is_older(revisions, trial.spans[-1][0])}

    def caveats(self) -> list[str]:
        """Return a sentence for each reason why another trial may be the true best."""
        caveats, best = [], None if self.why_no_best() else self.best()
        if older := self.with_older_code():
            among = ", the best among them" if best and best.id in older else ""
            caveats.append(
                f"{counted(len(older), 'trial')} ran older code{among}. "
                "trialyard results marks them."
            )
        timed_out = [one for one in self._ranking if one.ending.timed_out and one.score is not None]
        for trial in [] if self.comparison else timed_out[:1]:
            losses = self.objective.losses
            if best and losses(trial.metrics) < losses(best.metrics):
                caveats.append(
                    f"Trial {trial.number} had reached {brief(trial.score)} when it timed out, "
                    "and ranks below the finished trials."
                )
        return caveats


def open_experiment(exp: str | Path | None = None, curves: bool = True) -> Experiment:
    """Read the experiment with this name, id or folder, by default the latest.

    Without `curves` it opens sooner, and every trial's curve is empty.
    """
    folder = find_folder(exp)
    if not (folder / DATABASE).exists():
        trials = read_trials_in_process(folder)
        return Experiment(folder.name, folder, with_strategy({}, folder), trials)
    rows, history = Database(folder, curves=curves).read(), History()
    history.add(rows)
    jobs, owners = history.jobs.values(), history.swaps()
    is_live = not all(job.has_ended for job in jobs) and is_searching(folder)
    place = folder / TRIALS
    trials = [record_of(job, owners.get(job, job), place, is_live, curves) for job in jobs]
    return experiment_of(folder, rows, trials, history, owners, has_curves=curves)


def experiment_of(
    folder: Path,
    rows: Rows,
    trials: list[TrialRecord],
    history: History,
    owners: dict[Job, Job],
    has_curves: bool,
) -> Experiment:
    """Build an experiment from its database's rows and the trials that were made of them."""
    try:
        params, id_, started, seconds = rows.profile or ()
        config = dict(json.loads(params))
    except (TypeError, ValueError):
        raise InputError(f"the experiment in {folder} never started, or is damaged") from None
    return Experiment(
        id=str(id_),
        folder=folder,
        config=with_strategy(config, folder),
        trials=sorted(trials, key=lambda trial: trial.number),
        started=started / 1000 if started else None,
        seconds=seconds or 0,
        moved=sum(bool(job.report_times) for job in owners),
        imported=imported_records(history.imported, folder),
        has_curves=has_curves,
    )


def read_trials(folder: Path, ids: Collection[str]) -> tuple[list[TrialRecord], dict[str, Any]]:
    """Read a few trials of a running search and its config, in a time that does not grow."""
    history, rows = History(), Database(folder, ids).read()
    history.add(rows)
    trials = [record_of(job, job, folder / TRIALS, is_live=True) for job in history.jobs.values()]
    return trials, json.loads(rows.profile[0]) if rows.profile else {}


def masked_trial(trial: TrialRecord, mask: Mask) -> TrialRecord:
    """Return the trial as a page may show it, without its secrets."""
    parameters = mask.value(trial.parameters)
    if parameters == trial.parameters and not (trial.error or trial.message):
        return trial
    return replace(
        trial,
        parameters=parameters,
        sent=mask.value(trial.sent),
        error=trial.error and mask.output(trial.error),
        message=mask.output(trial.message),
    )


def masked_experiment(experiment: Experiment) -> Experiment:
    """Return the experiment as a page may show it, without its secrets."""
    mask = Mask(experiment.config)
    return replace(
        experiment,
        config=mask.value(experiment.config),
        trials=[masked_trial(trial, mask) for trial in experiment.trials],
        imported=[masked_trial(trial, mask) for trial in experiment.imported],
    )

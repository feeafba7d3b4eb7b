"""Where each trial keeps its model, and the bound on disk use: only the best trials keep theirs."""

import contextlib
import itertools
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trialyard.core import files as layout
from trialyard.core.errors import TrialyardError
from trialyard.core.objective import Direction, Objective
from trialyard.core.status import Status
from trialyard.results.comparison import rerun_arguments
from trialyard.results.experiment import open_experiment, read_trials
from trialyard.results.records import TrialRecord

KEPT = 3
MOST_LISTED = 100  # of the files in a folder

_running_in_process: list[Path] = []  # trials' folders; a retry runs within the trial that failed


def is_in_a_trial() -> bool:
    """Return whether this process is running a trial of a search."""
    return bool(_running_in_process or os.environ.get("NNI_OUTPUT_DIR"))


def trial_model_folder() -> Path | None:
    """Make room for this trial's model and return its folder, or None outside a search."""
    if _running_in_process:
        return _running_in_process[-1] / layout.MODEL_FOLDER
    if not (output := os.environ.get("NNI_OUTPUT_DIR")):
        return None
    clean_up_after(Path(output))
    return Path(output, layout.MODEL_FOLDER)


def saved_files(trial: TrialRecord) -> list[tuple[str, int]]:
    """Return the first of the files that a trial has saved, by name in its folder and size."""
    found = []
    for kept in (layout.OUTPUT, layout.MODEL_FOLDER):
        with contextlib.suppress(OSError):  # a trial that is beaten meanwhile loses them
            paths = (path for path in (trial.folder / kept).rglob("*") if path.is_file())
            for path in sorted(itertools.islice(paths, MOST_LISTED)):
                found.append((str(path.relative_to(trial.folder)), path.stat().st_size))
    return found


def clean_up_after(trial: Path, result: Mapping[str, Any] | None = None) -> None:
    """Run `clean_up_trials` on the experiment that holds the folder `trial`.

    Only a trial that has succeeded beats another, since a script may report a result and then fail.
    With its `result`, `trial` itself can be beaten. Cleaning up never fails a trial.
    """
    if experiment := layout.experiment_of(trial):
        clean_up_trials(
            experiment, {trial.name: result} if result is not None else {}, trial.parent
        )


def clean_up_trials(
    experiment: Path, results: Mapping[str, Mapping[str, Any]] = {}, place: Path | None = None
) -> None:
    """Delete the beaten models, checkpoints and outputs of an experiment.

    `results` are those that are not stored yet, and `place` holds the trials' folders.
    """
    place = place or experiment / layout.TRIALS
    with contextlib.suppress(OSError, TrialyardError):
        markers = place.glob(f"*/{layout.CHECKPOINTS}/{layout.CHECKPOINTS_MARKER}")
        folders = [*place.glob(f"*/{layout.MODEL_FOLDER}"), *(marker.parent for marker in markers)]
        outputs = (one.with_name(layout.OUTPUT) for one in place.glob(f"*/{layout.OUTPUT_MARKER}"))
        if not (folders := [*folders, *outputs]):
            return
        found, config = read_trials(experiment, {folder.parent.name for folder in folders})
        if rerun_arguments(config):  # any of its runs may turn out to be the leader's typical one
            return
        trials, objectives = {one.id: one for one in found}, _objectives(config)
        winners = [one for one in found if one.succeeded]
        for id_ in results.keys() & trials:
            trials[id_].status, trials[id_].metrics = Status.SUCCEEDED, dict(results[id_])
        for folder in folders:
            owner = trials.get(folder.parent.name)
            if owner and _is_beaten(owner, folder, winners, found, objectives):
                shutil.rmtree(folder, ignore_errors=True)
                if folder.name == layout.OUTPUT:
                    folder.with_name(layout.OUTPUT_MARKER).unlink(missing_ok=True)


def _is_beaten(
    trial: TrialRecord,
    folder: Path,
    winners: list[TrialRecord],
    every: list[TrialRecord],
    objectives: list[Objective],
) -> bool:
    """Return whether three others that still have such a folder beat it, and it is on no front."""
    if not trial.status.has_ended:
        return False
    has_model = trial.status is Status.SUCCEEDED or trial.ending.timed_out
    if folder.name == layout.CHECKPOINTS and not has_model:
        return trial.status is not Status.FAILED  # one that was killed goes on from it on resume
    rivals = winners if trial.status is Status.SUCCEEDED else every
    rivals = [one for one in rivals if one.id != trial.id and one.status.has_ended]
    rivals = [one for one in rivals if (folder.parent.with_name(one.id) / folder.name).exists()]
    # Here an unfinished trial counts by the score that it had reached, if it has one.
    own, *others = (
        replace(one, status=Status.SUCCEEDED) if one.status is Status.EARLY_STOPPED else one
        for one in [trial, *rivals]
    )
    field = [own, *others]
    return not any(own in (*one.ranked(field)[:KEPT], *one.front(field)) for one in objectives)


def _objectives(config: dict[str, Any]) -> list[Objective]:
    """Return the stated objective, or both directions if the config states none."""
    stated = Objective.of_config(config)
    return [stated] if stated else [Objective.to(direction) for direction in Direction]


@contextlib.contextmanager
def trial_in_process(experiment: Path) -> Iterator[None]:
    """Enclose one trial of a search that has no manager. Only the best trial's model stays."""
    draft = experiment / layout.NAS_TRIALS / f"running-{secrets.token_hex(4)}"
    _running_in_process.append(draft)
    try:
        yield
        if draft.exists():
            _keep_if_best(draft, experiment)
    finally:
        _running_in_process.pop()
        shutil.rmtree(draft, ignore_errors=True)


def _keep_if_best(draft: Path, folder: Path) -> None:
    experiment = open_experiment(folder)
    latest = experiment.trials[-1]
    if latest.succeeded and latest is experiment.best() and not latest.folder.exists():
        draft.rename(latest.folder)
        for beaten in set(draft.parent.iterdir()) - {latest.folder}:
            shutil.rmtree(beaten, ignore_errors=True)

"""Where each trial keeps its model, and the bound on disk use: only the best trials keep theirs."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from trialyard.core import layout
from trialyard.core.objective import DIRECTION_VARIABLE, SCORE, Direction, Objective
from trialyard.core.status import Status
from trialyard.errors import TrialyardError
from trialyard.results.experiment import open_experiment, read_trials
from trialyard.results.records import TrialRecord

KEPT = 3

_running_in_process: list[Path] = []  # trials' folders; a retry runs within the trial that failed


def is_in_a_trial() -> bool:
    return bool(_running_in_process or os.environ.get("NNI_OUTPUT_DIR"))


def trial_model_folder() -> Path | None:
    """Where this trial's model belongs, after making room. None outside an experiment."""
    if _running_in_process:
        return _running_in_process[-1] / layout.MODEL_FOLDER
    if not (output := os.environ.get("NNI_OUTPUT_DIR")):
        return None
    drop_beaten(Path(output))
    return Path(output, layout.MODEL_FOLDER)


def drop_beaten(trial: Path, score: float | None = None) -> None:
    """Delete the models and checkpoints that are beaten, in the experiment of the folder `trial`.

    Only a trial that has succeeded beats another, since a script may report a result and then fail.
    With its `score`, `trial` itself can be beaten. Tidying never fails a trial.
    """
    if not (experiment := layout.experiment_of(trial)):
        return
    models = trial.parent.glob(f"*/{layout.MODEL_FOLDER}")
    markers = trial.parent.glob(f"*/{layout.CHECKPOINTS}/{layout.CHECKPOINTS_MARKER}")
    with contextlib.suppress(OSError, TrialyardError):
        folders = [*models, *(marker.parent for marker in markers)]
        trials = {one.id: one for one in read_trials(experiment, {f.parent.name for f in folders})}
        winners = [one for one in trials.values() if one.succeeded]
        if score is not None and trial.name in trials:
            trials[trial.name].status, trials[trial.name].metrics = Status.SUCCEEDED, {SCORE: score}
        for folder in folders:
            if (owner := trials.get(folder.parent.name)) and _is_beaten(owner, folder, winners):
                shutil.rmtree(folder, ignore_errors=True)


def _is_beaten(trial: TrialRecord, folder: Path, winners: list[TrialRecord]) -> bool:
    if trial.status is not Status.SUCCEEDED:
        # A trial that was killed runs again on resume, from its checkpoint.
        may_resume = trial.status is Status.FAILED and folder.name == layout.CHECKPOINTS
        return trial.status.has_ended and not may_resume
    rivals = [one for one in winners if one.id != trial.id]
    rivals = [one for one in rivals if (folder.parent.with_name(one.id) / folder.name).exists()]
    return not any(trial in one.ranked([trial, *rivals])[:KEPT] for one in _objectives())


def _objectives() -> list[Objective]:
    """Where the config states no direction, the trials at either end may be the best."""
    told = Objective.if_stated(os.environ.get(DIRECTION_VARIABLE))
    return [told] if told else [Objective.to(direction) for direction in Direction]


@contextlib.contextmanager
def trial_in_process(experiment: Path) -> Iterator[None]:
    """Around one trial of a search that has no manager. Only the best trial's model stays."""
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

"""The model that each trial keeps in its own folder, and the bound on how many are kept."""

import contextlib
import json
import math
import os
import secrets
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from trialyard.results.database import DATABASE
from trialyard.retention import drop_middle_ranks
from trialyard.search.scores import score_of

MODEL_FOLDER = "trialyard-model"
UNFINISHED = ("WAITING", "RUNNING", "UNKNOWN")

_running_in_process: list[Path] = []  # trials' folders; a retry runs within the trial that failed


def is_in_a_trial() -> bool:
    return bool(_running_in_process or os.environ.get("NNI_OUTPUT_DIR"))


def trial_model_folder() -> Path | None:
    """Where this trial's model belongs, after making room. None outside an experiment."""
    if _running_in_process:
        return _running_in_process[-1] / MODEL_FOLDER
    output = os.environ.get("NNI_OUTPUT_DIR")
    if not output:
        return None
    # Tidying must not fail a trial, and a remote one has no database to ask.
    with contextlib.suppress(OSError, IndexError, ValueError, TypeError, sqlite3.Error):
        drop_beaten_models(Path(output).absolute())
    return Path(output, MODEL_FOLDER)


@contextlib.contextmanager
def trial_in_process(experiment: Path) -> Iterator[None]:
    """Around one trial of a search that has no manager. Only the best trial's model stays."""
    draft = experiment / "trials" / f"running-{secrets.token_hex(4)}"
    _running_in_process.append(draft)
    try:
        yield
        if draft.exists():
            _keep_if_best(draft, experiment)
    finally:
        _running_in_process.pop()
        shutil.rmtree(draft, ignore_errors=True)


def _keep_if_best(draft: Path, folder: Path) -> None:
    from trialyard.results.experiment import open_experiment  # no other trial needs its imports

    experiment = open_experiment(folder)
    latest = experiment.trials[-1]
    if latest.succeeded and latest is experiment.best() and not latest.folder.exists():
        draft.rename(latest.folder)
        for beaten in set(draft.parent.iterdir()) - {latest.folder}:
            shutil.rmtree(beaten, ignore_errors=True)


def drop_beaten_models(trial: Path) -> None:
    """Ranks come from the database, since a script may report any number, and then still fail."""
    database = trial.parents[3] / DATABASE
    ranked, beaten = [], []
    address = f"{database.as_uri()}?mode=ro"
    with contextlib.closing(sqlite3.connect(address, uri=True, timeout=1)) as connection:
        for model in trial.parent.glob(f"*/{MODEL_FOLDER}"):
            status, number, score = _outcome(connection, model.parent.name)
            if status == "SUCCEEDED" and score is not None and math.isfinite(score):
                ranked.append((score, number, model))
            elif status not in UNFINISHED and model.parent != trial:
                beaten.append(model)
    drop_middle_ranks(ranked)
    for model in beaten:
        shutil.rmtree(model, ignore_errors=True)


def _outcome(connection: sqlite3.Connection, trial_id: str) -> tuple[str, int, float | None]:
    """A trial's status, number and score."""
    events = connection.execute(
        "select event, sequenceId from TrialJobEvent where trialJobId = ? order by rowid",
        [trial_id],
    ).fetchall()
    finals = connection.execute(
        "select data from MetricData where trialJobId = ? and +type = 'FINAL' order by rowid",
        [trial_id],  # the plus makes SQLite use the index of ids, not that of types
    ).fetchall()
    if not events:
        return "UNKNOWN", 0, None
    score = score_of(json.loads(json.loads(finals[0][0]))) if finals else None
    return events[-1][0], events[0][1] or 0, score

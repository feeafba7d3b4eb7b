"""Write a search to MLflow: a parent run, a child run for each trial, and a pyfunc model.

A logged model names this module as its loader, and carries a copy of this package, since
trialyard is not on PyPI. MLflow itself is imported only to write.
"""

import contextlib
import logging
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialyard.core.errors import InputError, TrialyardError, install_command
from trialyard.core.files import OUTPUT
from trialyard.core.objective import SCORE
from trialyard.core.status import Status
from trialyard.core.text import counted
from trialyard.models.bundles.folder import find_exported, requirements_of
from trialyard.models.bundles.manifest import ONNX, Manifest, read_manifest
from trialyard.models.bundles.model import Batch
from trialyard.results.experiment import Experiment, masked_experiment
from trialyard.results.records import TrialRecord, flattened
from trialyard.serving.export import copy_bundle, export, own_files, trial_to_export
from trialyard.serving.loading import load_model

SEARCH_TAG, COMPLETE_TAG = "trialyard.experiment", "trialyard.complete"
MAX_KEY, MAX_VALUE = 240, 6000  # characters; MLflow allows a key 250
_RUN_STATUS = {
    Status.SUCCEEDED: "FINISHED",
    Status.FAILED: "FAILED",
    Status.DIVERGED: "FAILED",
    Status.RUNNING: "RUNNING",
    Status.WAITING: "SCHEDULED",
    Status.PAUSED: "SCHEDULED",
}  # any other trial was stopped, which MLflow calls KILLED


def export_to_mlflow(
    experiment: Experiment, uri: str, trial: str | None, onnx: bool, overwrite: bool
) -> list[str]:
    """Write a search to the tracking store at `uri`, and return the lines that say so.

    An earlier export of the same search is deleted only once the new one is complete.
    """
    if not uri.strip():
        raise InputError("--mlflow takes an address, such as sqlite:///mlflow.db; got nothing")
    mlflow = _import_mlflow()
    with tempfile.TemporaryDirectory(prefix="trialyard-") as temporary:
        folder = Path(temporary, "bundle")
        result = _result_of(experiment, folder, trial, onnx)
        with _reported(InputError, "cannot open the store of --mlflow"):
            mlflow.set_tracking_uri(uri)
            store = _Store(mlflow, masked_experiment(experiment))
            earlier = store.earlier_runs()
        if not overwrite and any(COMPLETE_TAG in run.data.tags for run in earlier):
            raise InputError(
                f"MLflow's experiment {store.name!r} already has {experiment.id}; "
                "pass --force to replace its runs"
            )
        with _reported(TrialyardError, "cannot write to MLflow; run the command again"):
            parent = store.write_runs(result)
            line = _log_result(mlflow, parent, result, folder)
            store.finish(parent, earlier)
    trials = counted(len(experiment.trials), "trial")
    return [f"Wrote {trials} to MLflow's experiment {store.name!r}, under the run {parent}.", line]


def _import_mlflow() -> Any:
    if not find_spec("mlflow"):
        raise TrialyardError(f"--mlflow needs MLflow; run: {install_command('mlflow')}")
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its own 7 take minutes
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # two lines a run
    logging.disable(logging.WARNING)
    import mlflow

    return mlflow


@contextlib.contextmanager
def _reported(kind: type[TrialyardError], what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # MLflow passes on the errors of its databases and clouds
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        reason = re.sub(r"(?<=://)[^/\s]*@", "", reason)  # an address may hold a password
        if isinstance(error, ModuleNotFoundError) and error.name in ("alembic", "sqlalchemy"):
            reason += f"; run: {install_command('mlflow')}"
        raise kind(f"{what}: {reason}") from None


Result = Manifest | TrialRecord | str  # a bundle, a trial without one, or why there is neither


def _result_of(experiment: Experiment, folder: Path, trial: str | None, onnx: bool) -> Result:
    """Find what the search gave, and if that is a bundle, write it to `folder`."""
    if trial is None and (tuned := find_exported(experiment.id, experiment.config)):
        return copy_bundle(tuned.files, folder, onnx, overwrite=False)  # of a table, the ensemble
    chosen = None
    try:
        chosen = trial_to_export(experiment, trial) if experiment.trials or trial else None
        if chosen and not onnx and own_files(chosen):
            return chosen
        return export(experiment, folder, onnx=onnx, trial=trial)
    except TrialyardError as error:
        if onnx or isinstance(error, InputError):
            raise
        return chosen or str(error)


class _Store:
    """The runs of one search in one of MLflow's experiments."""

    def __init__(self, mlflow: Any, search: Experiment) -> None:
        self._entities, self._client, self._search = mlflow.entities, mlflow.MlflowClient(), search
        self.name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or search.name
        self._id = mlflow.set_experiment(self.name).experiment_id

    def earlier_runs(self) -> list[Any]:
        wanted = f"tags.`{SEARCH_TAG}` = '{self._search.id}'"
        runs = list(page := self._client.search_runs([self._id], wanted))
        while page.token:
            runs += (page := self._client.search_runs([self._id], wanted, page_token=page.token))
        return runs

    def write_runs(self, result: Result) -> str:
        """Write the parent run, which describes `result`, and its children. Return its id."""
        search, parameters, metrics = self._search, dict[str, Any](), dict[str, Any]()
        tags = {"trialyard.objective": str(search.objective)}
        if notes := search.notes():
            tags["mlflow.note.content"] = "\n\n".join(notes)
        number = result.number if isinstance(result, TrialRecord) else None
        if isinstance(result, Manifest):
            number = result.trial.number if result.trial else None
            for split, scores in result.scores.items():
                metrics |= {f"{split}_{name}": score for name, score in scores.items()}
        for trial in (one for one in search.trials if one.number == number):
            parameters, metrics = trial.parameters, metrics | _metrics_of(trial)
            tags["trialyard.trial"] = str(number)
        parent = self._create(search.name, search.started, tags, parameters, metrics)
        for trial in search.trials:
            self._write_trial(parent, trial)
        return parent

    def finish(self, parent: str, earlier: list[Any]) -> None:
        ends = [trial.ended for trial in self._search.trials if trial.ended]
        self._client.set_terminated(parent, "FINISHED", _milliseconds(max(ends, default=None)))
        self._client.set_tag(parent, COMPLETE_TAG, "true")
        for run in earlier:
            self._client.delete_run(run.info.run_id)

    def _write_trial(self, parent: str, trial: TrialRecord) -> None:
        tags = {
            "mlflow.parentRunId": parent,
            "trialyard.trial": str(trial.number),
            "trialyard.status": trial.status_word,
        }
        if trial.error:
            tags["trialyard.error"] = trial.error[:MAX_VALUE]
        name, started = f"trial {trial.number}", trial.spans[0][0] if trial.spans else None
        run = self._create(name, started, tags, trial.parameters, _metrics_of(trial), trial.curve)
        status = _RUN_STATUS.get(trial.status, "KILLED")
        if status in ("RUNNING", "SCHEDULED"):
            self._client.update_run(run, status)
        else:
            self._client.set_terminated(run, status, _milliseconds(trial.ended))

    def _create(
        self,
        name: str,
        started: float | None,
        tags: dict[str, str],
        parameters: dict[str, Any],
        metrics: dict[str, Any],
        curve: Sequence[float] = (),
    ) -> str:
        tags = tags | {SEARCH_TAG: self._search.id}
        run = self._client.create_run(self._id, _milliseconds(started), tags, name).info
        numbers = {key: x for key, x in metrics.items() if isinstance(x, int | float)}
        points = [(key, value, 0) for key, value in _with_valid_keys(numbers).items()]
        points += [("trialyard.curve", score, step) for step, score in enumerate(curve, 1)]
        self._client.log_batch(
            run.run_id,
            [
                self._entities.Metric(key, float(value), run.start_time, step)
                for key, value, step in points
                if isfinite(value)
            ],
            [
                self._entities.Param(key, str(value)[:MAX_VALUE])
                for key, value in _with_valid_keys(flattened(parameters)).items()
            ],
        )
        return run.run_id


def _metrics_of(trial: TrialRecord) -> dict[str, Any]:
    """Return a trial's metrics. Its score is `score`, unless another metric has that name."""
    metrics = flattened(trial.metrics) | {SCORE: trial.score}
    if "score" not in metrics:
        metrics["score"] = metrics.pop(SCORE)
    return metrics


def _with_valid_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the characters that MLflow refuses in a key, without making two keys equal."""
    valid: dict[str, Any] = {}
    for given, value in values.items():
        key = re.sub(r"[^\w./ -]", "_", given)[:MAX_KEY]
        if key != posixpath.normpath(key) or key.startswith(("/", ".")):  # a key may be a path
            key = re.sub(r"[./]", "_", key) or "_"
        while key in valid or (key != given and key in values):
            key += "_"
        valid[key] = value
    return valid


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(1000 * seconds)


def _log_result(mlflow: Any, run: str, result: Result, folder: Path) -> str:
    """Add the model, or else the files, to the parent run. Return a line that says which."""
    if isinstance(result, str):
        return f"It has no model, since {result}"
    if isinstance(result, TrialRecord):
        if not own_files(result):
            return f"It has no model, since trial {result.number} saved none."
        mlflow.MlflowClient().log_artifacts(run, str(result.folder / OUTPUT), "files")
        return f"The files of trial {result.number} are at runs:/{run}/files"
    if result.network.get("kind") == "own" and ONNX not in result.files:
        mlflow.MlflowClient().log_artifacts(run, str(folder), "bundle")
        return f"The model needs its own class to load, so its bundle is at runs:/{run}/bundle"
    code, unneeded = folder.with_name("trialyard"), ("__pycache__", "workspace")
    shutil.copytree(Path(__file__).parents[1], code, ignore=shutil.ignore_patterns(*unneeded))
    with mlflow.start_run(run):
        model = mlflow.pyfunc.log_model(
            name="model",
            loader_module=__name__,
            data_path=str(folder),
            code_paths=[str(code)],
            pip_requirements=requirements_of(folder, result),
        )
    return f"Use the model with: mlflow.pyfunc.load_model({model.model_uri!r})"


class _PyfuncModel:
    """A bundle as MLflow calls it, with the columns that `trialyard predict` writes."""

    def __init__(self, folder: Path) -> None:
        manifest = read_manifest(folder, verify=False)
        self._is_table = manifest.kind == "table"
        self._model = load_model(folder, onnx=manifest.network.get("kind") == "own")

    def predict(self, model_input: Any, params: Any = None) -> pd.DataFrame:
        model = self._model
        values = np.concatenate([batch.values for batch in model.batches(self._rows(model_input))])
        if not model.classes:
            frame = pd.DataFrame(values.reshape(len(values), -1)).add_prefix("prediction_")
            return frame.rename(columns={"prediction_0": "prediction"})
        frame = pd.DataFrame(values, columns=[f"probability_{label}" for label in model.classes])
        frame.insert(0, "prediction", model.predictions(Batch(values)))
        return frame

    def _rows(self, given: Any) -> Any:
        """Return the input in a form that cannot name a file, since MLflow may be serving it."""
        if isinstance(given, pd.DataFrame) or (self._is_table and isinstance(given, Mapping)):
            return given
        if isinstance(given, list) and given and isinstance(given[0], Mapping):
            return pd.DataFrame(given, dtype=object)
        rows = np.asarray(given, object if self._is_table and isinstance(given, list) else None)
        if not rows.ndim or (not self._is_table and rows.dtype.kind not in "buif"):
            raise InputError("this model takes a DataFrame or an array of values, and no file")
        return rows


def _load_pyfunc(path: str) -> _PyfuncModel:
    """Load a logged bundle. MLflow calls the function of this name in a model's loader module."""
    return _PyfuncModel(Path(path))

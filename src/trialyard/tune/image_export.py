"""After a search on images, exports the best network."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trialyard.core.files import MODEL_FOLDER, atomic_write
from trialyard.core.objective import SCORE, Direction
from trialyard.core.text import assignments, brief, counted, printable, say
from trialyard.data import Data
from trialyard.models.bundles.manifest import CONSTANT, Fingerprint, Manifest, file_hashes
from trialyard.models.bundles.networks.runtime import OnnxExportError
from trialyard.results.experiment import Experiment
from trialyard.results.records import TrialRecord, flattened
from trialyard.serving.export import export

_FACTS = ".facts.json"  # in the work folder, until the export


class _Facts(BaseModel):
    """What the bundle is to say of the images. No trial knows it, and a resumed search needs it."""

    warnings: list[str] = []
    fingerprint: Fingerprint | None = None


def keep_for_export(data: Data, warnings: list[str], folder: Path) -> None:
    """An indented warning lists a file under the one before it, and stays out of the bundle."""
    hashes = file_hashes(file.path for file in data.train.files)
    facts = _Facts(
        warnings=[printable(one).removesuffix(":") for one in warnings if one[0] != " "],
        fingerprint=Fingerprint.of(hashes) if len(hashes) else None,
    )
    with atomic_write(folder / _FACTS) as file:
        file.write(facts.model_dump_json().encode())


def export_network(experiment: Experiment, folder: Path) -> list[str]:
    # Few validation images make many ties, and the first of them is seldom the best network.
    objective = (
        experiment.objective.then_by("has_model", Direction.MAXIMIZE)
        .then_by("seconds", Direction.MAXIMIZE)
        .then_by("val_loss", Direction.MINIMIZE)
    )
    first, finished = experiment.best(), (one for one in experiment.trials if one.succeeded)
    best = min(finished, key=lambda trial: objective.losses(_report(trial)))
    path = folder / _FACTS
    facts = _Facts.model_validate_json(path.read_bytes()) if path.exists() else _Facts()
    manifest = _export_with_onnx(replace(experiment, trials=[best]), folder, dict(facts))
    path.unlink(missing_ok=True)
    tie = ""
    if best is not first:
        tie = f" (trial {first.number} ties, but is shorter or has more loss)"
    return [
        f"Best: trial {best.number}, score {brief(best.score)}{tie}",
        f"  {assignments(flattened(best.parameters))}",
        *(f"  {split}: {assignments(scores)}" for split, scores in manifest.scores.items()),
        *_in_proportion(manifest),
    ]


def _in_proportion(manifest: Manifest) -> Iterator[str]:
    name = "loss" if manifest.tuned_metric == "log-loss" else str(manifest.tuned_metric)
    for split, intervals in manifest.intervals.items():
        guess = manifest.baselines[CONSTANT][split].get(name)
        if name in intervals and guess is not None:
            low, high = intervals[name]
            yield (
                f"  On {counted(manifest.examples[split], f'{split} image')}, the 95% interval of "
                f"{name} is {low:.4g} to {high:.4g}; a {CONSTANT} has {guess:.4g}."
            )


def _export_with_onnx(experiment: Experiment, folder: Path, facts: dict[str, Any]) -> Manifest:
    """The file lets the model run without torch, but is not worth losing the model for."""
    if find_spec("onnx") and find_spec("onnxruntime"):
        try:
            return export(experiment, folder, onnx=True, overwrite=True, facts=facts)
        except OnnxExportError as error:
            say(f"warning: the model will need torch, since {error}")
    return export(experiment, folder, overwrite=True, facts=facts)


def _report(trial: TrialRecord) -> dict[str, object]:
    has_model, seconds = (trial.folder / MODEL_FOLDER).exists(), trial.parameters.get("seconds")
    return {**trial.metrics, SCORE: trial.score, "has_model": has_model, "seconds": seconds}

"""After a search on images, exports the best network."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from trialyard.bundles.manifest import Manifest
from trialyard.core.layout import MODEL_FOLDER
from trialyard.core.objective import SCORE, Direction
from trialyard.networks.onnx_runtime import NoOnnx
from trialyard.results.experiment import Experiment
from trialyard.results.records import TrialRecord, flattened
from trialyard.serving.export import export
from trialyard.text import assignments, brief, say


def export_network(experiment: Experiment, folder: Path) -> list[str]:
    # Few validation images make many ties, and the first of them is seldom the best network.
    objective = (
        experiment.objective.then_by("has_model", Direction.MAXIMIZE)
        .then_by("seconds", Direction.MAXIMIZE)
        .then_by("val_loss", Direction.MINIMIZE)
    )
    first, finished = experiment.best(), (one for one in experiment.trials if one.succeeded)
    best = min(finished, key=lambda trial: objective.losses(_report(trial)))
    manifest = _export_with_onnx(replace(experiment, trials=[best]), folder)
    tie = ""
    if best is not first:
        tie = f" (trial {first.number} ties, but is shorter or has more loss)"
    return [
        f"Best: trial {best.number}, score {brief(best.score)}{tie}",
        f"  {assignments(flattened(best.parameters))}",
        *(f"  {split}: {assignments(scores)}" for split, scores in manifest.scores.items()),
    ]


def _export_with_onnx(experiment: Experiment, folder: Path) -> Manifest:
    """The file lets the model run without torch, but is not worth losing the model for."""
    if find_spec("onnx") and find_spec("onnxruntime"):
        try:
            return export(experiment, folder, onnx=True, overwrite=True)
        except NoOnnx as error:
            say(f"warning: the model will need torch, since {error}")
    return export(experiment, folder, overwrite=True)


def _report(trial: TrialRecord) -> dict[str, object]:
    has_model, seconds = (trial.folder / MODEL_FOLDER).exists(), trial.parameters.get("seconds")
    return {**trial.metrics, SCORE: trial.score, "has_model": has_model, "seconds": seconds}

"""A bundle from the checkpoint of a trial that kept no model, as in experiments of early releases.

A checkpoint does not name its network. So the shipped scripts' networks are tried, and one is taken
only if it fits the weights and gives the trial's score again.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trialyard.core.errors import InputError
from trialyard.core.files import CHECKPOINTS
from trialyard.data import Data, load
from trialyard.data.catalog import known_name
from trialyard.models import build
from trialyard.models.bundles.networks.description import Normalize, architecture_change
from trialyard.models.bundles.networks.metadata import ModelInfo
from trialyard.models.bundles.networks.saving import write_bundle
from trialyard.results.experiment import Experiment
from trialyard.results.records import TrialRecord
from trialyard.training.checkpoints import EVALUATOR_FORMAT, read_checkpoint


def pack_checkpoint(trial: TrialRecord, experiment: Experiment, folder: Path) -> str | None:
    """Write the bundle to `folder`, or return why that cannot be done."""
    try:
        weights, settings = _read(trial.folder / CHECKPOINTS)
        name = settings["dataset"]
        code = Path(experiment.config.get("trialCodeDirectory") or ".")
        data = load(known_name(name) or code / Path(name).expanduser(), size=settings["size"])
    except InputError as error:
        return f"its checkpoint cannot be used ({error})"
    for network in _candidates(settings, weights, data):
        if not architecture_change(weights, network.state_dict()):
            network.load_state_dict(weights)
            info = ModelInfo(data=data, settings=settings, torch_seed=None)
            scores = write_bundle(network, folder, info).scores["validation"]
            score = scores["accuracy" if data.classes else "mse"]
            if score is not None and math.isclose(score, trial.score or 0, rel_tol=1e-3):
                return None
    return "no built-in network gives its score from its checkpoint"


def _read(checkpoints: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if saved := read_checkpoint(max(checkpoints.glob("*.pt"), default=checkpoints / "0001.pt")):
        return saved["model"], saved["settings"]
    saved = read_checkpoint(checkpoints / "last.ckpt", EVALUATOR_FORMAT)
    if not saved or not saved["data"]:
        raise InputError("it is damaged, or does not name its data")
    name, _, shape = saved["data"].rpartition(" at ")
    weights = {key.removeprefix("_model."): value for key, value in saved["state_dict"].items()}
    return weights, {"dataset": name, "size": int(shape.split("x")[-1]) if "x" in shape else None}


def _candidates(
    settings: dict[str, Any], weights: dict[str, Tensor], data: Data
) -> Iterator[nn.Module]:
    first = next(iter(weights.values()))
    mlp = {"_name": "mlp", "features": len(first), "layers": len(weights) // 2 - 1}
    named = [settings.get("network", ""), f"se_resnext{settings.get('depth')}"]
    for name in (*named, "cnn", "small_cnn", *([mlp] if first.dim() == 2 else [])):
        try:
            network = build(name, in_shape=data.shape, outputs=data.outputs)
        except InputError:
            continue
        yield network
        if name is mlp:
            yield nn.Sequential(Normalize(0.1307, 0.3081), network)  # evaluators/classification.py

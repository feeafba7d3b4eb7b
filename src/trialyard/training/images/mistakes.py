"""Finds a trained network's worst mistakes on the held-out images, and takes their pictures."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from trialyard.core.errors import InputError
from trialyard.data.splits import Data, Split
from trialyard.models.bundles.manifest import Manifest
from trialyard.models.bundles.mistakes import Pictured, picture_of, worst_mistakes
from trialyard.models.bundles.networks.outputs import as_numpy, values_of
from trialyard.models.bundles.networks.scoring import Pair


def pictured_mistakes(
    data: Data, predictions: dict[str, Pair], manifest: Manifest
) -> list[Pictured]:
    """`predictions` are by split."""
    splits: dict[str, Split] = {name: getattr(data, name) for name in predictions}
    examples = [(name, at) for name, split in splits.items() for at in range(len(split))]
    places = [splits[name].files[at].name if splits[name].files else at for name, at in examples]
    outputs, actual = (
        np.concatenate([*map(as_numpy, parts)]) for parts in zip(*predictions.values(), strict=True)
    )
    values = values_of(outputs, manifest)
    chosen = values.argmax(1) if manifest.classes else None
    worst = worst_mistakes(actual.ravel(), values, chosen, manifest.classes, places)

    def pictured(position: int) -> Pictured:
        name, at = examples[position]
        return Pictured(worst[position], _picture(splits[name], at), name)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(pictured, worst))


def _picture(split: Split, at: int) -> str:
    """From the file, where there still is one: the network may have seen far fewer pixels."""
    with contextlib.suppress(InputError):
        if split.files:
            return picture_of(split.files[at].path)
    [pixels], _ = next(split.batches(1, torch.tensor([at])))
    return picture_of(as_numpy(pixels.mul(255).round().byte()))

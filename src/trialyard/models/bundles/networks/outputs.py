"""What a network's outputs mean, and how many to ask for at once. It needs no torch."""

import math
from typing import Any

import numpy as np

from trialyard.models.bundles.manifest import Manifest


def batch_size(shape: tuple[int, ...], least: int = 4) -> int:
    """Small enough for the feature maps of large images to fit in memory."""
    return max(least, min(512, 2**18 // math.prod(shape)))


def as_numpy(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()


def values_of(outputs: np.ndarray, manifest: Manifest) -> np.ndarray:
    """A row for each input: class probabilities, or numbers. One output serves two classes."""
    values = outputs.reshape(len(outputs), -1)
    if not manifest.classes:
        return values if values.dtype == np.float64 else values.astype(np.float32)
    values, are_logits = values.astype(np.float64), manifest.outputs == "logits"
    with np.errstate(all="ignore"):  # a diverged model's outputs overflow
        if values.shape[1] == 1:
            second = 1 / (1 + np.exp(-values)) if are_logits else values
            return np.hstack([1 - second, second])
        if not are_logits:
            return values
        powers = np.exp(values - values.max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True)

"""A network learns numbers around 0, and is then made to predict in the target's own units."""

from dataclasses import replace

import torch
from torch import nn

from trialyard.data.splits import Split
from trialyard.models.bundles.networks.scoring import Pair

# Of the numbers that are learnt. At 1, the last layer's steps would be too large for them.
DEVIATION = 10


class Units:
    """Of the training targets. Classes have none, and pass through as they are."""

    def __init__(self, train: Split) -> None:
        self._are_numbers = train.targets.is_floating_point()
        targets = train.targets.double()
        self._mean = targets.mean().item()
        self._unit = (targets.std(correction=0).item() or 1.0) / DEVIATION

    def removed_from(self, split: Split) -> Split:
        if not self._are_numbers:
            return split
        return replace(split, targets=((split.targets - self._mean) / self._unit).float())

    def restored(self, pair: Pair) -> Pair:
        if not self._are_numbers:
            return pair
        return (pair[0].cpu().double() * self._unit + self._mean).float(), pair[1]

    @torch.no_grad()
    def build_into(self, model: nn.Module) -> None:
        """Into the layer that gives its outputs, so that a bundle or an ONNX file needs no more."""
        if self._are_numbers:
            for member in getattr(model, "members", [model]):
                *_, head = (layer for layer in member.modules() if isinstance(layer, nn.Linear))
                head.weight.mul_(self._unit)
                head.bias.mul_(self._unit).add_(self._mean)

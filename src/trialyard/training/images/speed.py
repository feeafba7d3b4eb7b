"""How fast this machine, as busy as it is now, runs a network."""

import time

import torch
from torch import Tensor, nn

from trialyard.models.bundles.networks.metadata import evaluating

ENOUGH_SECONDS = 0.4


def seconds_to_predict(model: nn.Module, batch: Tensor) -> float:
    """For each image."""
    with evaluating(model):
        return _seconds(model, batch, backward=False, repeats=3)


def seconds_to_train(model: nn.Module, batch: Tensor) -> float:
    """For each image. It leaves gradients and batch statistics in `model`."""
    # More repeats, since a moment's hiccup would narrow the network for the whole search.
    return _seconds(model.train(), batch, backward=True, repeats=8)


def _seconds(model: nn.Module, batch: Tensor, backward: bool, repeats: int) -> float:
    batch, times = batch.to(next(model.parameters())), []
    for repeat in range(repeats):  # the first builds the kernels
        started = time.perf_counter()
        total = model(batch).sum()
        if backward:
            total.backward()
        if batch.device.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - started)
        if repeat and sum(times[1:]) > ENOUGH_SECONDS:
            break
    return min(times) / len(batch)

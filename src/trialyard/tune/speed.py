"""How fast this machine, as busy as it is now, runs a network."""

import time

import torch
from torch import Tensor, nn

from trialyard.bundles.facts import undisturbed

REPEATS = 3  # the first builds the kernels
ENOUGH_SECONDS = 0.3


def seconds_to_predict(model: nn.Module, batch: Tensor) -> float:
    """For each image."""
    with undisturbed(model):
        return _seconds(model, batch, backward=False)


def seconds_to_train(model: nn.Module, batch: Tensor) -> float:
    """For each image. It leaves gradients and batch statistics in `model`."""
    return _seconds(model.train(), batch, backward=True)


def _seconds(model: nn.Module, batch: Tensor, backward: bool) -> float:
    batch, times = batch.to(next(model.parameters())), []
    for repeat in range(REPEATS):
        started = time.perf_counter()
        total = model(batch).sum()
        if backward:
            total.backward()
        if batch.device.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - started)
        if repeat and sum(times) > ENOUGH_SECONDS:
            break
    return min(times) / len(batch)

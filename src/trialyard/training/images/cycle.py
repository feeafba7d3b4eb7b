"""One cycle of the learning rate, paced by the clock so that it ends on time on any machine."""

import math
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from trialyard.core.process import set_progress
from trialyard.data.augment import Augmentation
from trialyard.data.splits import Batch, Split
from trialyard.training.images.recipe import Recipe
from trialyard.training.loop import Loop
from trialyard.training.steps import Stepper

WARM_UP = 0.1  # the share of the cycle in which the rate rises


def one_cycle(progress: float) -> float:
    """The share of the peak learning rate: from a tenth up to all of it, then down to none."""
    return min(0.1 + 0.9 * progress / WARM_UP, (1 - progress) / (1 - WARM_UP))


def train(
    stepper: Stepper, split: Split, recipe: Recipe, *, until: float, validations: int
) -> Iterator[float]:
    """Train for `recipe.epochs` or `until` a `time.time()`, whichever comes first.

    Yields the epochs done at evenly spaced moments, for that many `validations`, and at the end.
    """
    loop = Loop(stepper, Augmentation(recipe.shift, recipe.flip, recipe.erase), recipe.seed)
    count = min(len(split), max(2, round(recipe.share * len(split))))
    chosen = torch.randperm(len(split), generator=loop.generator)[:count]
    size, started, validated = min(recipe.batch_size, count), time.time(), 0
    # An ensemble divides a batch among its members, so each gets its own order of the images.
    orders = [_endless(split, chosen, size, loop.generator) for _ in range(recipe.members)]
    batches = map(_joined, zip(*orders, strict=True))

    def progress() -> float:
        by_time = (time.time() - started) / max(until - started, 1e-9)
        if recipe.epochs is None:
            return by_time
        by_steps = loop.step * size / (recipe.epochs * count) if recipe.epochs else 1
        # The clock takes over only if it must, so a run that has the time repeats exactly.
        return max(by_steps, 2 * by_time - 1)

    def schedule() -> Iterator[float]:
        while (done := progress()) < 1:
            yield recipe.lr * one_cycle(done)

    for _ in loop.steps(batches, schedule()):
        if validated < (due := math.floor(progress() * (validations + 1))) <= validations:
            validated = due
            set_progress(min(1, progress()))
            yield loop.step * size / count
    set_progress(1)
    yield loop.step * size / count


def _joined(batches: tuple[Batch, ...]) -> Batch:
    inputs, targets = zip(*batches, strict=True)
    return torch.cat(inputs), torch.cat(targets)


def _endless(
    split: Split, chosen: Tensor, size: int, generator: torch.Generator
) -> Iterator[Batch]:
    """Full batches only: a small one would count as much, with noisier batch statistics."""
    while True:
        order = chosen[torch.randperm(len(chosen), generator=generator)]
        yield from split.batches(size, order[: len(order) // size * size])

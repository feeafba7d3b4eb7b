"""One cycle of the learning rate, paced by the clock so that it ends on time on any machine."""

import itertools
import math
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from trialyard.data.augment import augment
from trialyard.data.splits import Batch, Split
from trialyard.images.recipe import Recipe

WARM_UP = 0.1  # the share of the cycle in which the rate rises

Update = Callable[[float], None]  # applies the gradients at a learning rate


def one_cycle(progress: float) -> float:
    """The share of the peak learning rate: from a tenth up to all of it, then down to none."""
    return min(0.1 + 0.9 * progress / WARM_UP, (1 - progress) / (1 - WARM_UP))


def train(
    model: nn.Module, update: Update, split: Split, recipe: Recipe, *, until: float, pauses: int = 0
) -> Iterator[float]:
    """Train for `recipe.epochs` or `until` a `time.time()`, whichever comes first.

    Yields the epochs done at each of `pauses` evenly spaced moments, and at the end.
    """
    generator = torch.Generator().manual_seed(recipe.seed)
    weight = next(model.parameters())
    count = min(len(split), max(2, round(recipe.share * len(split))))
    chosen = torch.randperm(len(split), generator=generator)[:count]
    started, seen, paused = time.time(), 0, 0

    def progress() -> float:
        by_time = (time.time() - started) / max(until - started, 1e-9)
        if recipe.epochs is None:
            return by_time
        # The clock takes over only if it must, so a run that has the time repeats exactly.
        return max(seen / (recipe.epochs * count) if recipe.epochs else 1, 2 * by_time - 1)

    for inputs, targets in _endless(split, chosen, recipe.batch_size, generator):
        if (done := progress()) >= 1:
            break
        if done * (pauses + 1) >= paused + 1:
            paused = math.floor(done * (pauses + 1))
            yield seen / count
        inputs = inputs.to(weight)
        if recipe.shift or recipe.flip:
            inputs = augment(inputs, generator, flip=recipe.flip, shift=recipe.shift)
        model.zero_grad()
        outputs, targets = model(inputs), targets.to(weight.device)
        functional.cross_entropy(outputs, targets, label_smoothing=recipe.smoothing).backward()
        update(recipe.lr * one_cycle(done))
        seen += len(inputs)
    yield seen / count


def _endless(
    split: Split, chosen: Tensor, size: int, generator: torch.Generator
) -> Iterator[Batch]:
    """Full batches only: a small one would count as much, with noisier batch statistics."""
    size = min(size, len(chosen))
    for _ in itertools.count():
        order = chosen[torch.randperm(len(chosen), generator=generator)]
        yield from split.batches(size, order[: len(order) // size * size])

"""Train the networks of all folds at once, as one batch of matrices.

A small network's step is mostly overhead, which they then share.
"""

import math
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.optim.adamw import adamw  # an Optimizer would spend seconds on importing the compiler

from trialyard.tables.encoder import Scaling
from trialyard.tables.families.base import FitJob, Fitted, Rows
from trialyard.tables.learners import SCALINGS, NetworkModel

FREQUENCIES, MAX_EMBEDDED = 3, 100  # for each of the first numbers
TRAINING_SHARE = 0.92  # of the time
WARM_UP = 0.04  # of the training
VALIDATIONS, PATIENCE = 40, 10  # at the validation loss
MAX_VALIDATED = 3000  # rows of a fold
EMBEDDING_RATE_FACTOR = 6  # times the learning rate, for the gains and the waves


class Hyperparameters(NamedTuple):
    """The fields of the `Network` family."""

    width: int
    layers: int
    epochs: int
    learning_rate: float
    l2: float
    dropout: float
    frequency: float
    scaling: Scaling


class Weights(NamedTuple):
    """The weights of a `NetworkModel`, with a first axis for the folds."""

    gains: Tensor
    frequencies: Tensor
    phases: Tensor
    layers: list[Tensor]
    biases: list[Tensor]

    def tensors(self) -> list[Tensor]:
        return [self.gains, self.frequencies, self.phases, *self.layers, *self.biases]

    def copy(self) -> "Weights":
        gains, frequencies, phases, *rest = (one.detach().clone() for one in self.tensors())
        count = len(self.layers)
        return Weights(gains, frequencies, phases, rest[:count], rest[count:])

    def forward(self, inputs: Tensor, masks: Iterator[Tensor] | None = None) -> Tensor:
        if self.frequencies.numel():
            numbers = inputs[:, :, None, : self.frequencies.shape[-1]]
            waves = torch.addcmul(self.phases, numbers, self.frequencies).sin()
            inputs = torch.cat([inputs, waves.flatten(2)], 2)
        state = inputs * self.gains
        for layer, bias in zip(self.layers[:-1], self.biases, strict=False):
            state = functional.silu(torch.baddbmm(bias, state, layer))
            state = state * next(masks) if masks else state
        return torch.baddbmm(self.biases[-1], state, self.layers[-1])


class Stack(NamedTuple):
    """Rows of each fold, padded to one size with rows of no weight."""

    inputs: Tensor
    targets: Tensor
    weights: Tensor


def train(network: Hyperparameters, job: FitJob) -> Fitted:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(job.seed)
    stack, widths = _stacked([fold.train for fold in job.folds], network)
    held = [(fold.validation or fold.train[:0])[:MAX_VALIDATED] for fold in job.folds]
    validation, _ = _stacked(held, network)
    counts = [len(fold.train) for fold in job.folds]
    size = int(np.clip(2 ** round(math.log2(max(counts) / 16)), 16, 256))
    steps = math.ceil(network.epochs * max(counts) / size)
    embedded = min(fold.train.features.numbers.shape[1] for fold in job.folds)
    weights = _initial(network, stack, job, min(embedded, MAX_EMBEDDED) * (network.frequency > 0))
    average, best = weights.copy(), weights.copy()
    optimizers = [
        _AdamW(
            [weights.gains, weights.frequencies, weights.phases],
            EMBEDDING_RATE_FACTOR * network.learning_rate,
        ),
        _AdamW(weights.layers, network.learning_rate, network.l2),
        _AdamW(weights.biases, network.learning_rate),
    ]
    masks = _dropout_masks(network, len(counts), size) if network.dropout else None

    started, seconds = time.monotonic(), max(TRAINING_SHARE * job.left, 1e-3)
    validations, best_validation, best_step, least, progress = 0, 0, 0, math.inf, 0.0
    for step, batch in enumerate(_batches(stack, counts, size), 1):
        rate = min((progress + 1 / steps) / WARM_UP, 1, 1.5 * (1 - progress))
        _loss(weights.forward(batch.inputs, masks), batch, job).div(size).backward()
        for optimizer in optimizers:
            optimizer.step(rate)
        progress = max(step / steps, (time.monotonic() - started) / seconds)
        with torch.no_grad():
            if step % 4 == 0 or progress >= 1:  # the weights' recent mean is less noisy
                for mean, now in zip(average.tensors(), weights.tensors(), strict=True):
                    mean.lerp_(now, min(1, 50 / step))
            if progress * VALIDATIONS < validations + 1:
                continue
            validations = int(progress * VALIDATIONS)
            if (loss := float(_loss(average.forward(validation.inputs), validation, job))) < least:
                best, best_validation, best_step, least = average.copy(), validations, step, loss
        if progress >= 1 or (validations - best_validation > PATIENCE and loss > 1.02 * least):
            break
    torch.set_flush_denormal(False)
    learners = [_as_arrays(best, fold, width, network) for fold, width in enumerate(widths)]
    return Fitted(learners, counts[0], math.ceil(best_step * size / max(counts)))


def _stacked(folds: list[Rows], network: Hyperparameters) -> tuple[Stack, list[int]]:
    """Stack the folds' rows. Also return their numbers of features, which differ in version 1."""
    inputs = [torch.from_numpy(rows.features.dense(network.scaling)) for rows in folds]
    widths = [one.shape[1] for one in inputs]
    parts = (
        [functional.pad(one, (0, max(widths) - one.shape[1])) for one in inputs],
        [torch.tensor(rows.targets, dtype=torch.float32) for rows in folds],
        [torch.tensor(rows.weights, dtype=torch.float32) for rows in folds],
    )
    return Stack(*(pad_sequence(part, batch_first=True) for part in parts)), widths


def _initial(network: Hyperparameters, stack: Stack, job: FitJob, embedded: int) -> Weights:
    folds, _, width = stack.inputs.shape
    sizes = [width + FREQUENCIES * embedded, *[network.width] * network.layers, job.classes or 1]
    pairs = list(pairwise(sizes))
    weights = Weights(
        gains=torch.where(torch.arange(sizes[0]) < width, 1, 0.3).repeat(folds, 1, 1),
        frequencies=torch.randn(folds, 1, FREQUENCIES, embedded) * network.frequency,
        phases=torch.rand(folds, 1, FREQUENCIES, embedded) * 2 * math.pi,
        layers=[torch.randn(folds, a, b) / math.sqrt(a) for a, b in pairs],
        biases=[torch.zeros(folds, 1, b) for _, b in pairs],
    )
    weights.layers[-1].mul_(0.1)
    if job.classes:
        counts = np.bincount(job.folds[0].train.targets, minlength=job.classes)
        weights.biases[-1].add_(torch.tensor(np.log(counts + 1)))
    for tensor in weights.tensors():
        tensor.requires_grad_()
    return weights


def _batches(stack: Stack, counts: list[int], size: int) -> Iterator[Stack]:
    """Yield batches without end. A fold with fewer rows than the others repeats some."""
    length, folds = size * math.ceil(max(counts) / size), torch.arange(len(counts))[:, None]
    while True:
        order = torch.stack([torch.randperm(n)[torch.arange(length) % n] for n in counts])
        for rows in order.split(size, 1):
            yield Stack(*(part[folds, rows] for part in stack))


def _dropout_masks(network: Hyperparameters, folds: int, size: int) -> Iterator[Tensor]:
    """Yield windows on one random array, since drawing each mask takes as long as its layer."""
    count, kept = folds * size * network.width, 1 - network.dropout
    pool = (torch.rand(2 * count) < kept) / kept
    while True:
        for start in torch.randint(count, (1000,)).tolist():
            yield pool[start : start + count].view(folds, size, network.width)


def _loss(outputs: Tensor, rows: Stack, job: FitJob) -> Tensor:
    if job.classes:
        # With the classes in the middle, a softmax over a few of them is vectorised.
        losses = functional.cross_entropy(outputs.mT, rows.targets.long(), reduction="none")
    else:
        errors = outputs[..., 0] - rows.targets
        losses = errors.abs() if job.is_absolute else errors.square()
    return (losses * rows.weights).sum()


class _AdamW:
    def __init__(self, tensors: list[Tensor], rate: float, decay: float = 0) -> None:
        self._tensors, self._rate, self._decay = (
            [one for one in tensors if one.numel()],
            rate,
            decay,
        )
        self._moments = [[torch.zeros_like(one) for one in self._tensors] for _ in range(2)]
        self._steps = [torch.zeros(()) for _ in self._tensors]

    @torch.no_grad()
    def step(self, share: float) -> None:
        """Take a step, at this share of the learning rate."""
        state: Any = [one.grad for one in self._tensors], *self._moments, [], self._steps
        settings: Any = {"beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "weight_decay": self._decay}
        settings |= {"lr": share * self._rate, "fused": True, "amsgrad": False, "maximize": False}
        adamw(self._tensors, *state, **settings)
        for one in self._tensors:
            one.grad = None


def _as_arrays(weights: Weights, fold: int, width: int, network: Hyperparameters) -> NetworkModel:
    pairs = zip(weights.layers, weights.biases, strict=True)
    first, *hidden, last = (torch.cat([layer[fold], bias[fold]]).numpy() for layer, bias in pairs)
    gains = weights.gains[fold, 0].numpy()
    padding = np.arange(width, len(gains) - weights.frequencies[fold].numel())
    return NetworkModel(
        scaling=SCALINGS.index(network.scaling),
        gains=np.delete(gains, padding),
        frequencies=weights.frequencies[fold, 0].numpy(),
        phases=weights.phases[fold, 0].numpy(),
        first=np.delete(first, padding, 0),
        hidden=np.array(hidden, np.float32),
        last=last,
    )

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
from trialyard.training.device import has_native_bf16

FREQUENCIES, MAX_EMBEDDED = 3, 100  # for each of the first numbers
TRAINING_SHARE = 0.92  # of the time
WARM_UP = 0.04  # of the training
VALIDATIONS, PATIENCE = 40, 10  # at the validation loss
MAX_VALIDATED = 3000  # rows of a fold
EMBEDDING_RATE_FACTOR = 6  # times the learning rate, for the gains and the waves
MIN_WORK_FOR_BF16 = 5e6  # multiply-adds of a layer; below it, casts cost more than they save
BINNED_ROWS = 5000
CONFIDENCES = (0.4, 0.55, 0.7, 0.85, 1)  # factors on the scores of the classes
MOMENTUM = 0.9  # of Muon


class Hyperparameters(NamedTuple):
    """The fields of the `Network` family."""

    width: int
    layers: int
    epochs: int
    learning_rate: float
    l2: float
    dropout: float
    frequency: float
    bins: int
    optimizer: str
    scaling: Scaling


class Weights(NamedTuple):
    """The weights of a `NetworkModel`, with a first axis for the folds."""

    gains: Tensor
    frequencies: Tensor
    phases: Tensor
    layers: list[Tensor]
    biases: list[Tensor]
    middles: Tensor  # these two are fixed
    slopes: Tensor

    def tensors(self) -> list[Tensor]:
        return [self.gains, self.frequencies, self.phases, *self.layers, *self.biases]

    def copy(self) -> "Weights":
        gains, frequencies, phases, *rest = (one.detach().clone() for one in self.tensors())
        count = len(self.layers)
        return Weights(gains, frequencies, phases, rest[:count], rest[count:], *self[-2:])

    def forward(
        self, inputs: Tensor, dtype: torch.dtype, masks: Iterator[Tensor] | None = None
    ) -> Tensor:
        """Compute the outputs, with the products of all layers but the last in `dtype`."""
        parts = [inputs]
        if self.middles.numel():
            ramps = inputs[:, :, None, : self.middles.shape[-1]] - self.middles
            parts.append(ramps.mul_(self.slopes).clamp_(-1, 1).flatten(2))
        if self.frequencies.numel():
            numbers = inputs[:, :, None, : self.frequencies.shape[-1]]
            parts.append(torch.addcmul(self.phases, numbers, self.frequencies).sin().flatten(2))
        state = torch.cat([part.to(dtype) for part in parts], 2)
        layers = self.layers[0] * self.gains.mT, *self.layers[1:-1]
        for layer, bias in zip(layers, self.biases, strict=False):
            state = functional.silu(torch.baddbmm(bias.to(dtype), state, layer.to(dtype)))
            state = state * next(masks) if masks else state
        return torch.baddbmm(self.biases[-1], state.float(), self.layers[-1])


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
    is_muon = network.optimizer == "muon"
    # Muon's steps are slower, and go further.
    batches, largest = (6, 1024) if is_muon else (16, 256)
    size = int(np.clip(2 ** round(math.log2(max(counts) / batches)), 16, largest))
    is_worth = is_muon or len(counts) * size * network.width**2 >= MIN_WORK_FOR_BF16
    dtype = torch.bfloat16 if is_worth and has_native_bf16(torch.device("cpu")) else torch.float32
    steps = math.ceil(network.epochs * max(counts) / size)
    embedded = min(fold.train.features.numbers.shape[1] for fold in job.folds)
    weights = _initial(network, stack, job, min(embedded, MAX_EMBEDDED))
    average, best = weights.copy(), weights.copy()
    inner = weights.layers[:-1] if is_muon else []
    optimizers: list[_AdamW | _Muon] = [
        _Muon(inner, network.learning_rate, network.l2, dtype),
        _AdamW(
            [weights.gains, weights.frequencies, weights.phases],
            EMBEDDING_RATE_FACTOR * network.learning_rate,
        ),
        _AdamW(weights.layers[len(inner) :], network.learning_rate, network.l2),
        _AdamW(weights.biases, network.learning_rate),
    ]
    masks = _dropout_masks(network, len(counts), size, dtype) if network.dropout else None

    every = 1 if is_muon else 4
    started, seconds = time.monotonic(), max(TRAINING_SHARE * job.left, 1e-3)
    validations, best_validation, best_step, least, progress = 0, 0, 0, math.inf, 0.0
    for step, batch in enumerate(_batches(stack, counts, size), 1):
        rate = min((progress + 1 / steps) / WARM_UP, 1, 1.5 * (1 - progress))
        _loss(weights.forward(batch.inputs, dtype, masks), batch, job).div(size).backward()
        for optimizer in optimizers:
            optimizer.step(rate)
        progress = max(step / steps, (time.monotonic() - started) / seconds)
        with torch.no_grad():
            if step % every == 0 or progress >= 1:  # the weights' recent mean is less noisy
                for mean, now in zip(average.tensors(), weights.tensors(), strict=True):
                    mean.lerp_(now, min(1, 12.5 * every / step))
            if progress * VALIDATIONS < validations + 1:
                continue
            validations = int(progress * VALIDATIONS)
            # Overconfidence is no reason to stop, since one factor mends it (Berta et al. 2025).
            outputs = average.forward(validation.inputs, dtype)
            factors = CONFIDENCES if job.classes else (1,)
            loss, factor = min((float(_loss(x * outputs, validation, job)), x) for x in factors)
            if loss < least:
                best, best_validation, best_step, least = average.copy(), validations, step, loss
                best.layers[-1].mul_(factor)
                best.biases[-1].mul_(factor)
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
    middles, slopes = _bins(job, network, embedded)
    embedded *= network.frequency > 0
    first = width + middles[0].numel() + FREQUENCIES * embedded
    sizes = [first, *[network.width] * network.layers, job.classes or 1]
    pairs = list(pairwise(sizes))
    weights = Weights(
        gains=torch.where(torch.arange(sizes[0]) < width, 1, 0.3).repeat(folds, 1, 1),
        frequencies=torch.randn(folds, 1, FREQUENCIES, embedded) * network.frequency,
        phases=torch.rand(folds, 1, FREQUENCIES, embedded) * 2 * math.pi,
        layers=[torch.randn(folds, a, b) / math.sqrt(a) for a, b in pairs],
        biases=[torch.zeros(folds, 1, b) for _, b in pairs],
        middles=middles,
        slopes=slopes,
    )
    weights.layers[-1].mul_(0.1)
    if job.classes:
        counts = np.bincount(job.folds[0].train.targets, minlength=job.classes)
        weights.biases[-1].add_(torch.tensor(np.log(counts + 1)))
    for tensor in weights.tensors():
        tensor.requires_grad_()
    return weights


def _bins(job: FitJob, network: Hyperparameters, embedded: int) -> tuple[Tensor, Tensor]:
    """Cut the first numbers at their quantiles. Return each bin's middle, and 2 over its width."""
    levels = np.linspace(0.005, 0.995, network.bins + 1)
    samples = (fold.train.features[:BINNED_ROWS].dense(network.scaling) for fold in job.folds)
    edges = np.array([np.quantile(one[:, :embedded], levels, 0) for one in samples])[:, None]
    widths = np.diff(edges, axis=2)
    slopes = np.divide(2, widths, out=np.zeros_like(widths), where=widths > 1e-6)
    return torch.tensor(edges[:, :, :-1] + widths / 2).float(), torch.tensor(slopes).float()


def _batches(stack: Stack, counts: list[int], size: int) -> Iterator[Stack]:
    """Yield batches without end. A fold with fewer rows than the others repeats some."""
    length, folds = size * math.ceil(max(counts) / size), torch.arange(len(counts))[:, None]
    while True:
        order = torch.stack([torch.randperm(n)[torch.arange(length) % n] for n in counts])
        for rows in order.split(size, 1):
            yield Stack(*(part[folds, rows] for part in stack))


def _dropout_masks(
    network: Hyperparameters, folds: int, size: int, dtype: torch.dtype
) -> Iterator[Tensor]:
    """Yield windows on one random array, since drawing each mask takes as long as its layer."""
    count, kept = folds * size * network.width, 1 - network.dropout
    pool = ((torch.rand(2 * count) < kept) / kept).to(dtype)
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
        if not self._tensors:
            return
        state: Any = [one.grad for one in self._tensors], *self._moments, [], self._steps
        settings: Any = {"beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "weight_decay": self._decay}
        settings |= {"lr": share * self._rate, "fused": True, "amsgrad": False, "maximize": False}
        adamw(self._tensors, *state, **settings)
        for one in self._tensors:
            one.grad = None


class _Muon:
    """Muon (Jordan et al. 2024), which moves matrices along their orthogonalised momentum."""

    def __init__(
        self, tensors: list[Tensor], rate: float, decay: float, dtype: torch.dtype
    ) -> None:
        self._tensors, self._rate, self._decay, self._dtype = tensors, rate, decay, dtype
        self._means = [torch.zeros_like(one) for one in tensors]

    @torch.no_grad()
    def step(self, share: float) -> None:
        """Take a step, at this share of the learning rate."""
        rate = share * self._rate
        for tensor, mean in zip(self._tensors, self._means, strict=True):
            assert tensor.grad is not None
            mean.lerp_(tensor.grad, 1 - MOMENTUM)
            update = _orthogonalised(tensor.grad.lerp_(mean, MOMENTUM), self._dtype)
            # At this size, a learning rate means about the same as for AdamW.
            size = 0.4 * math.sqrt(max(tensor.shape[1:]))
            tensor.mul_(1 - rate * self._decay).sub_(update, alpha=rate * size)
            tensor.grad = None


def _orthogonalised(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    a, b, c = 3.4445, -4.775, 2.0315
    matrices = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    is_tall = matrices.shape[1] > matrices.shape[2]
    for _ in range(3):
        gram = matrices.mT @ matrices if is_tall else matrices @ matrices.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        pair = (matrices, factor) if is_tall else (factor, matrices)
        matrices = torch.baddbmm(matrices, *pair, beta=a)
    return matrices


def _as_arrays(weights: Weights, fold: int, width: int, network: Hyperparameters) -> NetworkModel:
    pairs = zip(weights.layers, weights.biases, strict=True)
    first, *hidden, last = (torch.cat([layer[fold], bias[fold]]).numpy() for layer, bias in pairs)
    gains = weights.gains[fold, 0].numpy()
    embeddings = weights.frequencies[fold].numel() + weights.middles[fold].numel()
    padding = np.arange(width, len(gains) - embeddings)
    return NetworkModel(
        scaling=SCALINGS.index(network.scaling),
        gains=np.delete(gains, padding),
        frequencies=weights.frequencies[fold, 0].numpy(),
        phases=weights.phases[fold, 0].numpy(),
        first=np.delete(first, padding, 0),
        hidden=np.array(hidden, np.float32),
        last=last,
        middles=weights.middles[fold, 0].numpy(),
        slopes=weights.slopes[fold, 0].numpy(),
    )

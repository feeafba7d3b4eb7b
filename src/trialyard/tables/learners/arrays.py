"""Models that are only a few arrays, stored as safetensors."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Self, get_args

import numpy as np
import safetensors.numpy
from scipy.special import expit, softmax

from trialyard.tables.features import Features, Scaling

SCALINGS = get_args(Scaling)
CHUNK_CELLS = 500_000  # of a matrix with a row for each input


@dataclass
class Arrays:
    suffix: ClassVar[str]

    def dump(self) -> bytes:
        arrays = {one.name: np.array(getattr(self, one.name), order="C") for one in fields(self)}
        return safetensors.numpy.save(arrays)

    @classmethod
    def parse(cls, content: bytes) -> Self:
        arrays: dict[str, Any] = safetensors.numpy.load(content)
        return cls(**arrays)


@dataclass
class ArrayLearner(Arrays):
    scaling: int  # a place in SCALINGS

    def inputs(self, features: Features) -> np.ndarray:
        return features.dense(SCALINGS[int(self.scaling)])


def linked(scores: np.ndarray) -> np.ndarray:
    """Probabilities from a score for each class. One column is a regression's, and stays."""
    return softmax(scores.astype(float), 1) if scores.shape[1] > 1 else scores.astype(float)


def _chunks(inputs: np.ndarray, width: int) -> list[np.ndarray]:
    count = 1 + len(inputs) * width // CHUNK_CELLS
    return np.array_split(inputs, count) if count > 1 else [inputs]


@dataclass
class LinearModel(ArrayLearner):
    suffix = "linear.safetensors"
    weights: np.ndarray  # a row for each dense feature, and then for each word if it reads them
    bias: np.ndarray

    def scores(self, features: Features) -> np.ndarray:
        inputs = self.inputs(features)
        dense, words = self.weights[: inputs.shape[1]], self.weights[inputs.shape[1] :]
        return inputs @ dense + self.bias + (features.words @ words if len(words) else 0)

    def outputs(self, features: Features) -> np.ndarray:
        return linked(self.scores(features))


@dataclass
class ForestModel(ArrayLearner):
    """A node's number is its place among all splits, or for a leaf, ~ its place in `leaves`."""

    suffix = "forest.safetensors"
    roots: np.ndarray
    children: np.ndarray  # for each split: where to go up to its threshold, and above it
    feature: np.ndarray
    threshold: np.ndarray
    leaves: np.ndarray  # distinct outputs

    def outputs(self, features: Features) -> np.ndarray:
        chunks = _chunks(self.inputs(features), len(self.roots) * self.leaves.shape[1])
        return np.concatenate([self._mean(chunk) for chunk in chunks])

    def _mean(self, inputs: np.ndarray) -> np.ndarray:
        rows, width = inputs.shape
        cells, children = inputs.ravel(), self.children.ravel()
        nodes = self.roots.repeat(rows)
        moving = np.flatnonzero(nodes >= 0)
        at, starts = nodes[moving], moving % max(rows, 1) * width
        while len(moving):
            onward = children[2 * at + (cells[starts + self.feature[at]] > self.threshold[at])]
            goes_on = onward > at  # so that no file can make this loop for ever
            nodes[moving] = onward
            moving, at, starts = moving[goes_on], onward[goes_on], starts[goes_on]
        reached = self.leaves[~nodes].reshape(len(self.roots), rows, self.leaves.shape[1])
        return reached.mean(0, dtype=float)


@dataclass
class KernelModel(ArrayLearner):
    suffix = "kernel.safetensors"
    projection: np.ndarray  # into the space where distances count, in units of the bandwidth
    centres: np.ndarray  # in that space; up to version 3 of a table, they were training rows
    power: float
    weights: np.ndarray
    bias: np.ndarray

    def scores(self, features: Features) -> np.ndarray:
        chunks = _chunks(self.inputs(features) @ self.projection, len(self.centres))
        squares = (squared_distances(one, self.centres, self._lengths) for one in chunks)
        return (
            np.concatenate([kernel(one, self.power) @ self.weights for one in squares]) + self.bias
        )

    @cached_property
    def _lengths(self) -> np.ndarray:
        return _squared_lengths(self.centres)

    def outputs(self, features: Features) -> np.ndarray:
        return linked(self.scores(features))


def _squared_lengths(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


def squared_distances(
    rows: np.ndarray, others: np.ndarray, lengths: np.ndarray | None = None
) -> np.ndarray:
    """`lengths` are the squared ones of `others`, if they are known."""
    # For one row, BLAS's threads wait for each other far longer than they work on a busy machine.
    squared = np.einsum("ik,jk->ij", -2 * rows, others) if len(rows) == 1 else -2 * rows @ others.T
    squared += _squared_lengths(rows)[:, None]
    squared += _squared_lengths(others) if lengths is None else lengths
    return np.maximum(squared, 0, out=squared)


def kernel(squared: np.ndarray, power: float) -> np.ndarray:
    """exp(-distance ** power), in place: Laplace's kernel for 1, and the Gaussian for 2."""
    if power == 1:
        np.sqrt(squared, out=squared)
    elif power != 2:
        np.power(squared, float(power) / 2, out=squared)
    np.negative(squared, out=squared)
    return np.exp(squared.clip(-30, out=squared), out=squared)  # denormal numbers are slow


@dataclass
class NetworkModel(ArrayLearner):
    """A perceptron whose first numbers also enter as waves. Each layer's last row is its bias."""

    suffix = "network.safetensors"
    gains: np.ndarray
    frequencies: np.ndarray  # a row for each wave
    phases: np.ndarray
    first: np.ndarray
    hidden: np.ndarray
    last: np.ndarray

    def outputs(self, features: Features) -> np.ndarray:
        chunks = _chunks(self.inputs(features), max(self.first.shape))
        return linked(np.concatenate([self._forward(chunk) for chunk in chunks]))

    def _forward(self, inputs: np.ndarray) -> np.ndarray:
        numbers = inputs[:, : self.frequencies.shape[1]]
        waves = map(np.sin, numbers * self.frequencies[:, None] + self.phases[:, None])
        state = np.hstack([inputs, *waves]) * self.gains
        for layer in (self.first, *self.hidden):
            state = state @ layer[:-1] + layer[-1]
            state *= expit(state)
        return state @ self.last[:-1] + self.last[-1]

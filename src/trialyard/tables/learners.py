"""Fitted models, as they are stored and as they predict. None needs scikit-learn or torch."""

import json
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
from scipy.special import expit, softmax

from trialyard.core.files import atomic_write
from trialyard.tables.arrays import Arrays
from trialyard.tables.bitsets import BitsetTrees
from trialyard.tables.derived import Derivation
from trialyard.tables.encoder import MIN_RARE, Features, Scaling

SCALINGS = get_args(Scaling)
CHUNK_CELLS = 500_000  # of a matrix with a row for each input
FOREST_CHUNK_CELLS = 30_000  # rows times trees, which then stay in the processor's cache
FOREST_STEPS = 4  # down the trees, before the rows that have arrived are set aside


@dataclass
class ArrayLearner(Arrays):
    """A model that reads the dense matrix of the features."""

    scaling: int  # a place in SCALINGS

    def inputs(self, features: Features) -> np.ndarray:
        return features.dense(SCALINGS[int(self.scaling)])


def inverse_link(scores: np.ndarray) -> np.ndarray:
    """Turn a score for each class into probabilities. One column is a regression's, and stays."""
    return softmax(scores.astype(float), 1) if scores.shape[1] > 1 else scores.astype(float)


def _chunks(inputs: np.ndarray, width: int, cells: int = CHUNK_CELLS) -> list[np.ndarray]:
    count = min(1 + len(inputs) * width // cells, len(inputs))
    return np.array_split(inputs, count) if count > 1 else [inputs]


@dataclass
class LinearModel(ArrayLearner):
    """A linear model of the dense features, and perhaps of the words."""

    suffix = "linear.safetensors"
    weights: np.ndarray  # a row for each dense feature, and then for each word if it reads them
    bias: np.ndarray

    def scores(self, features: Features) -> np.ndarray:
        inputs = self.inputs(features)
        dense, words = self.weights[: inputs.shape[1]], self.weights[inputs.shape[1] :]
        return inputs @ dense + self.bias + (features.words @ words if len(words) else 0)

    def outputs(self, features: Features) -> np.ndarray:
        return inverse_link(self.scores(features))


@dataclass
class ForestModel(ArrayLearner):
    """A forest. A node's number is its place among all splits, or for a leaf ~ that in `leaves`."""

    suffix = "forest.safetensors"
    roots: np.ndarray
    children: np.ndarray  # for each split: where to go up to its threshold, and above it
    feature: np.ndarray
    threshold: np.ndarray
    leaves: np.ndarray  # distinct outputs

    def outputs(self, features: Features) -> np.ndarray:
        chunks = _chunks(self.inputs(features), len(self.roots), FOREST_CHUNK_CELLS)
        return np.concatenate([self._mean(chunk) for chunk in chunks])

    @cached_property
    def _nodes(self) -> tuple[np.ndarray, ...]:
        """The roots, children, features and thresholds, with each leaf as a split onto itself."""
        splits, leaves = len(self.feature), len(self.leaves)
        roots, children = (
            np.where(one < 0, splits + ~one, one).astype(np.intp)
            for one in (self.roots, self.children)
        )
        if (children <= np.arange(splits)[:, None]).any():
            raise ValueError("a tree has a loop")
        children = np.r_[children.ravel(), np.arange(splits, splits + leaves).repeat(2)]
        return roots, children, *(np.pad(x, (0, leaves)) for x in (self.feature, self.threshold))

    def _mean(self, inputs: np.ndarray) -> np.ndarray:
        (rows, width), cells = inputs.shape, inputs.ravel()
        roots, children, feature, threshold = self._nodes
        nodes, starts = roots.repeat(rows), np.tile(np.arange(rows) * width, len(roots))
        at, moving = nodes, np.arange(len(nodes))
        while len(moving):
            for _ in range(FOREST_STEPS):
                is_above = cells.take(starts + feature.take(at)) > threshold.take(at)
                at = children.take(at + at + is_above)
            nodes[moving] = at
            goes_on = np.flatnonzero(at < len(self.feature))
            moving, at, starts = moving.take(goes_on), at.take(goes_on), starts.take(goes_on)
        reached = self.leaves.take(nodes - len(self.feature), 0)
        return reached.reshape(len(roots), rows, self.leaves.shape[1]).mean(0, dtype=float)


@dataclass
class KernelModel(ArrayLearner):
    """A weighted sum of kernels around some centres."""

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
        return inverse_link(self.scores(features))


def _squared_lengths(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


def squared_distances(
    rows: np.ndarray, others: np.ndarray, lengths: np.ndarray | None = None
) -> np.ndarray:
    """Return the squared distances of all pairs. `lengths` are the squared norms of `others`."""
    # For one row, BLAS's threads wait for each other far longer than they work on a busy machine.
    squared = np.einsum("ik,jk->ij", -2 * rows, others) if len(rows) == 1 else -2 * rows @ others.T
    squared += _squared_lengths(rows)[:, None]
    squared += _squared_lengths(others) if lengths is None else lengths
    return np.maximum(squared, 0, out=squared)


def kernel(squared: np.ndarray, power: float) -> np.ndarray:
    """Compute exp(-distance ** power) in place: Laplace's kernel for 1, and the Gaussian for 2."""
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
    # A row for each bin of the first numbers, over which a further input rises from -1 to 1.
    middles: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    slopes: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))

    def outputs(self, features: Features) -> np.ndarray:
        chunks = _chunks(self.inputs(features), max(self.first.shape))
        return inverse_link(np.concatenate([self._forward(chunk) for chunk in chunks]))

    def _forward(self, inputs: np.ndarray) -> np.ndarray:
        numbers = inputs[:, : self.frequencies.shape[1]]
        waves = map(np.sin, numbers * self.frequencies[:, None] + self.phases[:, None])
        ramps = (inputs[:, None, : self.middles.shape[1]] - self.middles) * self.slopes
        ramps = ramps.clip(-1, 1, out=ramps).reshape(len(inputs), self.middles.size)
        state = np.hstack([inputs, ramps, *waves])
        state *= self.gains
        for layer in (self.first, *self.hidden):
            state = state @ layer[:-1]
            state += layer[-1]
            state *= 0.5
            state += state * np.tanh(state)  # SiLU, several times as fast as by `expit`
        return state @ self.last[:-1] + self.last[-1]


# CatBoost's trees as arrays. Its library alone is larger than all else that a prediction ne

SYMMETRIC_CHUNK_CELLS = 200_000  # rows times trees, which then stay in the processor's cache


@dataclass
class SymmetricTrees(Arrays):
    """CatBoost's trees. Each level asks all rows one question, and the answers spell the leaf.

    The questions about numbers come first, and then those about categories.
    """

    suffix = "symmetric.safetensors"
    numbers: np.ndarray  # which number is above its threshold; a blank is not
    thresholds: np.ndarray
    categories: np.ndarray  # which category's code is looked up
    starts: np.ndarray  # where the question's part of `answers` starts
    answers: np.ndarray  # for each code
    levels: np.ndarray  # a row for each, with the question of each tree
    offsets: np.ndarray  # of each tree's first leaf
    leaves: np.ndarray  # a row for each output
    bias: np.ndarray
    is_binary: bool  # so that the one output is the second class's log-odds

    def outputs(self, features: Features) -> np.ndarray:
        size = max(SYMMETRIC_CHUNK_CELLS // max(len(self.offsets), 1), 64)
        scores = np.empty((len(features), len(self.leaves)))
        for start in range(0, len(features), size):
            rows = slice(start, start + size)
            scores[rows] = self._scores(features.numbers[rows], features.codes[rows])
        return expit(np.hstack([-scores, scores])) if self.is_binary else inverse_link(scores)

    def _scores(self, numbers: np.ndarray, codes: np.ndarray) -> np.ndarray:
        above = numbers.T[self.numbers] > self.thresholds[:, None]
        among = self.answers[codes.T[self.categories] + self.starts[:, None]]
        kind = np.uint8 if len(self.levels) <= 8 else np.uint16
        answers = np.concatenate([above, among], dtype=kind)
        reached = np.zeros((len(self.offsets), len(numbers)), kind)
        for questions in self.levels[::-1]:
            reached += reached
            reached += answers[questions]
        places = np.add(reached.T, self.offsets, order="C")  # so a row's sum is the same alone
        return np.stack([one.take(places).sum(1) for one in self.leaves], 1) + self.bias


# Boosted trees, in their libraries' own formats. Each library loads only if it is needed.

MANY_ROWS = 900  # from which it pays to lay out LightGBM's trees as `BitsetTrees`


@dataclass
class LightGBMModel:
    """A LightGBM booster, stored as its own text."""

    suffix = "lightgbm.txt"
    text: str

    def outputs(self, features: Features) -> np.ndarray:
        inputs = features.with_words()
        if len(features) >= MANY_ROWS and self._trees:
            scores = self._trees.scores(inputs)
        else:
            scores = self._booster.predict(inputs, raw_score=True, num_threads=1)
        scores = scores.reshape(len(features), -1)
        return expit(np.hstack([-scores, scores])) if self._is_binary else inverse_link(scores)

    @cached_property
    def _is_binary(self) -> bool:
        return "\nobjective=binary" in self.text

    @cached_property
    def _trees(self) -> BitsetTrees | None:
        return None if "\nis_linear=1" in self.text else BitsetTrees.parse(self.text)

    @cached_property
    def _booster(self) -> Any:
        import lightgbm

        return lightgbm.Booster(model_str=self.text)

    def dump(self) -> bytes:
        return self.text.encode()

    @classmethod
    def parse(cls, content: bytes) -> Self:
        return cls(content.decode())


@dataclass
class CatBoostModel:
    """A CatBoost model as a table of version 2 stores it. Later ones have `SymmetricTrees`."""

    suffix = "catboost.cbm"
    model: Any

    @staticmethod
    def pool(features: Features, **more: Any) -> Any:
        import catboost
        import pandas as pd

        numbers, count = features.numbers.shape[1], features.codes.shape[1]
        if not count:
            return catboost.Pool(features.numbers.copy(), thread_count=1, **more)
        parts = pd.DataFrame(features.numbers), pd.DataFrame(features.codes)
        categories = list(range(numbers, numbers + count))
        frame = pd.concat(parts, axis=1, ignore_index=True)
        return catboost.Pool(frame, cat_features=categories, thread_count=1, **more)

    def outputs(self, features: Features) -> np.ndarray:
        is_class = self.model.get_all_params()["loss_function"] in ("Logloss", "MultiClass")
        kind = "Probability" if is_class else "RawFormulaVal"
        outputs = self.model.predict(self.pool(features), kind, thread_count=1)
        return outputs.reshape(len(features), -1)

    @classmethod
    def parse(cls, content: bytes) -> Self:
        import catboost

        return cls(catboost.CatBoost().load_model(blob=content))


# Predicts a row with an unknown category as the mean over the categories that a model knows
#
# A model says nothing true about a code that it never trained on: a tree sends it down whic
# side is left. So a few known categories stand in for it, each with its share of the traini

MAX_SUBSTITUTES = 8  # substitutes for one column
GOLDEN = (5**0.5 - 1) / 2
ROWS_AT_ONCE = 5_000


@dataclass
class CategoryImputer(Arrays):
    """One fold's substitutes for unknown categories.

    Each array but the first has a row a column.
    """

    suffix = "stand-ins.safetensors"
    is_known: np.ndarray  # for each code of each column in turn
    codes: np.ndarray
    ends: np.ndarray  # the shares of the substitutes, summed up to 1
    places: np.ndarray  # of the number that tells how common the category is, or -1
    numbers: np.ndarray  # that number of each substitute, and then its rank

    @classmethod
    def fit(
        cls, features: Features, targets: np.ndarray, weights: np.ndarray, places: Sequence[int]
    ) -> "CategoryImputer":
        """Choose the substitutes. `targets` has a number, or a flag for each class, in each row."""
        known, count = [], len(features.sizes)
        codes, ends = (
            np.zeros((count, MAX_SUBSTITUTES + 1), np.int32),
            np.ones((count, MAX_SUBSTITUTES + 1)),
        )
        numbers = np.zeros((count, MAX_SUBSTITUTES + 1, 2), np.float32)
        for at, (column, size) in enumerate(zip(features.codes.T, features.sizes, strict=True)):
            rows = np.bincount(column, minlength=size)
            known.append(rows >= np.r_[min(MIN_RARE, rows.max()), np.ones(size - 1)])
            chosen, shares = _choose_substitutes(column, targets, weights)
            # Each column is turned by another angle, or all rare categories would come together.
            turned = (shares.cumsum() + at * GOLDEN).round(12) % 1
            order = np.argsort(turned)
            chosen, ends[at, : len(order)] = chosen[[*order, order[0]]], turned[order]
            codes[at, : len(chosen)] = chosen
            if (place := places[at]) >= 0:
                some = [np.argmax(column == code) for code in chosen]
                found = features.numbers[some, place], features.ranks[some, place]
                numbers[at, : len(chosen)] = np.column_stack(found)
        return cls(np.concatenate(known), codes, ends, np.array(places), numbers)

    def outputs(self, predict: Callable[[Features], np.ndarray], features: Features) -> np.ndarray:
        starts = np.cumsum([0, *features.sizes[:-1]])
        is_unknown = ~self.is_known[features.codes + starts]
        if not (is_odd := is_unknown.any(1)).any():
            return predict(features)
        odd, known = np.flatnonzero(is_odd), np.flatnonzero(~is_odd)
        size = max(ROWS_AT_ONCE // is_unknown.any(0).sum(), 1)
        parts = np.split(odd, range(size, len(odd), size))
        outputs = [self._mean(predict, features[part], is_unknown[part]) for part in parts]
        outputs += [predict(features[known])] if len(known) else []
        return np.concatenate(outputs)[np.r_[odd, known].argsort()]

    def _mean(
        self, predict: Callable[[Features], np.ndarray], features: Features, is_unknown: np.ndarray
    ) -> np.ndarray:
        """Cut 0..1 at the ends of a row's unknown columns. Each piece picks their substitutes."""
        ends = np.where(is_unknown[:, :, None], self.ends, 1).reshape(len(features), -1)
        ends.sort()
        shares = np.diff(ends, prepend=0)
        rows, pieces = np.nonzero(shares)
        copies, ends, shares = features[rows], ends[rows, pieces], shares[rows, pieces]
        for at in np.flatnonzero(is_unknown.any(0)):
            changed = is_unknown[rows, at]
            picks = np.searchsorted(self.ends[at], ends[changed])
            copies.codes[changed, at] = self.codes[at, picks]
            if (place := self.places[at]) >= 0:
                number, rank = self.numbers[at, picks].T
                copies.numbers[changed, place], copies.ranks[changed, place] = number, rank
        firsts = np.flatnonzero(np.diff(rows, prepend=-1))
        return np.add.reduceat(predict(copies) * shares[:, None], firsts)


def _choose_substitutes(
    column: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Choose a column's substitutes and their shares.

    Of many categories, each stands for those with about its mean target.
    """
    mass = np.bincount(column, weights)
    codes = np.flatnonzero(mass)
    shares = mass[codes] / mass.sum()
    if len(codes) > MAX_SUBSTITUTES:
        sums = np.array([np.bincount(column, weights * one)[codes] for one in targets.T]).T
        means = sums / mass[codes, None]
        deviations = means - shares @ means
        # Along the axis on which they differ most, in strata that are narrower far from the mean.
        scores = deviations @ np.linalg.eigh(deviations.T * shares @ deviations)[1][:, -1]
        order = np.argsort(scores, kind="stable")
        sizes = (shares * (1 + abs(scores) / (shares @ abs(scores) or 1)))[order]
        levels = (MAX_SUBSTITUTES * (sizes.cumsum() - sizes / 2) / sizes.sum()).astype(int)
        strata = [order[levels == level] for level in np.unique(levels)]
        centres = [np.average(means[one], 0, shares[one]) for one in strata]
        pairs = zip(strata, centres, strict=True)
        codes = codes[[one[((means[one] - mid) ** 2).sum(1).argmin()] for one, mid in pairs]]
        shares = np.array([shares[one].sum() for one in strata])
    return codes, shares


# One trial's models, one for each fold, and the zip file that holds them.

KINDS: dict[str, Any] = {
    kind.suffix: kind
    for kind in (
        *(LinearModel, ForestModel, KernelModel, NetworkModel, SymmetricTrees),
        *(LightGBMModel, CatBoostModel),
    )
}
_TARGET = "target.json"


@dataclass
class BaggedModel:
    """One trial's models, one for each fold."""

    learners: Sequence[Any]
    centre: float = 0  # a regression learns its target less this, and over `deviation`
    deviation: float = 1
    imputers: Sequence[CategoryImputer] = ()  # for each fold; bundles before version 4 have none
    derivations: Sequence[Derivation] = ()  # for each fold, if the models read derived features

    def outputs(self, fold: int, features: Features) -> np.ndarray:
        """Predict with one fold's model: class probabilities, or one column of numbers."""
        if self.imputers:
            return self.imputers[fold].outputs(partial(self._known_outputs, fold), features)
        return self._known_outputs(fold, features)

    def _known_outputs(self, fold: int, features: Features) -> np.ndarray:
        if self.derivations:
            features = self.derivations[fold].apply(features)
        return self.learners[fold].outputs(features) * self.deviation + self.centre

    def save(self, path: Path) -> None:
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_TARGET, json.dumps([self.centre, self.deviation]))
            for parts in (self.learners, self.imputers, self.derivations):
                for fold, part in enumerate(parts):
                    archive.writestr(f"{fold}.{part.suffix}", part.dump())


def load_bagged_model(path: Path, folds: Sequence[int], classes: int) -> BaggedModel:
    """Load a trial's models. Only those of `folds` can then predict."""
    if path.suffix == ".skops":
        from trialyard.tables.version_1 import load_learners

        return BaggedModel(load_learners(path, classes))
    with zipfile.ZipFile(path) as archive:

        def parts(kinds: dict[str, Any]) -> list[Any]:
            names = [name for name in archive.namelist() if name.partition(".")[2] in kinds]
            return [
                kinds[name.partition(".")[2]].parse(archive.read(name)) if fold in folds else None
                for fold, name in enumerate(names)
            ]

        centre, deviation = json.loads(archive.read(_TARGET))
        others = (parts({kind.suffix: kind}) for kind in (CategoryImputer, Derivation))
        return BaggedModel(parts(KINDS), centre, deviation, *others)

"""Extra trees (Geurts et al. 2006), all grown together, one level at a time.

Importing scikit-learn's would take longer than the whole report of a large search.
"""

from typing import NamedTuple

import numpy as np

Array = np.ndarray


class Level(NamedTuple):
    """One entry for each node at a depth. A leaf's threshold is infinite."""

    mean: Array
    column: Array
    threshold: Array

    def descend(self, inputs: Array, rows: Array, nodes: Array) -> tuple[Array, Array]:
        """Which of the rows go on, and their nodes in the next level."""
        splits = np.isfinite(self.threshold)
        children = 2 * (np.cumsum(splits) - 1)
        goes_on = splits[nodes]
        rows, nodes = rows[goes_on], nodes[goes_on]
        return goes_on, children[nodes] + (inputs[rows, self.column[nodes]] > self.threshold[nodes])


class Forest:
    def __init__(
        self, inputs: Array, targets: Array, trees: int, leaf: int, random: np.random.Generator
    ) -> None:
        """Each tree sees two thirds of the rows, and keeps at least `leaf` in every leaf."""
        places = random.permuted(np.tile(np.arange(len(targets)), (trees, 1)), axis=1)
        self.has_seen = places < 2 * len(targets) / 3  # by tree and row
        self._levels: list[Level] = []
        nodes, rows = np.nonzero(self.has_seen)
        while len(rows):
            self._levels.append(level := _split(inputs[rows], targets[rows], nodes, leaf, random))
            goes_on, nodes = level.descend(inputs, rows, nodes)
            rows = rows[goes_on]

    def predict(self, inputs: Array) -> Array:
        """By tree and row."""
        predictions = np.zeros(len(self.has_seen) * len(inputs))
        places = np.arange(len(predictions))
        nodes, rows = np.divmod(places, len(inputs))
        for level in self._levels:
            predictions[places] = level.mean[nodes]
            goes_on, nodes = level.descend(inputs, rows, nodes)
            places, rows = places[goes_on], rows[goes_on]
        return predictions.reshape(-1, len(inputs))


def _split(
    inputs: Array, targets: Array, nodes: Array, leaf: int, random: np.random.Generator
) -> Level:
    """Each node tries one random threshold in each column, and takes the best."""
    counts = np.bincount(nodes)
    means = np.bincount(nodes, targets) / counts
    deviations = targets - means[nodes]
    gains, thresholds = [np.full(len(counts), 1e-9)], [np.full(len(counts), np.inf)]  # no split
    for values in inputs.T:
        low, high = np.full(len(counts), np.inf), np.full(len(counts), -np.inf)
        np.minimum.at(low, nodes, values)
        np.maximum.at(high, nodes, values)
        thresholds.append(random.uniform(low, high))
        is_right = values > thresholds[-1][nodes]
        right = np.bincount(nodes, is_right)
        gain = np.bincount(nodes, deviations * is_right) ** 2 / (right * (counts - right)).clip(1)
        gain *= random.uniform(1, 1 + 1e-9, len(counts))  # or the first column wins every tie
        gains.append(np.where(np.minimum(right, counts - right) >= leaf, gain, 0))
    best = np.argmax(gains, axis=0)
    return Level(means, best - 1, np.array(thresholds)[best, np.arange(len(counts))])

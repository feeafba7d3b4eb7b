"""Features that a fold's model derives from the encoded ones: arithmetic, and target encoding."""

from dataclasses import dataclass

import numpy as np

from trialyard.tables.arrays import Arrays
from trialyard.tables.encoder import MAX_CATEGORIES, MAX_DEVIATIONS, Features

OPERATIONS = (np.subtract, np.add, np.multiply, np.divide)
MAX_RANKED = 30  # deviations


@dataclass
class Derivation(Arrays):
    """What one fold learnt from its training rows, to choose numbers and to add derived ones."""

    suffix = "derived.safetensors"
    kept: np.ndarray  # the places of the numbers that the model sees
    scales: np.ndarray  # the centres and the deviations that give numbers their own units back
    formulas: np.ndarray  # a row for each: its place in OPERATIONS, and those of two numbers
    pairs: np.ndarray  # a row for each target encoding: two categories, or one twice
    keys: np.ndarray  # those of `keys_of` that were common, in order
    means: np.ndarray  # for each, how far its rows' targets lie from the mean; then 0 for others
    spreads: np.ndarray  # the centres and the deviations of the derived numbers

    def apply(self, features: Features) -> Features:
        """Transform rows that the model has not trained on."""
        derived = calculate(features, self.scales, self.formulas)
        if len(self.pairs):
            asked = keys_of(features, self.pairs)
            places = np.searchsorted(self.keys, asked)
            places[np.append(self.keys, -1)[places] != asked] = -1
            derived = np.hstack([derived, self.means[places].reshape(len(features), -1)])
        return self.join(features, derived)

    def join(self, features: Features, derived: np.ndarray) -> Features:
        """Scale derived numbers, and put them after the features' own."""
        scaled = (derived - self.spreads[0]) / self.spreads[1]
        scaled = scaled.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS).astype(np.float32)
        ranks = np.where(np.isnan(scaled), 0, np.arcsinh(scaled.clip(-MAX_RANKED, MAX_RANKED)))
        return Features(
            np.hstack([features.numbers.take(self.kept, 1), scaled]),
            np.hstack([features.ranks.take(self.kept, 1), ranks]),
            *(features.codes, features.sizes, features.words),
        )


def calculate(features: Features, scales: np.ndarray, formulas: np.ndarray) -> np.ndarray:
    """Return a column for each formula. It is blank where the result is not finite."""
    places, results = formulas[:, 1:], np.empty((len(formulas), len(features)))
    centres, deviations = scales[:, places, None]
    values = features.numbers.T[places] * deviations + centres
    values[abs(values) < 1e-6 * abs(centres)] = 0  # as it was before it was scaled and rounded
    with np.errstate(all="ignore"):
        for kind, (x, y), result in zip(formulas[:, 0].tolist(), values, results, strict=True):
            OPERATIONS[kind](x, y, out=result)
    results[np.isinf(results)] = np.nan
    return results.T


def keys_of(features: Features, pairs: np.ndarray) -> np.ndarray:
    """Return for each row and each pair one number, made of the pair's place and its two codes."""
    base, codes = 2 * MAX_CATEGORIES, features.codes[:, pairs]
    return (np.arange(len(pairs)) * base + codes[..., 0]) * base + codes[..., 1]

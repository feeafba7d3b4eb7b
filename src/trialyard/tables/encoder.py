"""From the values of a table's columns to features. Nothing here sees the target."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
from scipy import sparse
from scipy.special import ndtri

from trialyard.files import atomic_write
from trialyard.sheets.column import Column
from trialyard.tables.calendars import calendar, dates_in
from trialyard.tables.features import Features
from trialyard.tables.words import Vocabulary, text_measures

FILE = "encoder.safetensors"
MOST_CATEGORIES = 10_000
MOST_PAIRED_DATES = 4
SAMPLE_ROWS = 20_000  # enough for quantiles
LEVELS = np.linspace(0.001, 0.999, 41)  # of the quantiles
LIMIT = 1e6  # deviations, which keeps squares finite


@dataclass
class Encoder:
    columns: Sequence[Column]
    categories: dict[str, dict[str, int]]  # by column, the number of rows with each common value
    periods: dict[str, tuple[float, float]]  # by column, the first and the last date
    vocabularies: dict[str, Vocabulary]
    # These describe the numbers: which ones vary or can be blank, and how each is spread.
    arrays: dict[str, np.ndarray]

    def encode(self, values: Sequence[Any]) -> Features:
        return self.scale(self.parts(values))

    def parts(self, values: Sequence[Any]) -> "Parts":
        rows = len(values[0])
        parts = Parts([], [], [sparse.csr_matrix((rows, 0), dtype=np.float32)])
        for column, cells in zip(self.columns, values, strict=True):
            if column.kind == "number":
                parts.numbers.append(np.asarray(cells, float).clip(-1e100, 1e100))
            elif column.kind == "text":
                vocabulary = self.vocabularies[column.name]
                parts.words.append(vocabulary.weigh(cells))
                parts.numbers += [*text_measures(cells), *(parts.words[-1] @ vocabulary.topics).T]
            elif column.kind == "category":
                counts = self.categories[column.name]
                places, distinct = pd.factorize(cells)
                parts.codes.append(1 + pd.Index(list(counts), object).get_indexer(distinct)[places])
                if column.many:
                    parts.numbers.append(np.log([1, *counts.values()])[parts.codes[-1]])
        dates = dates_in(self.columns, values)
        for name, days in dates.items():
            parts.numbers += calendar(days, *self.periods[name])
        paired = list(dates.values())[:MOST_PAIRED_DATES]
        parts.numbers += [later - earlier for earlier, later in combinations(paired, 2)]
        parts.numbers = parts.numbers or [np.zeros(rows)]
        return parts

    def scale(self, parts: "Parts") -> Features:
        numbers: list[np.ndarray] = []
        ranks, flags = [], []
        spreads, blanks = self.arrays["spreads"], self.arrays["blanks"]
        for given, spread, can_be_blank in zip(parts.numbers, spreads, blanks, strict=True):
            low, high, centre, deviation, *_ = spread
            cells = np.asarray(given, float)  # NumPy 1 would scale a topic in single precision
            if can_be_blank:
                flags.append(np.isnan(cells))
            if low < high or not numbers:
                # A value far outside all that was seen must not carry a linear model away.
                scaled = (cells.clip(2 * low - high, 2 * high - low) - centre) / deviation
                # LightGBM splits right at 0, and a logarithm's last bit differs between machines.
                scaled[abs(scaled) < 1e-12] = 0
                numbers.append(scaled.clip(-LIMIT, LIMIT).astype(np.float32))
                ranks.append(_normal_ranks(cells, spread[4:]))
        rows = len(numbers[0])
        codes = np.array(parts.codes, np.int32).reshape(-1, rows).T
        return Features(
            np.stack(numbers + flags, 1, dtype=np.float32),
            np.stack(ranks + flags, 1, dtype=np.float32),
            codes,
            self.sizes,
            sparse.hstack(parts.words, "csr"),
        )

    @property
    def sizes(self) -> list[int]:
        return [1 + len(counts) for counts in self.categories.values()]

    def save(self, folder: Path) -> None:
        terms = {name: one.terms for name, one in self.vocabularies.items()}
        fields = {"categories": self.categories, "periods": self.periods, "terms": terms}
        arrays = self.arrays | {"json": np.frombuffer(json.dumps(fields).encode(), np.uint8)}
        for place, one in enumerate(self.vocabularies.values()):
            arrays |= {f"idf{place}": one.idf, f"topics{place}": one.topics}
        with atomic_write(folder / FILE) as file:
            file.write(safetensors.numpy.save(arrays))

    @classmethod
    def load(cls, folder: Path, columns: Sequence[Column]) -> "Encoder":
        arrays = safetensors.numpy.load((folder / FILE).read_bytes())
        fields = json.loads(arrays.pop("json").tobytes())
        vocabularies = {
            name: Vocabulary(terms, arrays.pop(f"idf{place}"), arrays.pop(f"topics{place}"))
            for place, (name, terms) in enumerate(fields["terms"].items())
        }
        return cls(columns, fields["categories"], fields["periods"], vocabularies, arrays)


def fit_encoder(
    columns: Sequence[Column], values: Sequence[pd.Series], rows: np.ndarray, seed: int
) -> tuple[Encoder, Features]:
    """An encoder that has learnt from `rows` alone, and all rows encoded."""
    encoder = Encoder(columns, {}, {}, {}, {})
    for column, cells in zip(columns, values, strict=True):
        if column.kind == "category":
            counts = cells.iloc[rows].value_counts().sort_index()
            counts = counts.sort_values(ascending=False, kind="stable").iloc[:MOST_CATEGORIES]
            encoder.categories[column.name] = counts[counts > 1].to_dict()
        elif column.kind == "text":
            texts = cells.iloc[rows].to_numpy(object)
            encoder.vocabularies[column.name] = Vocabulary.fit(texts, seed)
    for name, days in dates_in(columns, values).items():
        first, last = pd.Series(days[rows]).agg(["min", "max"]).fillna(0)
        encoder.periods[name] = first, last
    parts = encoder.parts(values)
    sample = np.random.default_rng(seed).permutation(rows)[:SAMPLE_ROWS]
    encoder.arrays = {
        "spreads": np.array([_spread(one[rows], one[sample]) for one in parts.numbers]),
        "blanks": np.array([np.isnan(one[rows]).any() for one in parts.numbers]),
    }
    return encoder, encoder.scale(parts)


@dataclass
class Parts:
    """Features before they are scaled and joined."""

    numbers: list[np.ndarray]
    codes: list[np.ndarray]
    words: list[sparse.csr_matrix]


def _spread(cells: np.ndarray, sample: np.ndarray) -> list[float]:
    """The lowest and highest value, the centre and deviation, and the quantiles."""
    cells, sample = cells[~np.isnan(cells)], sample[~np.isnan(sample)]
    cells = cells if len(cells) else np.zeros(1)
    quantiles = np.quantile(sample if len(sample) else cells, LEVELS)
    # By quantiles, or one value like 9999999999 would squeeze all others into one float.
    deviation = (quantiles[-2] - quantiles[1]) / 4 or cells.std() or 1
    return [cells.min(), cells.max(), quantiles[len(LEVELS) // 2], deviation, *quantiles]


def _normal_ranks(cells: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    knots, first, repeats = np.unique(quantiles, return_index=True, return_counts=True)
    middles = ndtri((LEVELS[first] + LEVELS[first + repeats - 1]) / 2)
    return np.nan_to_num(np.interp(cells, knots, middles)).astype(np.float32)

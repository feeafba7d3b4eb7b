"""From the values of a table's columns to features. Nothing here sees the target."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
from scipy import sparse
from scipy.special import ndtri

from trialyard.core.files import atomic_write
from trialyard.data.sheets.column import Column
from trialyard.tables.calendars import calendar, dates_in
from trialyard.tables.features import FEWEST_RARE, Features
from trialyard.tables.profile import checksum, is_spelt
from trialyard.tables.words import Vocabulary, text_measures

FILE = "encoder.safetensors"
MOST_CATEGORIES = 10_000
MOST_PAIRED_DATES = 4
SAMPLE_ROWS = 20_000  # enough for quantiles
LEVELS = np.linspace(0.001, 0.999, 41)  # of the quantiles
SCALED_AT_ONCE = 1_000_000  # cells
LIMIT = 1e6  # deviations, which keeps squares finite


@dataclass
class Encoder:
    columns: Sequence[Column]
    categories: dict[str, dict[str, int]]  # by column, the rows of each value that has a code
    periods: dict[str, tuple[float, float]]  # by column, the first and the last date
    vocabularies: dict[str, Vocabulary]
    # These describe the numbers: which ones vary or can be blank, and how each is spread.
    arrays: dict[str, np.ndarray]
    never_blank: list[str] = field(default_factory=list)  # the texts that training always had

    def encode(self, values: Sequence[Any]) -> Features:
        return self.scale(self.parts(values))

    def parts(self, values: Sequence[Any]) -> "Parts":
        rows = len(values[0])
        parts = Parts([], [], [], [])
        for column, cells in zip(self.columns, values, strict=True):
            if column.kind == "number":
                parts.numbers.append(np.asarray(cells, float).clip(-1e100, 1e100))
            elif column.kind == "text":
                vocabulary = self.vocabularies[column.name]
                parts.words.append(vocabulary.weigh(cells))
                measures = text_measures(cells)
                if column.name in self.never_blank:  # a length of 0 would carry a model away
                    measures = [np.where(measures[0] > 0, one, np.nan) for one in measures]
                parts.numbers += [*measures, *(parts.words[-1] @ vocabulary.topics).T]
            elif column.kind == "category":
                known, log_counts = self._codes[column.name]
                places, distinct = (slice(None), cells) if len(cells) == 1 else pd.factorize(cells)
                codes = [known.get(x) or known.get(_hidden(x), 0) for x in distinct.tolist()]
                parts.codes.append(np.array(codes, int)[places])
                parts.frequencies.append(len(parts.numbers) if column.many else -1)
                if column.many:
                    parts.numbers.append(log_counts[parts.codes[-1]])
        dates = dates_in(self.columns, values)
        for name, days in dates.items():
            parts.numbers += calendar(days, *self.periods[name])
        paired = list(dates.values())[:MOST_PAIRED_DATES]
        parts.numbers += [later - earlier for earlier, later in combinations(paired, 2)]
        parts.numbers = parts.numbers or [np.zeros(rows)]
        return parts

    def scale(self, parts: "Parts") -> Features:
        spreads, blanks, rows = self.arrays["spreads"], self.arrays["blanks"], len(parts.numbers[0])
        if len(parts.numbers) != len(spreads):
            raise ValueError("the encoder does not fit the columns")
        varying = list(self._rankings)
        low, high, centre, deviation = spreads[varying, :4].T[..., None]
        numbers = np.empty((rows, len(varying) + blanks.sum()), np.float32)
        ranks, size = np.empty_like(numbers), 1 + SCALED_AT_ONCE // len(spreads)
        for part in (slice(start, start + size) for start in range(0, rows, size)):
            given = np.array([one[part] for one in parts.numbers], float)
            cells, flags = given[varying], np.isnan(given[blanks])
            # A value far outside all that was seen must not carry a linear model away.
            scaled = (cells.clip(2 * low - high, 2 * high - low) - centre) / deviation
            # LightGBM splits right at 0, and a logarithm's last bit differs between machines.
            scaled[abs(scaled) < 1e-12] = 0
            if "filled" in self.arrays:  # or CatBoost would take a blank for the lowest value
                scaled[np.isnan(scaled) & self.arrays["filled"][varying, None]] = 0
            numbers[part] = np.vstack([scaled.clip(-LIMIT, LIMIT), flags]).T
            ranked = [np.interp(given[at], *ranking) for at, ranking in self._rankings.items()]
            ranks[part] = np.vstack([np.nan_to_num(ranked), flags]).T
        codes = np.array(parts.codes, np.int32).reshape(-1, rows).T
        first, *others = parts.words or [sparse.csr_matrix((rows, 0), dtype=np.float32)]
        words = sparse.hstack(parts.words, "csr") if others else first
        return Features(numbers, ranks, codes, self.sizes, words)

    @cached_property
    def _codes(self) -> dict[str, tuple[dict[str, int], np.ndarray]]:
        """By column, each category's code, and for each code the logarithm of its rows."""
        return {
            name: ({one: code for code, one in enumerate(counts, 1)}, np.log([1, *counts.values()]))
            for name, counts in self.categories.items()
        }

    @cached_property
    def _rankings(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """By the place of each number that varies, and of the first in any case."""
        spreads = enumerate(self.arrays["spreads"])
        return {at: _ranking(one[4:]) for at, one in spreads if one[0] < one[1] or not at}

    @property
    def sizes(self) -> list[int]:
        return [1 + len(counts) for counts in self.categories.values()]

    @property
    def frequencies(self) -> list[int]:
        """For each category, the place of the number that tells how common it is, or -1."""
        blanks = [np.array([np.nan] if one.has_numbers else [""], "O") for one in self.columns]
        varying = list(self._rankings)
        return [varying.index(at) if at in varying else -1 for at in self.parts(blanks).frequencies]

    def save(self, folder: Path) -> None:
        terms = {name: one.terms for name, one in self.vocabularies.items()}
        fields: dict[str, Any] = {
            "categories": self.categories,
            "periods": self.periods,
            "terms": terms,
        }
        fields["never_blank"] = self.never_blank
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
        texts = fields.get("never_blank", [])
        return cls(columns, fields["categories"], fields["periods"], vocabularies, arrays, texts)


def fit_encoder(
    columns: Sequence[Column], values: Sequence[pd.Series], rows: np.ndarray, seed: int
) -> tuple[Encoder, Features]:
    """An encoder that has learnt from `rows` alone, and all rows encoded."""
    encoder = Encoder(columns, {}, {}, {}, {})
    for column, cells in zip(columns, values, strict=True):
        if column.kind == "category":
            encoder.categories[column.name] = _categories(column, cells.iloc[rows])
        elif column.kind == "text":
            texts = cells.iloc[rows].to_numpy(object)
            encoder.vocabularies[column.name] = Vocabulary.fit(texts, seed)
            encoder.never_blank += [column.name] if all(texts) else []
    for name, days in dates_in(columns, values).items():
        first, last = pd.Series(days[rows]).agg(["min", "max"]).fillna(0)
        encoder.periods[name] = first, last
    parts = encoder.parts(values)
    sample = np.random.default_rng(seed).permutation(rows)[:SAMPLE_ROWS]
    encoder.arrays = {
        "spreads": np.array([_spread(one[rows], one[sample]) for one in parts.numbers]),
        "blanks": np.array([np.isnan(one[rows]).any() for one in parts.numbers]),
    }
    encoder.arrays["filled"] = ~encoder.arrays["blanks"]  # with the median, from version 4 on
    return encoder, encoder.scale(parts)


@dataclass
class Parts:
    """Features before they are scaled and joined."""

    numbers: list[np.ndarray]
    codes: list[np.ndarray]
    words: list[sparse.csr_matrix]
    frequencies: list[int]  # for each of `codes`, the place of its frequency in `numbers`, or -1


def _categories(column: Column, cells: pd.Series) -> dict[str, int]:
    """Count the categories that get a code of their own, the most common first."""
    counts = cells.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    kept = Counter[str]()
    for name, rows in counts[counts > 1].iloc[:MOST_CATEGORIES].items():
        kept[name if is_spelt(column, rows) or not name else _hidden(name)] += rows
    if len(cells) - kept.total() >= FEWEST_RARE:  # a blank is not one of the rare categories
        kept.setdefault("", 1)
    return dict(kept)


def _hidden(category: str) -> str:
    """The name under which a rare category is stored. No folded text has capitals."""
    return f"RARE {checksum(category)}"


def _spread(cells: np.ndarray, sample: np.ndarray) -> list[float]:
    """The lowest and highest value, the centre and deviation, and the quantiles."""
    cells, sample = cells[~np.isnan(cells)], sample[~np.isnan(sample)]
    cells = cells if len(cells) else np.zeros(1)
    quantiles = np.quantile(sample if len(sample) else cells, LEVELS)
    # By quantiles, or one value like 9999999999 would squeeze all others into one float.
    deviation = (quantiles[-2] - quantiles[1]) / 4 or cells.std() or 1
    return [cells.min(), cells.max(), quantiles[len(LEVELS) // 2], deviation, *quantiles]


def _ranking(quantiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct quantiles, and those of a normal distribution at the same levels."""
    knots, first, repeats = np.unique(quantiles, return_index=True, return_counts=True)
    return knots, ndtri((LEVELS[first] + LEVELS[first + repeats - 1]) / 2)

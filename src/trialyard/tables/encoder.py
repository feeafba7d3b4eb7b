"""Encode a table's columns as features: scaled numbers, category codes and TF-IDF.

Nothing here sees the target.
"""

import json
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain, combinations, pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.numpy
from scipy import sparse
from scipy.special import ndtri

from trialyard.core.files import atomic_write
from trialyard.data.sheets.arrays import TEXT
from trialyard.data.sheets.cell_text import IDEOGRAPHS
from trialyard.data.sheets.column import Column
from trialyard.tables.explain.drift import COMMON, checksum, may_store_name
from trialyard.tables.timeseries import calendar_features, dates_in

Scaling = Literal["plain", "squashed", "ranks"]

MAX_TOPICS = 48
MAX_TREE_TERMS = 1000  # the most common terms, which the trees can ask for one by one
MAX_ONE_HOT = 400  # over all columns
MIN_ONE_HOT = 8  # for each column
MIN_RARE = 20  # rows of code 0, from which a model can learn what a rare category means
SQUASHED_TO = 3  # deviations


@dataclass(frozen=True)
class Features:
    """Encoded rows, from which each family makes the matrix that it needs."""

    numbers: np.ndarray  # centred and scaled, and NaN where blank
    ranks: np.ndarray  # the same by their quantiles, and 0 where blank
    codes: np.ndarray  # of categories: from 1 by falling frequency, and 0 for a rare or new one
    sizes: Sequence[int]  # how many codes each category has
    words: sparse.csr_matrix  # TF-IDF of all texts

    @classmethod
    def of_matrix(cls, matrix: np.ndarray) -> "Features":
        codes, words = np.zeros((len(matrix), 0), np.int32), sparse.csr_matrix((len(matrix), 0))
        return cls(matrix, np.arcsinh(matrix), codes, (), words)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: np.ndarray | slice) -> "Features":
        parts = self.numbers[rows], self.ranks[rows], self.codes[rows]
        return Features(*parts, self.sizes, self.words[rows])

    def vary(self) -> bool:
        """Tell whether the rows differ in any number or category."""
        return any(np.ptp(column) for column in (*self.ranks.T, *self.codes.T))

    def with_codes(self) -> np.ndarray:
        """Return the numbers and then the codes, for trees that know blanks and categories."""
        return np.hstack([self.numbers, self.codes], dtype=np.float32)

    def with_words(self) -> np.ndarray | sparse.csr_matrix:
        """Return `with_codes`, followed by the most common terms if there are any."""
        if not self.words.shape[1]:
            return self.with_codes()
        # Matrices of one format are joined far faster.
        return sparse.hstack(
            [sparse.csr_matrix(self.with_codes()), self.words[:, :MAX_TREE_TERMS]], "csr"
        )

    def dense(self, scaling: Scaling) -> np.ndarray:
        """Return the numbers with 0 for a blank, and then the most common categories, one-hot."""
        numbers = self.ranks if scaling == "ranks" else np.nan_to_num(self.numbers)
        if scaling == "squashed":
            numbers = numbers / np.sqrt(1 + (numbers / SQUASHED_TO) ** 2)
        hot = [
            column[:, None] == np.arange(1, count + 1)
            for column, count in zip(self.codes.T, _one_hot_widths(self.sizes), strict=True)
        ]
        return np.hstack([numbers, *hot], dtype=np.float32)


@dataclass(frozen=True)
class CachedFeatures(Features):
    """Features that make each matrix once for all members and folds, which must not change it."""

    _made: dict[str, Any] = field(default_factory=dict)

    def with_words(self) -> np.ndarray | sparse.csr_matrix:
        if "words" not in self._made:
            self._made["words"] = super().with_words()
        return self._made["words"]

    def dense(self, scaling: Scaling) -> np.ndarray:
        if scaling not in self._made:
            self._made[scaling] = super().dense(scaling)
        return self._made[scaling]


def _one_hot_widths(sizes: Sequence[int]) -> np.ndarray:
    widths, most = np.array(sizes, int) - 1, MAX_ONE_HOT
    while most > MIN_ONE_HOT and widths.clip(max=most).sum() > MAX_ONE_HOT:
        most = most * 3 // 4
    return widths.clip(max=most)


def estimate_width(columns: Sequence[Column], outputs: int) -> int:
    """Estimate a row's features for boosted trees, which grow a tree for each class."""
    widths = {"number": 1, "category": 2, "date": 6, "text": MAX_TOPICS}
    return sum(widths[column.kind] for column in columns) * (outputs if outputs > 2 else 1)


# A text column as TF-IDF of its words, word pairs and pieces of words, and as a few topics.
#
# A rare term is not spelt out. It counts in one of some thousand buckets, by its checksum,
# that with every other string that falls there.

MAX_TERMS = 40_000
BUCKETS = 2**14  # fewer cost accuracy, and more would each point to fewer words
BUCKET = "RARE "  # and its number; no folded text has capitals
SAMPLE_CHARACTERS = 2_000_000  # enough to find the terms and the topics
MAX_WORDS = 400  # of one text
NGRAM, MAX_NGRAM_WORDS = 4, 30  # pieces match misspelt and inflected words, but are slow

_WORD = re.compile(rf"[^\W{IDEOGRAPHS}]+|\S")


@dataclass
class Vocabulary:
    """The terms of a text column, their inverse document frequencies, and their SVD topics."""

    terms: list[str]
    idf: np.ndarray
    topics: np.ndarray  # a row for each term

    @classmethod
    def fit(cls, texts: np.ndarray, seed: int) -> "Vocabulary":
        from sklearn.utils.extmath import randomized_svd

        texts = np.random.default_rng(seed).permutation(texts)
        texts = texts[: 1 + np.searchsorted(np.cumsum(list(map(len, texts))), SAMPLE_CHARACTERS)]
        counts = pd.Series([term for text in texts for term in _terms(text)]).value_counts()
        counts = counts.sort_index().sort_values(ascending=False, kind="stable")
        counts = counts.iloc[: min(max((counts > 1).sum(), 1), MAX_TERMS)]
        names = [
            term if rows >= COMMON else f"{BUCKET}{_bucket(term)}" for term, rows in counts.items()
        ]
        counts = counts.groupby(np.array(names, object)).sum().clip(upper=len(texts))
        counts = counts.sort_values(ascending=False, kind="stable")
        idf = (1 + np.log((1 + len(texts)) / (1 + counts.to_numpy()))).astype(np.float32)
        vocabulary = cls(counts.index.tolist(), idf, np.zeros((len(idf), 0), np.float32))
        if count := min(max(len(texts) // 100, 4), MAX_TOPICS, len(texts), len(idf)):
            *_, axes = randomized_svd(vocabulary.weigh(texts), count, n_iter=2, random_state=seed)
            vocabulary.topics = np.ascontiguousarray(axes.T, np.float32)
        return vocabulary

    def __post_init__(self) -> None:
        self._places = {term: place for place, term in enumerate(self.terms)}
        self._buckets = {
            int(term.removeprefix(BUCKET)): self._places.pop(term)
            for term in self.terms
            if term.startswith(BUCKET)
        }

    def weigh(self, texts: Any) -> sparse.csr_matrix:
        """Return the TF-IDF of each text, with a norm of 1 if it has a known term."""
        codes, distinct = pd.factorize(np.asarray(texts, object))
        places, starts, known, buckets = [], [0], self._places, self._buckets

        def of_terms(terms: list[str]) -> list[int]:
            found = (known[one] if one in known else buckets.get(_bucket(one)) for one in terms)
            return [place for place in found if place is not None]

        @lru_cache(MAX_TERMS)  # cutting each word anew would take most of the time
        def of_word(word: str) -> list[int]:
            return of_terms(_character_ngrams(word))

        for text in distinct:
            words = _words(text)
            places += of_terms(_word_ngrams(words))
            places += chain.from_iterable(map(of_word, words[:MAX_NGRAM_WORDS]))
            starts.append(len(places))
        shape = len(distinct), len(self.terms)
        matrix = sparse.csr_matrix((np.ones(len(places), np.float32), places, starts), shape)
        matrix.sum_duplicates()
        matrix.data = (1 + np.log(matrix.data)) * self.idf[matrix.indices]
        lengths = np.sqrt(matrix.power(2) @ np.ones(shape[1], np.float32))
        matrix.data /= lengths.repeat(np.diff(matrix.indptr))
        return matrix[codes]


def text_measures(texts: Any) -> list[np.ndarray]:
    """Return each text's length, and its numbers of words, digits and signs."""
    cells = pa.array(pd.array(texts, TEXT))
    counts = [pc.count_substring_regex(cells, kind) for kind in (" ", "[0-9]", "[!-/:-@]")]
    return [np.log1p(np.asarray(count, float)) for count in (pc.utf8_length(cells), *counts)]


def _bucket(term: str) -> int:
    return zlib.crc32(term.encode()) % BUCKETS


def _terms(text: str) -> set[str]:
    words = _words(text)
    return set(chain(_word_ngrams(words), *map(_character_ngrams, words[:MAX_NGRAM_WORDS])))


def _words(text: str) -> list[str]:
    return _WORD.findall(text[: 10 * MAX_WORDS])[:MAX_WORDS]


def _word_ngrams(words: list[str]) -> list[str]:
    return [*words, *map(" ".join, pairwise(words))]


def _character_ngrams(word: str) -> list[str]:
    marked = f"<{word}>"
    return [f"#{marked[start : start + NGRAM]}" for start in range(len(marked) - NGRAM + 1)]


# From the values of a table's columns to features. Nothing here sees the target.

ENCODER_FILE = "encoder.safetensors"
MAX_CATEGORIES = 10_000
MAX_PAIRED_DATES = 4
SAMPLE_ROWS = 20_000  # enough for quantiles
LEVELS = np.linspace(0.001, 0.999, 41)  # of the quantiles
SCALED_AT_ONCE = 1_000_000  # cells
MAX_DEVIATIONS = 1e6  # deviations, which keeps squares finite


@dataclass
class Encoder:
    """What was learnt from the training rows to turn any rows into `Features`."""

    columns: Sequence[Column]
    categories: dict[str, dict[str, int]]  # by column, the rows of each value that has a code
    periods: dict[str, tuple[float, float]]  # by column, the first and the last date
    vocabularies: dict[str, Vocabulary]
    # These describe the numbers: which ones vary or can be blank, and how each is spread.
    arrays: dict[str, np.ndarray]
    never_blank: list[str] = field(default_factory=list)  # the texts that training always had

    def encode(self, values: Sequence[Any]) -> Features:
        return self.scale(self.parts(values))

    def parts(self, values: Sequence[Any]) -> "RawFeatures":
        rows = len(values[0])
        parts = RawFeatures([], [], [], [])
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
                codes = [known.get(x) or known.get(_hashed_name(x), 0) for x in distinct.tolist()]
                parts.codes.append(np.array(codes, int)[places])
                parts.frequencies.append(len(parts.numbers) if column.many else -1)
                if column.many:
                    parts.numbers.append(log_counts[parts.codes[-1]])
        dates = dates_in(self.columns, values)
        for name, days in dates.items():
            parts.numbers += calendar_features(days, *self.periods[name])
        paired = list(dates.values())[:MAX_PAIRED_DATES]
        parts.numbers += [later - earlier for earlier, later in combinations(paired, 2)]
        parts.numbers = parts.numbers or [np.zeros(rows)]
        return parts

    def scale(self, parts: "RawFeatures") -> Features:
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
            numbers[part] = np.vstack([scaled.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS), flags]).T
            ranked = [np.interp(given[at], *ranking) for at, ranking in self._rankings.items()]
            ranks[part] = np.vstack([np.nan_to_num(ranked), flags]).T
        codes = np.array(parts.codes, np.int32).reshape(-1, rows).T
        first, *others = parts.words or [sparse.csr_matrix((rows, 0), dtype=np.float32)]
        words = sparse.hstack(parts.words, "csr") if others else first
        return Features(numbers, ranks, codes, self.sizes, words)

    @cached_property
    def _codes(self) -> dict[str, tuple[dict[str, int], np.ndarray]]:
        """By column, each category's code, and the logarithm of each code's count."""
        return {
            name: ({one: code for code, one in enumerate(counts, 1)}, np.log([1, *counts.values()]))
            for name, counts in self.categories.items()
        }

    @cached_property
    def _rankings(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """By the place of each number that varies, and of the first in any case."""
        spreads = enumerate(self.arrays["spreads"])
        return {
            at: _normal_quantile_map(one[4:]) for at, one in spreads if one[0] < one[1] or not at
        }

    @property
    def sizes(self) -> list[int]:
        return [1 + len(counts) for counts in self.categories.values()]

    @property
    def scales(self) -> np.ndarray:
        """The centres and deviations by which the numbers were scaled. Their flags have none."""
        return self.arrays["spreads"][list(self._rankings), 2:4].T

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
        with atomic_write(folder / ENCODER_FILE) as file:
            file.write(safetensors.numpy.save(arrays))

    @classmethod
    def load(cls, folder: Path, columns: Sequence[Column]) -> "Encoder":
        arrays = safetensors.numpy.load((folder / ENCODER_FILE).read_bytes())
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
    """Fit an encoder on `rows` alone, and return it with the features of all rows."""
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
        "spreads": np.array([_statistics(one[rows], one[sample]) for one in parts.numbers]),
        "blanks": np.array([np.isnan(one[rows]).any() for one in parts.numbers]),
    }
    encoder.arrays["filled"] = ~encoder.arrays["blanks"]  # with the median, from version 4 on
    return encoder, encoder.scale(parts)


@dataclass
class RawFeatures:
    """Features before they are scaled and joined."""

    numbers: list[np.ndarray]
    codes: list[np.ndarray]
    words: list[sparse.csr_matrix]
    frequencies: list[int]  # for each of `codes`, the place of its frequency in `numbers`, or -1


def _categories(column: Column, cells: pd.Series) -> dict[str, int]:
    """Count the categories that get a code of their own, the most common first."""
    counts = cells.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    kept = Counter[str]()
    for name, rows in counts[counts > 1].iloc[:MAX_CATEGORIES].items():
        kept[name if may_store_name(column, rows) or not name else _hashed_name(name)] += rows
    if len(cells) - kept.total() >= MIN_RARE:  # a blank is not one of the rare categories
        kept.setdefault("", 1)
    return dict(kept)


def _hashed_name(category: str) -> str:
    """Return the name under which a rare category is stored. No folded text has capitals."""
    return f"RARE {checksum(category)}"


def _statistics(cells: np.ndarray, sample: np.ndarray) -> list[float]:
    """Return the lowest and highest value, the centre and deviation, and the quantiles."""
    cells, sample = cells[~np.isnan(cells)], sample[~np.isnan(sample)]
    cells = cells if len(cells) else np.zeros(1)
    quantiles = np.quantile(sample if len(sample) else cells, LEVELS)
    # By quantiles, or one value like 9999999999 would squeeze all others into one float.
    deviation = (quantiles[-2] - quantiles[1]) / 4 or cells.std() or 1
    return [cells.min(), cells.max(), quantiles[len(LEVELS) // 2], deviation, *quantiles]


def _normal_quantile_map(quantiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct quantiles, and those of a normal distribution at the same levels."""
    knots, first, repeats = np.unique(quantiles, return_index=True, return_counts=True)
    return knots, ndtri((LEVELS[first] + LEVELS[first + repeats - 1]) / 2)

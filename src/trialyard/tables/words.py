"""A text column as TF-IDF of its words, word pairs and pieces of words, and as a few topics.

A rare term is not spelt out. It counts in one of some thousand buckets, by its checksum, and shares
that with every other string that falls there.
"""

import re
import zlib
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from trialyard.data.sheets.cell_text import IDEOGRAPHS
from trialyard.tables.features import MOST_TOPICS
from trialyard.tables.profile import COMMON

MOST_TERMS = 40_000
BUCKETS = 2**14  # fewer cost accuracy, and more would each point to fewer words
BUCKET = "RARE "  # and its number; no folded text has capitals
SAMPLE_CHARACTERS = 2_000_000  # enough to find the terms and the topics
MOST_WORDS = 400  # of one text
PIECE, MOST_PIECED_WORDS = 4, 30  # pieces match misspelt and inflected words, but are slow

_WORD = re.compile(rf"[^\W{IDEOGRAPHS}]+|\S")


@dataclass
class Vocabulary:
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
        counts = counts.iloc[: min(max((counts > 1).sum(), 1), MOST_TERMS)]
        names = [
            term if rows >= COMMON else f"{BUCKET}{_bucket(term)}" for term, rows in counts.items()
        ]
        counts = counts.groupby(np.array(names, object)).sum().clip(upper=len(texts))
        counts = counts.sort_values(ascending=False, kind="stable")
        idf = (1 + np.log((1 + len(texts)) / (1 + counts.to_numpy()))).astype(np.float32)
        vocabulary = cls(counts.index.tolist(), idf, np.zeros((len(idf), 0), np.float32))
        if count := min(max(len(texts) // 100, 4), MOST_TOPICS, len(texts), len(idf)):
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
        """A row of length 1 for each text that has a known term."""
        codes, distinct = pd.factorize(np.asarray(texts, object))
        places, starts, known, buckets = [], [0], self._places, self._buckets

        def of_terms(terms: list[str]) -> list[int]:
            found = (known[one] if one in known else buckets.get(_bucket(one)) for one in terms)
            return [place for place in found if place is not None]

        @lru_cache(MOST_TERMS)  # cutting each word anew would take most of the time
        def of_word(word: str) -> list[int]:
            return of_terms(_pieces(word))

        for text in distinct:
            words = _words(text)
            places += of_terms(_whole_terms(words))
            places += chain.from_iterable(map(of_word, words[:MOST_PIECED_WORDS]))
            starts.append(len(places))
        shape = len(distinct), len(self.terms)
        matrix = sparse.csr_matrix((np.ones(len(places), np.float32), places, starts), shape)
        matrix.sum_duplicates()
        matrix.data = (1 + np.log(matrix.data)) * self.idf[matrix.indices]
        lengths = np.sqrt(matrix.power(2) @ np.ones(shape[1], np.float32))
        matrix.data /= lengths.repeat(np.diff(matrix.indptr))
        return matrix[codes]


def text_measures(texts: Any) -> list[np.ndarray]:
    """Each text's length, and its numbers of words, digits and signs."""
    cells = pa.array(pd.array(texts, "str"))
    counts = [pc.count_substring_regex(cells, kind) for kind in (" ", "[0-9]", "[!-/:-@]")]
    return [np.log1p(np.asarray(count, float)) for count in (pc.utf8_length(cells), *counts)]


def _bucket(term: str) -> int:
    return zlib.crc32(term.encode()) % BUCKETS


def _terms(text: str) -> set[str]:
    words = _words(text)
    return set(chain(_whole_terms(words), *map(_pieces, words[:MOST_PIECED_WORDS])))


def _words(text: str) -> list[str]:
    return _WORD.findall(text[: 10 * MOST_WORDS])[:MOST_WORDS]


def _whole_terms(words: list[str]) -> list[str]:
    return [*words, *map(" ".join, pairwise(words))]


def _pieces(word: str) -> list[str]:
    marked = f"<{word}>"
    return [f"#{marked[start : start + PIECE]}" for start in range(len(marked) - PIECE + 1)]

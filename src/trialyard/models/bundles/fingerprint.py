"""Tells what share of some data a model was trained on, without holding any example.

It is a Bloom filter with one hash and under four bits an example. A quarter of all conceivable
examples match it by chance, so no single match shows anything, and none can be read out of it. Only
the share of matches among many examples tells, and an example that does not match is surely new.
"""

import base64
import math
import os
import zlib
from collections.abc import Iterable
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, field_validator

BY_CHANCE = 0.25  # the share of other examples that match
SIGNIFICANCE = 1e-3
LEAST_SHARE = 0.01  # of training examples in some data, that is worth telling
_FILE_BYTES = 2**16  # with its size, these stand for a file


class Fingerprint(BaseModel):
    bits: Annotated[str, Field(min_length=4)]  # in base64
    repeats: Annotated[float, Field(ge=0, lt=1)] = 0  # new examples that equal one by chance

    @field_validator("bits")
    @classmethod
    def _is_base64(cls, bits: str) -> str:
        base64.b64decode(bits, validate=True)
        return bits

    @classmethod
    def of(cls, hashes: np.ndarray, repeats: float = 0) -> "Fingerprint":
        """`hashes` has an unsigned integer for each training example."""
        distinct = np.unique(hashes)
        bits = np.zeros(8 * max(1, round(len(distinct) / -math.log(1 - BY_CHANCE) / 8)), bool)
        bits[_places(distinct, len(bits))] = True
        return cls(bits=base64.b64encode(np.packbits(bits).tobytes()).decode(), repeats=repeats)

    def overlap(self, hashes: np.ndarray) -> tuple[float, np.ndarray] | None:
        """Estimate the share of training examples, and flag examples that are surely new.

        The flagged ones are a random sample of all that are new. There is no result if chance
        explains the matches.
        """
        bits = np.unpackbits(np.frombuffer(base64.b64decode(self.bits), np.uint8)).astype(bool)
        chance = float(bits.mean())
        matches = bits[_places(np.unique(hashes), len(bits))]
        expected = chance + (1 - chance) * self.repeats
        if _tail(float(matches.mean()), expected, len(matches)) > SIGNIFICANCE:
            return None
        is_new = ~bits[_places(hashes, len(bits))]
        share = 1 - float(is_new.mean()) / (1 - chance)
        return (share, is_new) if share >= LEAST_SHARE else None


def file_hashes(paths: Iterable[str]) -> np.ndarray:
    """A hash of each file's content, whatever its name. It is 0 if the file cannot be read."""

    def of(path: str) -> int:
        try:
            with open(path, "rb") as file:
                return os.fstat(file.fileno()).st_size << 32 | zlib.crc32(file.read(_FILE_BYTES))
        except OSError:
            return 0

    return np.array([*map(of, paths)], np.uint64)


def mixed(hashes: np.ndarray) -> np.ndarray:
    """The finalizer of SplitMix64, which makes each bit depend on all others."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(factor)
    return hashes


def _places(hashes: np.ndarray, size: int) -> np.ndarray:
    return mixed(hashes) % np.uint64(size)


def _tail(share: float, expected: float, count: int) -> float:
    """Chernoff's bound on the chance that so large a share of `count` trials succeed."""
    if share <= expected:
        return 1
    pairs = ((share, expected), (1 - share, 1 - expected))
    return math.exp(-count * sum(p * math.log(p / q) for p, q in pairs if p))

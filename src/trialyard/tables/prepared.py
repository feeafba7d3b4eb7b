"""The folder of a prepared table: its encoded rows, which every trial maps into memory."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from trialyard.errors import InputError
from trialyard.tables.families.base import Fold, Rows
from trialyard.tables.features import Features
from trialyard.tables.schema import Plan, read_plan
from trialyard.tables.scoring import Sample

Outputs = dict[str, np.ndarray]  # a model's, by split

EXAMPLES = "examples.json"  # some validation rows as they were read, to see how columns act


class PreparedTable:
    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder, self.plan = folder, plan

    def rows(self, fold: int, split: str) -> Rows:
        return self._all[self._array("test" if split == "test" else f"fold{fold}-{split}")]

    def sample(self, split: str) -> Sample:
        """The test rows, or each fold's validation rows in turn."""
        names = [f"fold{fold}-validation" for fold in range(self.plan.folds)]
        rows = np.concatenate([self._array(one) for one in ([split] if split == "test" else names)])
        return Sample(*map(self._array, ("targets", "weights", "clusters"))).part(rows)

    def folds(self) -> list[Fold]:
        folds = range(self.plan.folds)
        found = [Fold(self.rows(fold, "train"), self.rows(fold, "validation")) for fold in folds]
        if self.plan.has_final:
            found.append(Fold(self.rows(self.plan.folds, "train"), None))
        return found

    def examples(self) -> dict[str, Any] | None:
        path = self.folder / EXAMPLES
        return json.loads(path.read_bytes()) if path.exists() else None

    @cached_property
    def _all(self) -> Rows:
        numbers, ranks, codes = map(self._array, ("numbers", "ranks", "codes"))
        parts = tuple(self._array(f"words-{part}") for part in ("data", "indices", "indptr"))
        words = sparse.csr_matrix(parts, self._array("words-shape"))
        features = Features(numbers, ranks, codes, self.plan.sizes, words)
        return Rows(features, self._array("targets"), self._array("weights"))

    def _array(self, name: str) -> np.ndarray:
        path = self.folder / f"{name}.npy"
        try:
            return np.asarray(np.load(path, mmap_mode="r"))
        except (OSError, ValueError, EOFError):
            raise InputError(f"cannot read {path}; run trialyard tune again") from None


def open_table(folder: Path) -> PreparedTable:
    if (plan := read_plan(folder)).version == 1:
        from trialyard.tables.version_1.prepared import PreparedTable1

        return PreparedTable1(folder, plan)
    return PreparedTable(folder, plan)

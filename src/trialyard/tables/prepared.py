"""The folder of a prepared table: its encoded rows, which every trial maps into memory."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from trialyard.core.errors import InputError
from trialyard.core.files import atomic_write
from trialyard.tables.encoder import Encoder
from trialyard.tables.families.base import Fold, Rows
from trialyard.tables.features import Features
from trialyard.tables.learners.bag import Bag
from trialyard.tables.schema import Plan, read_plan
from trialyard.tables.scoring import Sample

Outputs = dict[str, np.ndarray]  # a model's, by split

EXAMPLES = "examples.json"  # some validation rows as they were read, to see how columns act
_DENSE, _SPARSE = ("numbers", "ranks", "codes"), ("data", "indices", "indptr", "shape")


class PreparedTable:
    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder, self.plan = folder, plan
        self._encoders: dict[int, Encoder] = {}

    def rows(self, fold: int, split: str) -> Rows:
        """A fold's `train`, `validation` or `test` rows. Their targets are less any trend."""
        places = self._array("test" if split == "test" else f"fold{fold}-{split}")
        targets, weights = self._array("targets")[places], self._array("weights")[places]
        if not self.plan.encodes_by_fold:
            return Rows(self._shared[places], targets, weights)
        features = self._features(self.encoding(fold), self._encoder(fold).sizes)
        part = self._part(fold, split)
        return Rows(features[part], targets - self._trend(fold, split), weights)

    def outputs(self, bag: Bag, fold: int, split: str) -> np.ndarray:
        """Predict a split's rows with one fold's model, and its trend."""
        outputs = bag.outputs(fold, self.rows(fold, split).features)
        return outputs + np.reshape(self._trend(fold, split), (-1, 1))

    def frequencies(self, fold: int) -> list[int]:
        """`Encoder.frequencies` of the fold's encoder."""
        is_own = self.plan.encodes_by_fold
        return self._encoder(fold).frequencies if is_own else self.plan.frequencies

    def encoding(self, fold: int) -> Path:
        """The folder with the fold's encoder, and with its trend if it has one."""
        return fold_folder(self.folder, fold) if self.plan.encodes_by_fold else self.folder

    def sample(self, split: str) -> Sample:
        """The test rows, or each fold's validation rows in turn."""
        names = [f"fold{fold}-validation" for fold in range(self.plan.folds)]
        rows = np.concatenate([self._array(one) for one in ([split] if split == "test" else names)])
        return Sample(*map(self._array, ("targets", "weights", "clusters"))).part(rows)

    def folds(self) -> list[Fold]:
        folds = range(self.plan.folds)
        found = [Fold(self.rows(fold, "train"), self.rows(fold, "validation")) for fold in folds]
        unvalidated = range(self.plan.folds, self.plan.predicting_folds[-1] + 1)
        return found + [Fold(self.rows(fold, "train"), None) for fold in unvalidated]

    def periods(self) -> np.ndarray:
        """Each validation row's fold."""
        sizes = [len(self._array(f"fold{fold}-validation")) for fold in range(self.plan.folds)]
        return np.repeat(np.arange(len(sizes)), sizes)

    def stretches(self) -> np.ndarray | None:
        """In time, number the validation rows by their stretch of time."""
        return self._array("stretches") if self.plan.encodes_by_fold else None

    def examples(self) -> dict[str, Any] | None:
        path = self.folder / EXAMPLES
        return json.loads(path.read_bytes()) if path.exists() else None

    def _encoder(self, fold: int) -> Encoder:
        if fold not in self._encoders:
            self._encoders[fold] = Encoder.load(self.encoding(fold), self.plan.table.columns)
        return self._encoders[fold]

    def _part(self, fold: int, split: str) -> slice:
        """A fold's own arrays have its training rows, and then those that it scores."""
        trained = len(self._array(f"fold{fold}-train"))
        return slice(trained) if split == "train" else slice(trained, None)

    def _trend(self, fold: int, split: str) -> np.ndarray | int:
        if not self.plan.has_trend:
            return 0
        return self._array("trend", self.encoding(fold))[self._part(fold, split)]

    @cached_property
    def _shared(self) -> Features:
        return self._features(self.folder, self.plan.sizes)

    def _features(self, folder: Path, sizes: list[int]) -> Features:
        numbers, ranks, codes = (self._array(name, folder) for name in _DENSE)
        *parts, shape = (self._array(f"words-{part}", folder) for part in _SPARSE)
        return Features(numbers, ranks, codes, sizes, sparse.csr_matrix(tuple(parts), shape))

    def _array(self, name: str, folder: Path | None = None) -> np.ndarray:
        path = (folder or self.folder) / f"{name}.npy"
        try:
            return np.asarray(np.load(path, mmap_mode="r"))
        except (OSError, ValueError, EOFError):
            raise InputError(f"cannot read {path}; run trialyard tune again") from None


def fold_folder(folder: Path, fold: int) -> Path:
    return folder / f"fold{fold}"


def write_arrays(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        with atomic_write(folder / f"{name}.npy") as file:
            np.save(file, array)


def write_features(folder: Path, features: Features) -> None:
    write_arrays(folder, {name: getattr(features, name) for name in _DENSE})
    write_arrays(folder, {f"words-{part}": getattr(features.words, part) for part in _SPARSE})


def open_table(folder: Path) -> PreparedTable:
    if (plan := read_plan(folder)).version == 1:
        from trialyard.tables.version_1.prepared import PreparedTable1

        return PreparedTable1(folder, plan)
    return PreparedTable(folder, plan)

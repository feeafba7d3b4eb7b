"""Read the encoded rows of a prepared table, and cross-validate a model on them."""

import json
import time
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from trialyard.core.errors import InputError
from trialyard.core.files import atomic_write
from trialyard.core.metrics import error_weights
from trialyard.tables.encoder import Encoder, Features
from trialyard.tables.families.base import Family, FitJob, Fold, Rows
from trialyard.tables.families.deriving import derive
from trialyard.tables.learners import BaggedModel, CategoryImputer
from trialyard.tables.schema import Plan, read_plan
from trialyard.tables.scoring import GroundTruth

Outputs = dict[str, np.ndarray]  # a model's, by split

EXAMPLES = "examples.json"  # some validation rows as they were read, to see how columns act
_DENSE, _SPARSE = ("numbers", "ranks", "codes"), ("data", "indices", "indptr", "shape")


class PreparedTable:
    """The folder of a prepared table, whose arrays every trial maps into memory."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder, self.plan = folder, plan
        self._encoders: dict[Path, Encoder] = {}

    def rows(self, fold: int, split: str) -> Rows:
        """Return a fold's `train`, `validation` or `test` rows.

        Their targets are transformed, and less any trend.
        """
        places = self._array("test" if split == "test" else f"fold{fold}-{split}")
        targets = self._array("targets")[places]
        weights = error_weights(self.plan.metric, targets, self._array("weights")[places])
        targets = self.plan.table.transform_targets(targets)
        if not self.plan.encodes_by_fold:
            return Rows(self._shared[places], targets, weights)
        features = self._features(self.encoding(fold), self.encoder(fold).sizes)
        part = self._part(fold, split)
        return Rows(features[part], targets - self._trend(fold, split), weights)

    def outputs(self, bag: BaggedModel, fold: int, split: str) -> np.ndarray:
        """Predict a split's rows with one fold's model, and its trend."""
        outputs = bag.outputs(fold, self.rows(fold, split).features)
        return outputs + np.reshape(self._trend(fold, split), (-1, 1))

    def lasting_features(self, split: str, chosen: np.ndarray) -> Features:
        """Return the features of some rows of `truth(split)`, or none if the splits are in time.

        What a feature says of the errors in one period need not hold in the next.
        """
        if self.plan.has_final:
            return Features.of_matrix(np.zeros((len(chosen), 0), np.float32))
        return self._shared[self._rows_of(split)[chosen]]

    def frequencies(self, fold: int) -> list[int]:
        """Return `Encoder.frequencies` of the fold's encoder."""
        is_own = self.plan.encodes_by_fold
        return self.encoder(fold).frequencies if is_own else self.plan.frequencies

    def encoding(self, fold: int) -> Path:
        """Return the folder with the fold's encoder, and with its trend if it has one."""
        return fold_folder(self.folder, fold) if self.plan.encodes_by_fold else self.folder

    def truth(self, split: str) -> GroundTruth:
        """Return the ground truth of the test rows, or of each fold's validation rows in turn."""
        arrays = map(self._array, ("targets", "weights", "clusters"))
        return GroundTruth(*arrays).part(self._rows_of(split))

    def folds(self) -> list[Fold]:
        folds = range(self.plan.folds)
        found = [Fold(self.rows(fold, "train"), self.rows(fold, "validation")) for fold in folds]
        unvalidated = range(self.plan.folds, self.plan.predicting_folds[-1] + 1)
        return found + [Fold(self.rows(fold, "train"), None) for fold in unvalidated]

    def periods(self) -> np.ndarray:
        """Return each validation row's fold."""
        sizes = [len(self._array(f"fold{fold}-validation")) for fold in range(self.plan.folds)]
        return np.repeat(np.arange(len(sizes)), sizes)

    def stretches(self) -> np.ndarray | None:
        """Number the validation rows by their period, if the splits go forward in time."""
        return self._array("stretches") if self.plan.encodes_by_fold else None

    def examples(self) -> dict[str, Any] | None:
        path = self.folder / EXAMPLES
        return json.loads(path.read_bytes()) if path.exists() else None

    def _rows_of(self, split: str) -> np.ndarray:
        names = [f"fold{fold}-validation" for fold in range(self.plan.folds)]
        return np.concatenate([self._array(one) for one in ([split] if split == "test" else names)])

    def encoder(self, fold: int) -> Encoder:
        if (home := self.encoding(fold)) not in self._encoders:
            self._encoders[home] = Encoder.load(home, self.plan.table.columns)
        return self._encoders[home]

    def _part(self, fold: int, split: str) -> slice:
        """Locate a split in a fold's own arrays, which have its training rows first."""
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
        return PreparedTable1(folder, plan)
    return PreparedTable(folder, plan)


class PreparedTable1(PreparedTable):
    """A prepared table of version 1, in which each fold has matrices of its own."""

    def rows(self, fold: int, split: str) -> Rows:
        targets = self._array(f"fold{fold}-{split}-targets")
        features = Features.of_matrix(self._array(f"fold{fold}-{split}-inputs"))
        return Rows(features, targets, np.ones(len(targets)))

    def truth(self, split: str) -> GroundTruth:
        folds = range(1 if split == "test" else self.plan.folds)
        y_true = np.concatenate([self._array(f"fold{fold}-{split}-targets") for fold in folds])
        return GroundTruth(y_true, np.ones(len(y_true)), np.arange(len(y_true)))


# Cross-validates a family's model, within a trial's time.


@dataclass
class CrossValidated:
    """A trial's models, and their out-of-fold predictions."""

    bag: BaggedModel
    outputs: np.ndarray  # for each fold's validation rows, by the model that never saw them
    rows: int
    steps: int


def cross_validate(family: Family, table: PreparedTable, seconds: float) -> CrossValidated:
    """Fit a family's model on each fold within `seconds`, and predict the validation rows."""
    end, plan = time.monotonic() + seconds, table.plan
    folds, centre, deviation = table.folds(), 0.0, 1.0
    if not plan.classes:
        last = folds[-2 if plan.has_refit else -1]  # a refit may have the test rows
        # In time, a later fold's mean would tell the earlier ones what is to come.
        centre = float((folds[0] if plan.has_final else last).train.targets.mean())
        deviation = float(last.train.targets.std()) or 1

        def scaled(rows: Rows) -> Rows:
            return replace(rows, targets=(rows.targets - centre) / deviation)

        folds = [Fold(scaled(train), held and scaled(held)) for train, held in folds]
    seed = zlib.crc32(repr(family).encode(), plan.seed) % 2**30  # so that members differ more
    job = FitJob(folds, len(plan.classes), plan.is_absolute, seed, end)
    imputers = [
        CategoryImputer.fit(
            train.features, job.target_matrix(train), train.weights, table.frequencies(at)
        )
        for at, (train, _) in enumerate(folds)
        if plan.frequencies
    ]
    derivations = []
    for at, (train, held) in enumerate(folds if family.derives else ()):
        derivation, train = derive(family, train, job, table.encoder(at).scales)
        folds[at] = Fold(train, held and replace(held, features=derivation.apply(held.features)))
        derivations.append(derivation)
    learners, rows, steps = family.fit(job)
    bag = BaggedModel(learners, centre, deviation, imputers, derivations)
    outputs = [table.outputs(bag, fold, "validation") for fold in range(plan.folds)]
    return CrossValidated(bag, np.concatenate(outputs), rows, steps)

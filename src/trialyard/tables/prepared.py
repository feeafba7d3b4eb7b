"""The folder of a prepared table: each fold's encoded rows, which every trial maps into memory."""

from pathlib import Path

import numpy as np

from trialyard import metrics
from trialyard.core.objective import SCORE
from trialyard.errors import InputError
from trialyard.files import atomic_write
from trialyard.tables.schema import LOSS, Plan, read_plan

Outputs = dict[str, np.ndarray]  # a model's, by split


def save_rows(folder: Path, fold: int, split: str, inputs: np.ndarray, targets: np.ndarray) -> None:
    for what, array in (("inputs", inputs), ("targets", targets)):
        with atomic_write(folder / f"fold{fold}-{split}-{what}.npy") as file:
            np.save(file, array)


class PreparedTable:
    def __init__(self, folder: Path, plan: Plan | None = None) -> None:
        self.folder = folder
        self.plan = plan or read_plan(folder)

    def inputs(self, fold: int, split: str) -> np.ndarray:
        return self._load(f"fold{fold}-{split}-inputs.npy")

    def targets(self, fold: int, split: str) -> np.ndarray:
        return self._load(f"fold{fold}-{split}-targets.npy")

    def actual(self, split: str) -> np.ndarray:
        """The test rows' targets, or those of each fold's validation rows in turn."""
        folds = 1 if split == "test" else self.plan.folds
        return np.concatenate([self.targets(fold, split) for fold in range(folds)])

    def score(self, outputs: np.ndarray, split: str = "validation", metric: str = "") -> float:
        """`outputs` may cover only the first folds."""
        plan = self.plan
        outputs = metrics.weighted(outputs, plan.table.class_weights)
        actual = self.actual(split)[: len(outputs)]
        return float(metrics.score(metric or plan.metric, actual, outputs, plan.positive))

    def scores(self, outputs: Outputs) -> dict[str, dict[str, float]]:
        """Every metric that fits the task, by split."""
        names = metrics.FOR_CLASSES if self.plan.classes else metrics.FOR_NUMBERS
        return {
            split: {name: self.score(some, split, name) for name in names}
            for split, some in outputs.items()
        }

    def report(self, outputs: np.ndarray) -> dict[str, float]:
        """What the plan's objective ranks these validation outputs by."""
        return {SCORE: self.score(outputs), LOSS: metrics.loss(self.actual("validation"), outputs)}

    def _load(self, name: str) -> np.ndarray:
        try:
            return np.asarray(np.load(self.folder / name, mmap_mode="r"))
        except (OSError, ValueError, EOFError):
            raise InputError(
                f"cannot read {self.folder / name}; run trialyard tune again"
            ) from None

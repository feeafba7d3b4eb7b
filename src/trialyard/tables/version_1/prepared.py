"""A prepared table in which each fold has matrices of its own."""

import numpy as np

from trialyard.tables.families.base import Rows
from trialyard.tables.features import Features
from trialyard.tables.prepared import PreparedTable
from trialyard.tables.scoring import Sample


class PreparedTable1(PreparedTable):
    def rows(self, fold: int, split: str) -> Rows:
        targets = self._array(f"fold{fold}-{split}-targets")
        features = Features.of_matrix(self._array(f"fold{fold}-{split}-inputs"))
        return Rows(features, targets, np.ones(len(targets)))

    def sample(self, split: str) -> Sample:
        folds = range(1 if split == "test" else self.plan.folds)
        actual = np.concatenate([self._array(f"fold{fold}-{split}-targets") for fold in folds])
        return Sample(actual, np.ones(len(actual)), np.arange(len(actual)))

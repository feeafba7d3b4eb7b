"""One trial's models, one for each fold, and the zip file that holds them."""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trialyard.core.files import atomic_write
from trialyard.tables.features import Features
from trialyard.tables.learners.arrays import ForestModel, KernelModel, LinearModel, NetworkModel
from trialyard.tables.learners.boosters import CatBoostModel, LightGBMModel
from trialyard.tables.learners.stand_ins import StandIns
from trialyard.tables.learners.symmetric import SymmetricTrees

KINDS: dict[str, Any] = {
    kind.suffix: kind
    for kind in (
        *(LinearModel, ForestModel, KernelModel, NetworkModel, SymmetricTrees),
        *(LightGBMModel, CatBoostModel),
    )
}
_TARGET = "target.json"


@dataclass
class Bag:
    learners: Sequence[Any]
    centre: float = 0  # a regression learns its target less this, and over `deviation`
    deviation: float = 1
    stand_ins: Sequence[StandIns] = ()  # for each fold; bundles before version 4 have none

    def outputs(self, fold: int, features: Features) -> np.ndarray:
        """A row for each input: class probabilities, or one number."""
        predict = self.learners[fold].outputs
        if self.stand_ins:
            predict = partial(self.stand_ins[fold].outputs, predict)
        return predict(features) * self.deviation + self.centre

    def save(self, path: Path) -> None:
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_TARGET, json.dumps([self.centre, self.deviation]))
            for fold, learner in enumerate(self.learners):
                archive.writestr(f"{fold}.{learner.suffix}", learner.dump())
            for fold, stand_ins in enumerate(self.stand_ins):
                archive.writestr(f"{fold}.{StandIns.suffix}", stand_ins.dump())


def load_bag(path: Path, folds: Sequence[int], classes: int) -> Bag:
    """Only `folds` can then predict."""
    if path.suffix == ".skops":
        from trialyard.tables.version_1.storage import load_learners

        return Bag(load_learners(path, classes))
    with zipfile.ZipFile(path) as archive:
        others = [name for name in archive.namelist() if name.endswith(StandIns.suffix)]
        names = [name for name in archive.namelist() if name not in (_TARGET, *others)]
        learners = [
            KINDS[name.partition(".")[2]].parse(archive.read(name)) if fold in folds else None
            for fold, name in enumerate(names)
        ]
        centre, deviation = json.loads(archive.read(_TARGET))
        stand_ins = [StandIns.parse(archive.read(name)) for name in others]
        return Bag(learners, centre, deviation, stand_ins)

"""A quick model of each family that has no finished trial, so that every search has them all."""

import time
from collections.abc import Collection
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from trialyard.tables import contenders
from trialyard.tables.contenders import Contender
from trialyard.tables.families import FAMILIES, family_of, outputs_of
from trialyard.tables.fitting import fit_folds
from trialyard.tables.space import starting_points
from trialyard.tables.work import Work


def stand_ins(
    work: Work, present: Collection[str], folder: Path, seconds: float
) -> list[Contender]:
    """Train in this process. A fit that outlasts `seconds` is given up, if there is a model."""
    missing = [name for name in FAMILIES if name not in present]
    end = time.monotonic() + seconds
    found: list[Contender] = []
    for place, name in enumerate(missing):
        point = next(one for one in starting_points(work.plan) if one["model"]["_name"] == name)
        share = (end - time.monotonic()) / (len(missing) - place)
        folds = fit_folds(family_of(point["model"]), work, share)
        estimators, held_out = [], []
        with threadpool_limits(1):
            for fold in range(work.plan.folds):
                if time.monotonic() > end and (present or found):
                    return found
                estimators.append(estimator := next(folds)[0])
                inputs = work.inputs(fold, "validation")
                held_out.append(outputs_of(estimator, inputs, len(work.plan.classes)))
            if np.isfinite(validation := np.concatenate(held_out)).all():
                found.append(contenders.keep(folder / name, work, point, estimators, validation))
    return found

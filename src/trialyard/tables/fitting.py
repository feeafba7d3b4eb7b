"""Cross-validates a family's model, within a trial's time."""

import time
import zlib
from dataclasses import dataclass, replace

import numpy as np

from trialyard.tables.families.base import Family, Fold, Job, Rows
from trialyard.tables.learners.bag import Bag
from trialyard.tables.learners.stand_ins import StandIns
from trialyard.tables.prepared import PreparedTable


@dataclass
class Validated:
    bag: Bag
    outputs: np.ndarray  # for each fold's validation rows, by the model that never saw them
    rows: int
    steps: int


def cross_validate(family: Family, table: PreparedTable, seconds: float) -> Validated:
    end, plan = time.monotonic() + seconds, table.plan
    folds, centre, deviation = table.folds(), 0.0, 1.0
    if not plan.classes:
        # In time, a later fold's mean would tell the earlier ones what is to come.
        centre = float(folds[0 if plan.has_final else -1].train.targets.mean())
        deviation = float(folds[-1].train.targets.std()) or 1

        def scaled(rows: Rows) -> Rows:
            return replace(rows, targets=(rows.targets - centre) / deviation)

        folds = [Fold(scaled(train), held and scaled(held)) for train, held in folds]
    seed = zlib.crc32(repr(family).encode(), plan.seed) % 2**30  # so that members differ more
    job = Job(folds, len(plan.classes), plan.metric == "mae", seed, end)
    stand_ins = [
        StandIns.fit(train.features, job.wanted(train), train.weights, table.frequencies(at))
        for at, (train, _) in enumerate(folds)
        if plan.frequencies
    ]
    learners, rows, steps = family.fit(job)
    bag = Bag(learners, centre, deviation, stand_ins)
    outputs = [table.outputs(bag, fold, "validation") for fold in range(plan.folds)]
    return Validated(bag, np.concatenate(outputs), rows, steps)

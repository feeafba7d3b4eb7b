"""Trains a family's model on each fold, as large as the trial's time allows."""

import math
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from trialyard.tables.families import Family, Job, outputs_of
from trialyard.tables.prepared import PreparedTable

FIRST_CELLS = 100_000  # rows times features of the first, timed fit
PROBE = 8  # timed fits take this many times fewer steps than are enough
SAFETY = 0.7  # leaves time to score and to save


class Fitted(NamedTuple):
    estimators: list[Any]  # one for each fold so far
    outputs: np.ndarray  # for their validation rows
    job: Job  # the first fold's rows and steps


def cross_validate(family: Family, table: PreparedTable, seconds: float) -> Iterator[Fitted]:
    """Yields after each fold."""
    first, job = _first_fold(family, table, time.monotonic() + SAFETY * seconds)
    takes_all = job.rows == len(table.targets(0, "train"))
    estimators, outputs, classes = [], [], len(table.plan.classes)
    for fold in range(table.plan.folds):
        rows = len(table.targets(fold, "train")) if takes_all else job.rows
        own = replace(job, rows=rows, seed=(job.seed + fold) % 2**32)
        estimators.append(_fit(family, table, fold, own) if fold else first)
        outputs.append(outputs_of(estimators[-1], table.inputs(fold, "validation"), classes))
        yield Fitted(estimators.copy(), np.concatenate(outputs), job)


def _first_fold(family: Family, table: PreparedTable, end: float) -> tuple[Any, Job]:
    """Train ever larger models while time remains: first on more rows, then for more steps."""
    plan = table.plan
    all_rows, features = table.inputs(0, "train").shape
    rows = min(all_rows, max(FIRST_CELLS // features, 200, 2 * len(plan.classes)))
    first_steps = min(family.steps, max(family.enough_steps // PROBE, 1))
    job = Job(bool(plan.classes), rows, first_steps, plan.seed)
    earlier = math.inf  # seconds that the last fit took
    while True:
        start = time.monotonic()
        estimator = _fit(family, table, 0, job)
        took = time.monotonic() - start
        room = (end - start - took) / plan.folds / took  # how many times longer the next may take
        if (job.rows, job.steps) == (all_rows, family.steps) or room < 1.3:
            return estimator, job
        # While the time hardly grows with the rows, more of them are nearly free.
        free = 4 if took < 2 * earlier and room > 5 else 1
        factor, earlier = max(min(room / PROBE, 30), free), took
        if room >= all_rows / job.rows * family.steps / job.steps:
            job = replace(job, rows=all_rows, steps=family.steps)
        elif job.steps == first_steps and job.rows < all_rows and factor >= 2:
            job = replace(job, rows=min(int(job.rows * factor), all_rows))
        else:
            larger = _grown(job, family, all_rows, room / 5 if room > 20 else room)
            if larger == job:
                return estimator, job
            job = larger


def _grown(job: Job, family: Family, all_rows: int, factor: float) -> Job:
    """A job up to `factor` times as costly: enough steps, then all rows, then all steps."""
    cost = job.rows * job.steps * factor
    steps = max(job.steps, min(family.enough_steps, family.steps, int(cost / job.rows)))
    rows = min(all_rows, int(cost / steps))
    return replace(job, rows=rows, steps=min(family.steps, int(cost / rows)))


def _fit(family: Family, table: PreparedTable, fold: int, job: Job) -> Any:
    inputs, targets = (part(fold, "train")[: job.rows] for part in (table.inputs, table.targets))
    estimator = family.build(job)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        estimator.fit(inputs, np.array(targets))
    _forget_training(estimator)
    return estimator


def _forget_training(estimator: Any) -> None:
    """Drop what only further training needs, which would otherwise be saved."""
    inner = getattr(estimator, "regressor_", estimator)
    last = inner.steps[-1][1] if hasattr(inner, "steps") else inner
    for name in ("_optimizer", "_best_coefs", "_best_intercepts", "_random_state"):
        vars(last).pop(name, None)

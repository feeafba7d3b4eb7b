"""Trains a family's model on each fold, as large as the trial's time allows."""

import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from trialyard.tables.families import Family, Job
from trialyard.tables.work import Work

FIRST_CELLS = 100_000  # rows times features of the first, timed fit
SAFETY = 0.7  # leaves time to score and to save


def fit_folds(family: Family, work: Work, seconds: float) -> Iterator[tuple[Any, Job]]:
    """Each fold's estimator, and the rows and steps that it got.

    The first fold finds the size: it trains a small model, and then larger ones while time remains.
    """
    plan = work.plan
    rows, features = work.inputs(0, "train").shape
    end = time.monotonic() + SAFETY * seconds
    first_rows = min(rows, max(FIRST_CELLS // features, 200, 2 * len(plan.classes)))
    first_steps = min(family.steps, max(family.enough_steps // 8, 2))
    job = Job(bool(plan.classes), first_rows, first_steps, plan.seed)
    while True:
        start = time.monotonic()
        estimator = _fit(family, work, 0, job)
        now = time.monotonic()
        larger = _grown(job, family, rows, (end - now) / plan.folds / (now - start))
        if larger is None:
            break
        job = larger
    yield estimator, job
    for fold in range(1, plan.folds):
        # Other folds may have a row more than the first, and each gets a seed of its own.
        own = len(work.targets(fold, "train")) if job.rows == rows else job.rows
        yield _fit(family, work, fold, replace(job, rows=own, seed=(job.seed + fold) % 2**32)), job


def _grown(job: Job, family: Family, all_rows: int, room: float) -> Job | None:
    """A job up to `room` times as costly, unless that is not worth starting again."""
    full = replace(job, rows=all_rows, steps=family.steps)
    cost = job.rows * job.steps
    if job == full or room < 1.3:
        return None
    if cost * room >= full.rows * full.steps:
        return full
    # A small fit is mostly overhead, so after a modest step the next estimate is kinder.
    allowed = cost * (room / 5 if room > 20 else room)
    steps = max(job.steps, min(family.enough_steps, family.steps, int(allowed / job.rows)))
    rows = min(all_rows, int(allowed / steps))
    return replace(job, rows=rows, steps=min(family.steps, int(allowed / rows)))


def _fit(family: Family, work: Work, fold: int, job: Job) -> Any:
    inputs, targets = (part(fold, "train")[: job.rows] for part in (work.inputs, work.targets))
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

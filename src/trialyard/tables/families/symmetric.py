"""CatBoost: symmetric trees, with categories encoded by the targets of earlier rows."""

import math
import time
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from trialyard.tables.families.base import (
    Count,
    Family,
    Fitted,
    Fold,
    Job,
    Penalty,
    Positive,
    Rows,
    Share,
    hurried_rate,
)
from trialyard.tables.families.linear import Linear
from trialyard.tables.families.symmetric_arrays import as_arrays
from trialyard.tables.learners.boosters import CatBoostModel

PROBE_TREES = 6
TRAINING_SHARE = 0.9  # of the time
PATIENCE = 4.0  # over the learning rate, in trees


class CatBoost(Family):
    library = "catboost"

    trees: Count = 3000  # at most
    learning_rate: Positive = 0.07
    depth: Annotated[int, Field(ge=1, le=16)] = 6
    feature_share: Share = 1.0
    l2: Penalty = 3.0

    def fit(self, job: Job) -> Fitted:
        """CatBoost cannot pause, so the first fold settles how many trees the others grow."""
        if not all(fold.train.features.vary() for fold in job.folds):
            return Linear().fit(job)  # CatBoost refuses such rows, and any model is a constant
        first, *others = job.folds
        probe = _Clock(job.end)
        self._fit(first, job, probe, iterations=PROBE_TREES, learning_rate=self.learning_rate)
        seconds = TRAINING_SHARE * job.left * len(first.train)
        seconds /= sum(len(fold.train) for fold in job.folds)
        rate = hurried_rate(self.learning_rate, seconds / probe.pace)
        start = {"iterations": self.trees, "early_stopping_rounds": math.ceil(PATIENCE / rate)}
        clock = _Clock(time.monotonic() + seconds)
        models = [self._fit(first, job, clock, learning_rate=rate, **start)]
        for at, fold in enumerate(others, 1):
            rest = {"iterations": min(one.tree_count_ for one in models), "learning_rate": rate}
            clock = _Clock(time.monotonic() + 1.3 * job.left / (len(job.folds) - at))
            models.append(self._fit(fold, job, clock, random_seed=job.seed + at, **rest))
        grown = min(model.tree_count_ for model in models)
        curves = (model.get_evals_result()["validation"] for model in models[: len(job.validated)])
        best = 1 + int(job.mean([next(iter(one.values()))[:grown] for one in curves]).argmin())
        for model in models:
            model.shrink(best)
        pairs = zip(models, job.folds, strict=True)
        learners = [as_arrays(one, fold.train.features, job.classes == 2) for one, fold in pairs]
        return Fitted(learners, len(first.train), best)

    def _fit(self, fold: Fold, job: Job, clock: "_Clock", **more: Any) -> Any:
        import catboost  # it is slow to load, and a short search may never get here

        width = fold.train.features.numbers.shape[1]
        settings = {
            "loss_function": "MAE" if job.is_absolute else "RMSE",
            "depth": self.depth,
            "l2_leaf_reg": self.l2,
            "rsm": self.feature_share,
            "border_count": 128 if width <= 20 else 32,
            "one_hot_max_size": 12,
            "max_ctr_complexity": 1,  # `as_arrays` relies on it
            "leaf_estimation_iterations": 1,
            "allow_const_label": True,  # as the earliest rows' may be
            "use_best_model": False,
            "random_seed": job.seed,
            "thread_count": 1,
            "logging_level": "Silent",
            "allow_writing_files": False,
        }
        if job.classes == 2:
            settings["loss_function"] = "Logloss"
        elif job.classes:
            settings |= {"loss_function": "MultiClass", "classes_count": job.classes}

        def pool(rows: Rows) -> Any:
            return CatBoostModel.pool(rows.features, label=rows.targets, weight=rows.weights)

        held = None if fold.validation is None else pool(fold.validation)
        model = catboost.CatBoost(settings | more)
        return model.fit(pool(fold.train), eval_set=held, callbacks=[clock])


class _Clock:
    """A callback that ends training at a time."""

    def __init__(self, end: float) -> None:
        self._end, self._times = end, [time.monotonic()]

    def after_iteration(self, _: Any) -> bool:
        self._times.append(time.monotonic())
        return self._times[-1] < self._end

    @property
    def pace(self) -> float:
        """Seconds for each tree."""
        return float(np.median(np.diff(self._times)))

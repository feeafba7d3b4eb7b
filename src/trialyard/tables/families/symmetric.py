"""CatBoost: symmetric trees, with categories encoded by the targets of earlier rows."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from scipy import sparse

from trialyard.tables.encoder import Features
from trialyard.tables.families.base import (
    Count,
    Family,
    FitJob,
    Fitted,
    Fold,
    Penalty,
    Positive,
    Rows,
    Share,
    rate_for_trees,
)
from trialyard.tables.families.linear import Linear
from trialyard.tables.learners import CatBoostModel, SymmetricTrees

PROBE_TREES = 6
TRAINING_SHARE = 0.9  # of the time
PATIENCE = 4.0  # over the learning rate, in trees


class CatBoost(Family):
    """CatBoost's gradient boosting."""

    library = "catboost"

    trees: Count = 3000  # at most
    learning_rate: Positive = 0.07
    depth: Annotated[int, Field(ge=1, le=16)] = 6
    feature_share: Share = 1.0
    l2: Penalty = 3.0

    def fit(self, job: FitJob) -> Fitted:
        """Let the first fold settle how many trees the others grow, since CatBoost cannot pause."""
        if not all(fold.train.features.vary() for fold in job.folds):
            return Linear().fit(job)  # CatBoost refuses such rows, and any model is a constant
        first, *others = job.folds
        probe = _Deadline(job.end)
        self._fit(first, job, probe, iterations=PROBE_TREES, learning_rate=self.learning_rate)
        seconds = TRAINING_SHARE * job.left * len(first.train)
        seconds /= sum(len(fold.train) for fold in job.folds)
        rate = rate_for_trees(self.learning_rate, seconds / probe.pace)
        start = {"iterations": self.trees, "early_stopping_rounds": math.ceil(PATIENCE / rate)}
        clock = _Deadline(time.monotonic() + seconds)
        models = [self._fit(first, job, clock, learning_rate=rate, **start)]
        for at, fold in enumerate(others, 1):
            rest = {"iterations": min(one.tree_count_ for one in models), "learning_rate": rate}
            clock = _Deadline(time.monotonic() + 1.3 * job.left / (len(job.folds) - at))
            models.append(self._fit(fold, job, clock, random_seed=job.seed + at, **rest))
        grown = min(model.tree_count_ for model in models)
        curves = (model.get_evals_result()["validation"] for model in models[: len(job.validated)])
        best = 1 + int(job.mean([next(iter(one.values()))[:grown] for one in curves]).argmin())
        for model in models:
            model.shrink(best)
        pairs = zip(models, job.folds, strict=True)
        learners = [as_arrays(one, fold.train.features, job.classes == 2) for one, fold in pairs]
        return Fitted(learners, len(first.train), best)

    def _fit(self, fold: Fold, job: FitJob, clock: "_Deadline", **more: Any) -> Any:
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


class _Deadline:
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


# Turns a CatBoost model into arrays, by watching which leaves some made-up rows reach.
#
# Each split looks at one column, as long as `max_ctr_complexity` is 1. So rows that differ
# blank row in a single column show every split, without CatBoost's hashes and target statis

PROBED_AT_ONCE = 2_000  # rows


def as_arrays(model: Any, like: Features, is_binary: bool) -> SymmetricTrees:
    width, counts = like.numbers.shape[1], model.get_tree_leaf_counts().astype(np.int64)
    depth = int(counts.max()).bit_length() - 1
    borders = model.get_borders()
    numbers = np.array([at for at in range(width) for _ in borders.get(at, ())], np.int64)
    thresholds = np.array([x for at in range(width) for x in borders.get(at, ())], np.float32)

    # A row just above each border, and then one for each code of each category.
    columns = np.r_[numbers, np.repeat(width + np.arange(len(like.sizes)), like.sizes)].astype(int)
    cells = np.concatenate([np.nextafter(thresholds, np.inf), *map(np.arange, like.sizes)])
    blank = _leaves(model, like, np.zeros(1, int), np.full(1, np.nan))[0]
    changes = _leaves(model, like, columns, cells) ^ blank

    # The first question is never answered with yes, and stands in for the levels that a tree lacks.
    levels = np.zeros((depth, len(counts)), np.int32)
    ends = np.searchsorted(columns, np.arange(width + len(like.sizes)), "right")
    of_columns = np.split(changes, ends[:-1])
    for rows, first in zip(of_columns[:width], np.r_[0, ends], strict=False):
        for level, trees, flags in _splits(rows, depth):
            levels[level, trees] = 1 + first + flags.argmax(1)
    lookups: dict[tuple[int, bytes], int] = {}
    for category, rows in enumerate(of_columns[width:]):
        for level, trees, flags in _splits(rows, depth):
            found = [lookups.setdefault((category, one.tobytes()), len(lookups)) for one in flags]
            levels[level, trees] = 1 + len(numbers) + np.array(found, int)

    # The questions ask whether a row differs from the blank one, so that one's leaf comes first.
    offsets, (scale, bias) = counts.cumsum() - counts, model.get_scale_and_bias()
    starts = offsets.repeat(counts)
    order = starts + ((np.arange(counts.sum()) - starts) ^ blank.repeat(counts))
    leaves = scale * model.get_leaf_values().reshape(counts.sum(), -1)[order]
    return SymmetricTrees(
        numbers=np.r_[0, numbers],
        thresholds=np.r_[np.inf, thresholds].astype(np.float32),
        categories=np.array([category for category, _ in lookups], np.int64),
        starts=np.cumsum([0, *(len(answers) for _, answers in lookups)])[:-1],
        answers=np.frombuffer(b"".join(answers for _, answers in lookups), bool),
        levels=levels,
        offsets=offsets,
        leaves=np.ascontiguousarray(leaves.T),
        bias=np.array(bias, float),
        is_binary=is_binary,
    )


def _splits(changes: np.ndarray, depth: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield for each level the trees that these rows move at it, and which rows do so in each."""
    moved = np.bitwise_or.reduce(changes, 0)
    for level in range(depth):
        if len(trees := np.flatnonzero(moved >> level & 1)):
            yield level, trees, (changes[:, trees] >> level & 1).T.astype(bool)


def _leaves(model: Any, like: Features, columns: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return for each cell the leaf in each tree of a row that is otherwise blank."""
    width, sizes = like.numbers.shape[1], like.sizes
    leaves = np.empty((len(cells), model.tree_count_), np.uint16)
    for start in range(0, len(cells), PROBED_AT_ONCE):
        part = slice(start, start + PROBED_AT_ONCE)
        rows = np.zeros((len(cells[part]), width + len(sizes)), np.float32)
        rows[:, :width] = np.nan
        rows[np.arange(len(rows)), columns[part]] = cells[part]
        pool = CatBoostModel.pool(_features(rows, width, sizes))
        leaves[part] = model.calc_leaf_indexes(pool, thread_count=1)
    return leaves


def _features(rows: np.ndarray, width: int, sizes: Sequence[int]) -> Features:
    numbers, codes = rows[:, :width], rows[:, width:].astype(np.int32)
    return Features(numbers, numbers, codes, sizes, sparse.csr_matrix((len(rows), 0)))

"""Simple rules that a model should beat: a constant, and in time the last value and the season."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from trialyard.models.bundles.manifest import CONSTANT
from trialyard.tables.prepare.dataset import Dataset
from trialyard.tables.prepare.splits import Pair
from trialyard.tables.schema import Plan
from trialyard.tables.scoring import GroundTruth, Predictions
from trialyard.tables.timeseries import TimeAxis, dates_in

LAST, SEASON = "last value", "same season"
DAYS = (1, 7, 364, 365.25)  # of a date's cycles; 364 keeps the weekday
STEPS = (4, 7, 12, 24, 52)  # of the cycles that a mere number of steps may have
SMOOTHING = 0.05  # the share of the constant in a recalled class's probabilities

Scores = dict[str, dict[str, float]]  # by split and metric


def baseline_scores(plan: Plan, dataset: Dataset) -> dict[str, Scores]:
    """Score each rule as a model is scored: it knows only the training rows of each split."""
    splits, rules = dataset.splits, _Baselines(plan, dataset)
    pairs = {"validation": splits.folds, "test": [(splits.before_test, splits.test)]}
    if splits.final is None:  # the folds' own means would each lean away from their held rows
        pairs["validation"] = [(splits.before_test, splits.validation)]

    def scored(split: str, cycle: float | None) -> Predictions:
        rows = np.concatenate([held for _, held in pairs[split]])
        truth = GroundTruth(dataset.target.values, dataset.weights, dataset.clusters).part(rows)
        outputs = [rules.outputs(pair, cycle) for pair in pairs[split]]
        return Predictions(plan, truth, np.concatenate(outputs))

    chosen: dict[str, float | None] = {CONSTANT: None}
    if splits.final is not None:
        chosen[LAST] = 0
        losses = {x: plan.objective.losses(scored("validation", x).report()) for x in rules.cycles}
        chosen |= {SEASON: min(losses, key=losses.__getitem__)} if losses else {}
    names = ["validation", "test"][: 1 + plan.has_test]
    return {
        rule: {split: scored(split, cycle).scores() for split in names}
        for rule, cycle in chosen.items()
    }


class _Baselines:
    def __init__(self, plan: Plan, dataset: Dataset) -> None:
        self._plan, self._targets, self._weights = plan, dataset.target.values, dataset.weights
        if columns := dataset.roles.time:
            clock = TimeAxis.fit(columns, dataset.times)
            self._times = clock.times(columns, dataset.times)
            self._series = _series(dataset, self._times)
            self.cycles = self._cycles(dataset, clock)

    def outputs(self, pair: Pair, cycle: float | None) -> np.ndarray:
        """Predict the held rows as a constant, or from a whole number of `cycle`s before each.

        A cycle of 0 gives the last value.
        """
        train, held = pair
        guess = self._means(train, np.zeros(len(train), int), 1)
        if self._plan.metric == "mae":
            guess = np.median(self._targets[train], keepdims=True)[None]
        guess = guess.repeat(len(held), 0)
        if cycle is None or not len(train := train[np.isfinite(self._times[train])]):
            return guess
        last = self._times[train].max()
        times = np.nan_to_num(self._times[held], nan=last, neginf=last)
        back = np.ceil((times - last) / cycle).clip(1) * cycle if cycle else (times - last).clip(0)
        wanted = times - back
        recalled = self._recall(train, held, wanted, 0 * self._series)
        if self._series.any():
            own = self._recall(train, held, wanted, self._series)
            recalled = np.where(np.isnan(own), recalled, own)
        return recalled + SMOOTHING * (guess - recalled) if self._plan.classes else recalled

    def _recall(
        self, train: np.ndarray, held: np.ndarray, wanted: np.ndarray, series: np.ndarray
    ) -> np.ndarray:
        """Return the mean target of each held row's series, nearest to the wanted time."""
        known = pd.DataFrame({"time": self._times[train], "series": series[train]})
        known["moment"] = known.groupby(["time", "series"]).ngroup()
        asked = pd.DataFrame({"time": wanted, "series": series[held]}).sort_values("time")
        moments = known.drop_duplicates("moment").sort_values("moment")
        found = pd.merge_asof(asked, moments, "time", by="series", direction="nearest")["moment"]
        places, used = pd.factorize(found.set_axis(asked.index).sort_index())
        cells = pd.Index(used).get_indexer(known["moment"])
        means = self._means(train[cells >= 0], cells[cells >= 0], len(used))
        return np.vstack([means, np.full(means.shape[1], np.nan)])[places]

    def _means(self, rows: np.ndarray, cells: np.ndarray, count: int) -> np.ndarray:
        """Return the mean target, or the share of each class, for each cell of the rows."""
        targets, weights, classes = self._targets[rows], self._weights[rows], self._plan.classes
        if classes:
            sums = np.bincount(cells * len(classes) + targets, weights, count * len(classes))
        else:
            sums = np.bincount(cells, weights * targets, count)
        return sums.reshape(count, len(classes) or 1) / np.bincount(cells, weights, count)[:, None]

    def _cycles(self, dataset: Dataset, clock: TimeAxis) -> list[float]:
        """Return the cycles that the earliest training rows cover, with several times in each."""
        columns, times = dataset.roles.time, self._times[dataset.splits.folds[0][0]]
        if len(times := np.unique(times[np.isfinite(times)])) < 2:
            return []
        step = float(np.median(np.diff(times)))
        lengths: Sequence[float] = clock.units[:-1] or [count * step for count in STEPS]
        if dates_in(columns, dataset.times):
            lengths = DAYS
        return [one for one in lengths if 1.5 * step < one <= np.ptp(times) + step]


def _series(dataset: Dataset, times: np.ndarray) -> np.ndarray:
    """Number the series, such as shops, if categories tell apart all rows that share a time."""
    pairs = zip(dataset.schema.columns, dataset.values, strict=True)
    keys = [pd.factorize(cells)[0] for column, cells in pairs if column.kind == "category"]
    for some in [[], *([one] for one in keys), keys]:
        frame = pd.DataFrame(dict(enumerate([times, np.zeros(len(times), int), *some])))
        if not frame.duplicated().any():
            return frame.groupby(list(frame)[1:]).ngroup().to_numpy()
    return np.zeros(len(times), int)

"""Encode a table's rows, and write them to the folder that `PreparedTable` reads."""

import json
import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from trialyard.core import metrics
from trialyard.core.errors import TrialyardError
from trialyard.core.files import atomic_write
from trialyard.data.sheets.cell_text import listed, quoted
from trialyard.models.bundles.manifest import CONSTANT
from trialyard.tables.encoder import Encoder, Features, fit_encoder
from trialyard.tables.ensemble import cross_validate_ensemble
from trialyard.tables.explain.drift import profile_columns
from trialyard.tables.families import family_of
from trialyard.tables.options import Options
from trialyard.tables.prepare.dataset import Dataset, read_dataset
from trialyard.tables.prepare.leakage import follows_time
from trialyard.tables.prepare.splits import Pair, fingerprint_of
from trialyard.tables.prepared import (
    EXAMPLES,
    PreparedTable,
    cross_validate,
    fold_folder,
    write_arrays,
    write_features,
)
from trialyard.tables.schema import PLAN, Plan
from trialyard.tables.scoring import GroundTruth, Predictions, format_score
from trialyard.tables.timeseries import (
    TREND_FILE,
    TimeAxis,
    TimedRows,
    choose_penalty,
    dates_in,
    fit_trend,
)

MAX_EXAMPLES, MIN_EXAMPLES, EXAMPLE_CELLS = 1000, 100, 100_000
EXAMPLE_ROWS_PER_FOLD = 400  # each further fold's models take time to load and to call
WITHOUT_LEAKS_SHARE, MAX_WITHOUT_LEAKS = 0.08, 60  # of the budget, and seconds
TREND = "The trend of {} goes on past the last row, since validation shows that this helps."


def prepare(data: str | Path, folder: Path, options: Options, budget: float = math.inf) -> Plan:
    """Prepare a table in `folder`, which is left alone until the table has passed every check."""
    dataset = read_dataset(data, options, budget)
    schema, splits = dataset.schema, dataset.splits
    trained = splits.trained
    schema.profile = profile_columns(schema.columns, [one.iloc[trained] for one in dataset.values])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / PLAN).unlink(missing_ok=True)  # so that a folder which has one is complete
        if dataset.leaks:
            seconds = min(WITHOUT_LEAKS_SHARE * budget, MAX_WITHOUT_LEAKS)
            dataset.warnings.append(_without_leaks(dataset, folder, options.seed, seconds))
        plan = _write_rows(folder, dataset, options.seed)
        _write_examples(folder, dataset, options.seed)
        _record_for_evaluation(plan, dataset, trained)
        plan.baselines = baseline_scores(plan, dataset)
        plan.constant = plan.baselines.pop(CONSTANT)
        with atomic_write(folder / PLAN) as file:
            file.write(plan.model_dump_json(indent=1).encode())
    except OSError as error:
        raise TrialyardError(f"cannot write to {folder}: {error.strerror}") from None
    return plan


def _record_for_evaluation(plan: Plan, dataset: Dataset, rows: np.ndarray) -> None:
    """Note what `evaluate` needs to compare like with like. The model learns from `rows`."""
    schema, roles = plan.table, dataset.roles
    schema.group, schema.weight, schema.time = roles.group, roles.weight, roles.time
    values = [cells.iloc[rows] for cells in dataset.values]
    plan.fingerprint = fingerprint_of(schema.columns, values, dataset.target.values[rows])


def _write_rows(folder: Path, dataset: Dataset, seed: int) -> Plan:
    """Encode the rows, and write all that a trial reads except the plan."""
    schema, target, splits = dataset.schema, dataset.target, dataset.splits
    if splits.final is None:
        encoder, features = fit_encoder(schema.columns, dataset.values, splits.before_test, seed)
        encoder.save(folder)
        write_features(folder, features)
        has_trend = False
    else:
        encoder, has_trend = write_periods(folder, dataset, seed)
        write_arrays(folder, {"stretches": dataset.stretches})
    arrays = {"targets": target.values, "weights": dataset.weights, "clusters": dataset.clusters}
    arrays |= {f"fold{fold}-train": train for fold, (train, _) in enumerate(splits.models)}
    arrays |= {f"fold{fold}-validation": held for fold, (_, held) in enumerate(splits.folds)}
    write_arrays(folder, arrays | {"test": splits.test})
    said = [TREND.format(quoted(schema.target))] * has_trend
    return Plan(
        dataset=dataset.name,
        table=schema.model_copy(update={"measured": " ".join([schema.measured, *said])}),
        classes=target.classes,
        positive=target.positive,
        rows=len(target.values),
        folds=len(splits.folds),
        has_test=len(splits.test) > 0,
        has_final=splits.final is not None,
        tests_earlier=splits.earlier is not None,
        has_refit=splits.refit is not None,
        has_trend=has_trend,
        is_short_of_time=splits.is_short_of_time,
        numbers=encoder.scales.shape[1],
        sizes=encoder.sizes,
        frequencies=encoder.frequencies,
        has_words=any(one.terms for one in encoder.vocabularies.values()),
        scorer=dataset.scorer,
        seed=seed,
        direction=metrics.direction_of(schema.metric),
        lines=[*dataset.lines, *said],
        warnings=dataset.warnings,
    )


def _without_leaks(dataset: Dataset, folder: Path, seed: int, seconds: float) -> str:
    """Say what the score comes to without the leaks, on the same validation rows."""
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        plan = _write_rows(Path(temporary), drop_leaks(dataset), seed)
        scored = quick_score(table := PreparedTable(Path(temporary), plan), seconds)
        bounds = scored.intervals(scored.spreads(table.stretches())).get(plan.metric, ())
    score = format_score(plan.metric, scored.score())
    ends = [format_score(plan.metric, end) for end in bounds]
    interval = f" ({' to '.join(ends)})" if ends else ""
    return (
        f"Without {listed(dataset.leaks)}, a few quick models have a validation {plan.metric} of "
        f"{score}{interval}."
    )


def _write_examples(folder: Path, dataset: Dataset, seed: int) -> None:
    """Write some validation rows of the last folds, which with --time are the latest."""
    fold_of = np.full(len(dataset.weights), -1)
    for fold, (_, validation) in reversed(list(enumerate(dataset.splits.folds))):
        if np.count_nonzero(fold_of >= 0) < EXAMPLE_ROWS_PER_FOLD:
            fold_of[validation] = fold
    count = int(np.clip(EXAMPLE_CELLS // len(dataset.values), MIN_EXAMPLES, MAX_EXAMPLES))
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(fold_of >= 0))[:count]
    examples = {
        "folds": fold_of[rows].tolist(),
        "actual": dataset.target.values[rows].tolist(),
        "weights": dataset.weights[rows].tolist(),
        "clusters": dataset.clusters[rows].tolist(),
        "values": [cells.iloc[rows].tolist() for cells in dataset.values],
    }
    with atomic_write(folder / EXAMPLES) as file:
        file.write(json.dumps(examples).encode())


# Encodes a table whose splits go forward in time.
#
# Each model gets an encoder and a trend of its own training rows. Its later rows then pass
# just what new rows will pass through in the model that is exported.

MAX_TREND_ROWS, MAX_TREND_INPUTS = 5_000, 300  # that a trend is fitted on


def write_periods(folder: Path, dataset: Dataset, seed: int) -> tuple[Encoder, bool]:
    """Write a folder for each model. Return the last one's encoder, and whether trends go on."""
    columns, pairs = dataset.schema.columns, dataset.splits.models
    clock = _time_axis(dataset)
    times = clock.times(columns, dataset.values) if clock else np.zeros(0)
    samples = []
    for fold, (train, held) in enumerate(pairs):
        rows, own = np.r_[train, held], fold_folder(folder, fold)
        values = [cells.iloc[rows].reset_index(drop=True) for cells in dataset.values]
        encoder, features = fit_encoder(columns, values, np.arange(len(train)), seed)
        own.mkdir(exist_ok=True)
        (own / TREND_FILE).unlink(missing_ok=True)
        encoder.save(own)
        write_features(own, features)
        if clock:
            samples.append(_trend_samples(dataset, times, features, rows, len(train)))
    penalty = clock and choose_penalty(clock, samples[: len(dataset.splits.folds)])
    if not clock or not penalty:
        return encoder, False
    for fold, (pair, (sample, _)) in enumerate(zip(pairs, samples, strict=True)):
        trend, own = fit_trend(clock, sample, penalty), fold_folder(folder, fold)
        write_arrays(own, {"trend": trend.at(times[np.concatenate(pair)])})
        with atomic_write(own / TREND_FILE) as file:
            file.write(trend.model_dump_json().encode())
    return encoder, True


def _time_axis(dataset: Dataset) -> TimeAxis | None:
    """Return a trend's axis, if the target is an amount and the time is among the features."""
    numeric = {column.name for column in dataset.schema.columns if column.has_numbers}
    if dataset.target.classes or not numeric >= {part.name for part in dataset.roles.time}:
        return None
    return TimeAxis.fit(dataset.roles.time, dataset.times)


def _trend_samples(
    dataset: Dataset, times: np.ndarray, features: Features, rows: np.ndarray, trained: int
) -> tuple[TimedRows, TimedRows]:
    """Sample the first `trained` of the `rows`, whose `features` these are, and the others."""
    timed = np.flatnonzero(~np.isnan(times[rows]))
    early, late = timed[timed < trained], timed[timed >= trained]
    early, late = (
        early[:MAX_TREND_ROWS],
        late[:: 1 + len(late) // MAX_TREND_ROWS],
    )  # training is shuffled
    inputs = [
        features[some].dense("plain")[:, :MAX_TREND_INPUTS].astype(float) for some in (early, late)
    ]
    is_clock = np.array([follows_time(one, times[rows[early]]) for one in inputs[0].T])
    targets = dataset.schema.transform_targets(dataset.target.values)
    train, later = (
        TimedRows(times[some], matrix, targets[some], dataset.weights[some], is_clock)
        for some, matrix in zip((rows[early], rows[late]), inputs, strict=True)
    )
    return train, later


# Scores quick models without the columns that look like leaks.

QUICK = ("linear", "words", {"_name": "boosted", "trees": 300, "learning_rate": 0.1})


def drop_leaks(dataset: Dataset) -> Dataset:
    """Leave out the leaks. If they are all that there is, one column stays, but blank."""
    pairs = list(zip(dataset.schema.columns, dataset.values, strict=True))
    kept = [(column, cells) for column, cells in pairs if column.name not in dataset.leaks]
    if not kept:
        column, cells = pairs[0]
        kept = [(column.model_copy(update={"kind": "number"}), cells.isna() * np.nan)]
    columns, values = map(list, zip(*kept, strict=True))
    schema = dataset.schema.model_copy(update={"columns": columns})
    splits = replace(dataset.splits, refit=None)  # only validation rows are scored
    return replace(dataset, schema=schema, values=values, splits=splits, leaks=[])


def quick_score(table: PreparedTable, seconds: float) -> Predictions:
    """Validate an ensemble of a few models that need no search."""
    end, outputs = time.monotonic() + seconds, []
    with threadpool_limits(1):
        for model in (one for one in QUICK if one != "words" or table.plan.has_words):
            share = 1 if model == QUICK[-1] else 0.3
            fitted = cross_validate(family_of(model), table, share * (end - time.monotonic()))
            outputs.append(fitted.outputs)
        return cross_validate_ensemble(table, np.stack(outputs), [])


# Simple rules that a model should beat: a constant, and in time the last value and the seas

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
        known = self._targets[train], len(self._plan.classes), self._weights[train]
        guess = metrics.constant_guess(self._plan.metric, *known)[None].repeat(len(held), 0)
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

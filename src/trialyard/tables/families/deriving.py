"""Choose and fit the features that a fold's model derives. Only its training rows are seen."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import lightgbm
import numpy as np

from trialyard.tables.derived import OPERATIONS, Derivation, calculate, keys_of
from trialyard.tables.explain.drift import COMMON
from trialyard.tables.families.base import Family, FitJob, Rows

SCREENED_ROWS, SCREENING_TREES = 3000, 60
ROWS_TO_DROP_BY = 10_000  # a number that is dropped is lost, so that takes more care
MAX_COMBINED = 12  # numbers, of which each two give candidates
MAX_RIVALS = 30  # columns, which the candidates must add to
MAX_UNIT_RATIO = 20  # of two numbers that may be added
MAX_PAIRED, MAX_ENCODED = 5, 12  # categories
MIN_ENCODED_SIZE = 10  # codes; with fewer, a model needs no help
MAX_OUTPUTS = 4  # classes, whose shares are encoded
INNER_FOLDS, PRIOR_ROWS = 5, 10


def derive(family: Family, train: Rows, job: FitJob, scales: np.ndarray) -> tuple[Derivation, Rows]:
    """Fit the derivation that a family asks for, and return it with the transformed rows."""
    features = train.features
    width = features.numbers.shape[1]
    drops = 0 < family.best_numbers < width
    sample = train[: ROWS_TO_DROP_BY if drops else SCREENED_ROWS]
    order = _by_gain(sample.features.with_codes(), sample, job, len(features.sizes))
    numbers, categories = order[order < width], order[order >= width] - width
    formulas = _formulas(train[:SCREENED_ROWS], job, scales, order, family.formulas)
    pairs = _pairs(categories.tolist() * family.target_encoding, features.sizes)
    keys, means, encoded = _target_encoding(keys_of(features, pairs), train, job)
    derived = np.hstack([calculate(features, scales, formulas), encoded])
    derivation = Derivation(
        kept=numbers[: family.best_numbers] if drops else np.arange(width),
        scales=scales,
        formulas=formulas,
        pairs=pairs,
        keys=keys,
        means=means,
        spreads=np.array([_spread(one) for one in derived[:SCREENED_ROWS].T]).reshape(-1, 2).T,
    )
    return derivation, replace(train, features=derivation.join(features, derived))


def _by_gain(inputs: np.ndarray, rows: Rows, job: FitJob, categories: int = 0) -> np.ndarray:
    """Order the columns by their use to a few boosted trees. The last ones may be categories."""
    width, outputs = inputs.shape[1], job.classes if job.classes > 2 else 1
    settings = {
        "objective": "multiclass" if outputs > 1 else "binary" if job.classes else "l2",
        "num_class": outputs,
        "learning_rate": 0.2,
        "num_leaves": 12,
        "min_data_in_leaf": min(10, 1 + len(rows) // 10),
        "feature_fraction": max(min(1, 30 / width), 0.25),
        "lambda_l2": 1,
        "max_bin": 31,
        "bin_construct_sample_cnt": 1000,
        "force_col_wise": True,
        "num_threads": 1,
        "seed": job.seed,
        "verbose": -1,
    }
    codes = list(range(width - categories, width))
    dataset = lightgbm.Dataset(inputs, rows.targets, weight=rows.weights, categorical_feature=codes)
    booster = lightgbm.train(
        settings, dataset, max(SCREENING_TREES // outputs, 3), keep_training_booster=True
    )
    # By the gain alone, the first trees would decide all.
    uses = booster.feature_importance("gain") * booster.feature_importance("split")
    return np.argsort(-uses, kind="stable")


def _formulas(
    sample: Rows, job: FitJob, scales: np.ndarray, order: np.ndarray, count: int
) -> np.ndarray:
    """Choose among the differences, sums, products and ratios of the most useful numbers."""
    numbers, units = sample.features.numbers, scales[1]
    best = order[order < len(units)][: MAX_RIVALS if count else 0]
    useful = [at for at in best if len(np.unique(numbers[:, at])) > 2][:MAX_COMBINED]
    candidates = [
        (place, first, second)
        for first, second in combinations(useful, 2)
        for place, operation in enumerate(OPERATIONS)
        if operation in (np.multiply, np.divide)
        or 1 / MAX_UNIT_RATIO < units[first] / units[second] < MAX_UNIT_RATIO
    ]
    formulas = np.array(candidates, int).reshape(-1, 3)
    if len(formulas) <= count:
        return formulas
    rivals = sample.features.with_codes()[:, order[:MAX_RIVALS]]
    inputs = np.hstack([calculate(sample.features, scales, formulas), rivals])
    ranked = _by_gain(inputs, sample, job)
    return formulas[ranked[ranked < len(formulas)][:count]]


def _pairs(categories: list[int], sizes: Sequence[int]) -> np.ndarray:
    """Choose what to encode: the large categories alone, and the most useful ones in pairs."""
    singles = [(at, at) for at in categories if sizes[at] >= MIN_ENCODED_SIZE][:MAX_ENCODED]
    return np.array([*singles, *combinations(categories[:MAX_PAIRED], 2)], int).reshape(-1, 2)


def _target_encoding(
    keys: np.ndarray, rows: Rows, job: FitJob
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the common keys, their shrunken mean targets, and the rows' own encoding.

    That is out of fold: a model that saw a row's target in its features would trust them too much.
    """
    distinct, places, counts = np.unique(keys.ravel(), return_inverse=True, return_counts=True)
    places = places.reshape(keys.shape)
    inner = np.random.default_rng(0).integers(INNER_FOLDS, size=len(rows))
    cells, size = places * INNER_FOLDS + inner[:, None], len(distinct) * INNER_FOLDS
    columns = rows.weights, *(_centred_targets(rows, job).T * rows.weights)
    sums = np.stack([np.bincount(cells.ravel(), x.repeat(keys.shape[1]), size) for x in columns], 1)
    totals = sums.reshape(len(distinct), INNER_FOLDS, len(columns)).sum(1)
    others, is_common = totals[places] - sums[cells], counts >= COMMON  # a rare mean is a row's own
    encoded = others[..., 1:] / (others[..., :1] + PRIOR_ROWS) * is_common[places, None]
    means = np.pad((totals[:, 1:] / (totals[:, :1] + PRIOR_ROWS))[is_common], [(0, 1), (0, 0)])
    return distinct[is_common], means.astype(np.float32), encoded.reshape(len(rows), -1)


def _centred_targets(rows: Rows, job: FitJob) -> np.ndarray:
    """Return the amount, or a flag for each of the commonest classes, less its mean."""
    targets = rows.targets[:, None]
    if job.classes:
        common = np.argsort(-np.bincount(rows.targets), kind="stable")
        targets = targets == common[: min(job.classes - 1, MAX_OUTPUTS)]
    return targets - np.average(targets, 0, rows.weights)


def _spread(values: np.ndarray) -> tuple[float, float]:
    """Return a centre and a deviation that a few huge ratios do not decide."""
    if not len(values := values[~np.isnan(values)]):
        return 0, 1
    low, centre, high = np.quantile(values, [0.03, 0.5, 0.97])
    return centre, (high - low) / 4 or values.std() or 1

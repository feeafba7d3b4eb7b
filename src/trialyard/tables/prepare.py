"""`prepare`: from a table to encoded rows in a folder, and a summary of what it holds."""

import json
import math
from pathlib import Path

import numpy as np

from trialyard import metrics
from trialyard.errors import TrialyardError
from trialyard.files import atomic_write
from trialyard.tables.dataset import Dataset, read_dataset
from trialyard.tables.encoder import fit_encoder
from trialyard.tables.features import Features
from trialyard.tables.options import Options
from trialyard.tables.prepared import EXAMPLES, PreparedTable
from trialyard.tables.profile import profile
from trialyard.tables.row_hashes import fingerprint_of
from trialyard.tables.schema import PLAN, Plan
from trialyard.tables.scoring import Scored

MOST_EXAMPLES, FEWEST_EXAMPLES, EXAMPLE_CELLS = 1000, 100, 100_000
EXAMPLE_ROWS_A_FOLD = 400  # each further fold's models take time to load and to call


def prepare(data: str | Path, folder: Path, options: Options, budget: float = math.inf) -> Plan:
    """Nothing is written to `folder` until the table has passed every check."""
    dataset = read_dataset(data, options, budget)
    schema, target, splits = dataset.schema, dataset.target, dataset.splits
    trained = np.unique(np.concatenate(splits.folds[0])) if splits.final is None else splits.final
    schema.profile = profile(schema.columns, [one.iloc[trained] for one in dataset.values])
    encoder, features = fit_encoder(schema.columns, dataset.values, trained, options.seed)
    plan = Plan(
        dataset=dataset.name,
        table=schema,
        classes=target.classes,
        positive=target.positive,
        rows=len(target.values),
        folds=len(splits.folds),
        has_test=len(splits.test) > 0,
        has_final=splits.final is not None,
        sizes=encoder.sizes,
        frequencies=encoder.frequencies,
        has_words=features.words.shape[1] > 0,
        seed=options.seed,
        direction=metrics.direction_of(schema.metric),
        lines=dataset.lines,
        warnings=dataset.warnings,
    )
    _record_for_evaluation(
        plan, dataset, is_test_learnt=bool(dataset.roles.time and not options.test)
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / PLAN).unlink(missing_ok=True)  # so that a folder which has one is complete
        encoder.save(folder)
        _write_arrays(folder, dataset, features)
        _write_examples(folder, dataset, options.seed)
        plan.constant = _constant_scores(PreparedTable(folder, plan), dataset, trained)
        with atomic_write(folder / PLAN) as file:
            file.write(plan.model_dump_json(indent=1).encode())
    except OSError as error:
        raise TrialyardError(f"cannot write to {folder}: {error.strerror}") from None
    return plan


def _record_for_evaluation(plan: Plan, dataset: Dataset, is_test_learnt: bool) -> None:
    """Note what `evaluate` needs to compare like with like."""
    schema, roles = plan.table, dataset.roles
    schema.group, schema.weight, schema.time = roles.group, roles.weight, roles.time
    rows = np.arange(len(dataset.weights))
    rows = rows if is_test_learnt else np.delete(rows, dataset.splits.test)
    values = [cells.iloc[rows] for cells in dataset.values]
    plan.fingerprint = fingerprint_of(schema.columns, values, dataset.target.values[rows])


def _write_arrays(folder: Path, dataset: Dataset, features: Features) -> None:
    splits = dataset.splits
    arrays = {name: getattr(features, name) for name in ("numbers", "ranks", "codes")}
    for part in ("data", "indices", "indptr", "shape"):
        arrays[f"words-{part}"] = getattr(features.words, part)
    arrays |= {"targets": dataset.target.values, "weights": dataset.weights}
    arrays |= {"clusters": dataset.clusters, "test": splits.test}
    for fold, (train, validation) in enumerate(splits.folds):
        arrays |= {f"fold{fold}-train": train, f"fold{fold}-validation": validation}
    if splits.final is not None:
        arrays[f"fold{len(splits.folds)}-train"] = splits.final
    for name, array in arrays.items():
        with atomic_write(folder / f"{name}.npy") as file:
            np.save(file, array)


def _write_examples(folder: Path, dataset: Dataset, seed: int) -> None:
    """From the last folds, which with --time are the latest."""
    fold_of = np.full(len(dataset.weights), -1)
    for fold, (_, validation) in reversed(list(enumerate(dataset.splits.folds))):
        if np.count_nonzero(fold_of >= 0) < EXAMPLE_ROWS_A_FOLD:
            fold_of[validation] = fold
    count = int(np.clip(EXAMPLE_CELLS // len(dataset.values), FEWEST_EXAMPLES, MOST_EXAMPLES))
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(fold_of >= 0))[:count]
    examples = {
        "folds": fold_of[rows].tolist(),
        "actual": dataset.target.values[rows].tolist(),
        "weights": dataset.weights[rows].tolist(),
        "values": [cells.iloc[rows].tolist() for cells in dataset.values],
    }
    with atomic_write(folder / EXAMPLES) as file:
        file.write(json.dumps(examples).encode())


def _constant_scores(
    table: PreparedTable, dataset: Dataset, trained: np.ndarray
) -> dict[str, dict[str, float]]:
    plan, targets, weights = table.plan, dataset.target.values[trained], dataset.weights[trained]
    if plan.classes:
        guess = np.bincount(targets, weights, len(plan.classes)) / weights.sum()
    else:
        guess = np.median(targets) if plan.metric == "mae" else np.average(targets, 0, weights)
    samples = {split: table.sample(split) for split in ["validation", "test"][: 1 + plan.has_test]}
    return {
        split: Scored(plan, sample, np.tile(guess, (len(sample.actual), 1))).scores()
        for split, sample in samples.items()
    }

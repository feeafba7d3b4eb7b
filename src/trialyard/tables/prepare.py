"""`prepare`: from a table to encoded rows in a folder, and a summary of what it holds."""

import json
import math
import tempfile
from pathlib import Path

import numpy as np

from trialyard.core import metrics
from trialyard.core.errors import TrialyardError
from trialyard.core.files import atomic_write
from trialyard.data.sheets.cell_text import listed, quoted
from trialyard.models.bundles.manifest import CONSTANT
from trialyard.tables.baselines import baseline_scores
from trialyard.tables.dataset import Dataset, read_dataset
from trialyard.tables.encoder import fit_encoder
from trialyard.tables.options import Options
from trialyard.tables.periods import write_periods
from trialyard.tables.prepared import EXAMPLES, PreparedTable, write_arrays, write_features
from trialyard.tables.profile import profile
from trialyard.tables.row_hashes import fingerprint_of
from trialyard.tables.schema import PLAN, Plan
from trialyard.tables.scoring import shown_score
from trialyard.tables.without_leaks import honest_part, quick_score

MOST_EXAMPLES, FEWEST_EXAMPLES, EXAMPLE_CELLS = 1000, 100, 100_000
EXAMPLE_ROWS_A_FOLD = 400  # each further fold's models take time to load and to call
WITHOUT_LEAKS_SHARE, MOST_WITHOUT_LEAKS = 0.08, 60  # of the budget, and seconds
TREND = "The trend of {} goes on past the last row, since validation shows that this helps."


def prepare(data: str | Path, folder: Path, options: Options, budget: float = math.inf) -> Plan:
    """Nothing is written to `folder` until the table has passed every check."""
    dataset = read_dataset(data, options, budget)
    schema, splits = dataset.schema, dataset.splits
    trained = splits.before_test if splits.final is None else splits.final
    schema.profile = profile(schema.columns, [one.iloc[trained] for one in dataset.values])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / PLAN).unlink(missing_ok=True)  # so that a folder which has one is complete
        if dataset.leaks:
            seconds = min(WITHOUT_LEAKS_SHARE * budget, MOST_WITHOUT_LEAKS)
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
        has_trend=has_trend,
        sizes=encoder.sizes,
        frequencies=encoder.frequencies,
        has_words=any(one.terms for one in encoder.vocabularies.values()),
        seed=seed,
        direction=metrics.direction_of(schema.metric),
        lines=[*dataset.lines, *said],
        warnings=dataset.warnings,
    )


def _without_leaks(dataset: Dataset, folder: Path, seed: int, seconds: float) -> str:
    """Say what the score comes to without the leaks, on the same validation rows."""
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        plan = _write_rows(Path(temporary), honest_part(dataset), seed)
        scored = quick_score(table := PreparedTable(Path(temporary), plan), seconds)
        bounds = scored.intervals(scored.spreads(table.stretches())).get(plan.metric, ())
    score = shown_score(plan.metric, scored.score())
    ends = [shown_score(plan.metric, end) for end in bounds]
    interval = f" ({' to '.join(ends)})" if ends else ""
    return (
        f"Without {listed(dataset.leaks)}, a few quick models have a validation {plan.metric} of "
        f"{score}{interval}."
    )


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
        "clusters": dataset.clusters[rows].tolist(),
        "values": [cells.iloc[rows].tolist() for cells in dataset.values],
    }
    with atomic_write(folder / EXAMPLES) as file:
        file.write(json.dumps(examples).encode())

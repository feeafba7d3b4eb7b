"""Scores quick models without the columns that look like leaks."""

import time
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from trialyard.tables.dataset import Dataset
from trialyard.tables.ensemble import cross_fitted
from trialyard.tables.families import family_of
from trialyard.tables.fitting import cross_validate
from trialyard.tables.prepared import PreparedTable
from trialyard.tables.scoring import Scored

QUICK = ("linear", "words", {"_name": "boosted", "trees": 300, "learning_rate": 0.1})


def honest_part(dataset: Dataset) -> Dataset:
    """Leave out the leaks. If they are all that there is, one column stays, but blank."""
    pairs = list(zip(dataset.schema.columns, dataset.values, strict=True))
    kept = [(column, cells) for column, cells in pairs if column.name not in dataset.leaks]
    if not kept:
        column, cells = pairs[0]
        kept = [(column.model_copy(update={"kind": "number"}), cells.isna() * np.nan)]
    columns, values = map(list, zip(*kept, strict=True))
    schema = dataset.schema.model_copy(update={"columns": columns})
    return replace(dataset, schema=schema, values=values, leaks=[])


def quick_score(table: PreparedTable, seconds: float) -> Scored:
    """Validate an ensemble of a few models that need no search."""
    end, outputs = time.monotonic() + seconds, []
    with threadpool_limits(1):
        for model in (one for one in QUICK if one != "words" or table.plan.has_words):
            share = 1 if model == QUICK[-1] else 0.3
            fitted = cross_validate(family_of(model), table, share * (end - time.monotonic()))
            outputs.append(fitted.outputs)
        return cross_fitted(table, np.stack(outputs), [])

"""What a search found, from its bundle, as the tables that a fitted estimator shows."""

import copy

import numpy as np
import pandas as pd

from trialyard.models.bundles.diagnostics import Importance
from trialyard.models.bundles.manifest import CONSTANT, Manifest
from trialyard.tables.schema import Schema


def validation_scores(manifest: Manifest) -> pd.DataFrame:
    """Return a row for each metric, the search's own first, with NaN for what is not recorded."""
    scores, intervals = manifest.scores["validation"], manifest.intervals.get("validation", {})
    guesses = manifest.baselines.get(CONSTANT, {}).get("validation", {})
    names = sorted(scores, key=lambda name: name != manifest.tuned_metric)
    rows = [(scores[x], *intervals.get(x, (None, None)), guesses.get(x)) for x in names]
    columns = ["score", "low", "high", "constant_guess"]
    return pd.DataFrame(rows, pd.Index(names, name="metric"), columns, dtype=float)


def members(manifest: Manifest, schema: Schema) -> pd.DataFrame:
    """Return a row for each member of the ensemble, the heaviest first."""
    rows = []
    for member in sorted(schema.members, key=lambda member: -member.weight):
        chosen = manifest.parameters
        if len(schema.members) > 1:
            chosen = chosen.get(member.file.partition(".")[0], {})
        settings = chosen.get("model")
        settings = copy.deepcopy(settings) if isinstance(settings, dict) else {}
        settings.pop("_name", None)
        rows.append((member.family, member.weight, settings))
    return pd.DataFrame(rows, columns=["family", "weight", "parameters"])


def importances(measured: Importance | None, schema: Schema, names: list[str]) -> pd.DataFrame:
    """Return a row for each of `names`, with 0 if it is not used and NaN if it is not measured."""
    found = {column.name: (np.nan,) * 3 for column in schema.columns}
    for one in measured.columns if measured else ():
        found[str(one.column)] = one.value, one.low, one.high
    rows = [found.get(name, (0, 0, 0)) for name in names]
    return pd.DataFrame(rows, names, ["importance", "low", "high"], dtype=float)


def importance_shares(measured: Importance | None, schema: Schema, names: list[str]) -> np.ndarray:
    """Return shares that sum to 1, unless no column matters.

    Columns that were only shuffled together divide their joint importance evenly.
    """
    if not measured:
        raise AttributeError(
            "this estimator has no feature_importances_: its fit had too little time or too few "
            "rows to measure them, or was made by a release that did not"
        )
    rises = importances(measured, schema, names)["importance"]
    together = measured.others.value / max(rises.isna().sum(), 1) if measured.others else 0
    shares = rises.fillna(together).clip(lower=0).to_numpy()
    return shares / (shares.sum() or 1)

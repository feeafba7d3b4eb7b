"""What the page says of a model and of its errors, from its bundle's files. No model is loaded."""

import math
import shlex
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trialyard.core import metrics
from trialyard.core.errors import InputError
from trialyard.core.files import MODEL_FOLDER
from trialyard.core.text import assignments, counted
from trialyard.models.bundles.diagnostics import (
    Confusion,
    ImageMistake,
    Importance,
    read_diagnostics,
    read_insights,
    read_mistakes,
)
from trialyard.models.bundles.folder import Exported
from trialyard.models.bundles.manifest import CONSTANT, Intervals, Manifest, Scores, read_manifest
from trialyard.results.experiment import Experiment
from trialyard.results.records import TrialRecord, flattened
from trialyard.tables.measures import describe_costs
from trialyard.tables.schema import Member, Schema

MOST_BARS = 15
FIFTHS = ("lowest fifth", "second fifth", "middle fifth", "fourth fifth", "highest fifth")


def describe_bundle(
    bundle: Exported, experiment: Experiment, best: TrialRecord | None
) -> dict[str, Any]:
    """Return what the page's template shows of the model that a search exported."""
    manifest, insights = bundle.manifest, read_insights(bundle.files)
    try:
        schema = Schema.model_validate(manifest.table)
    except ValidationError:  # a network has none
        schema = None
    members = _members(manifest, schema, experiment)
    scores, metric = _by_metric(manifest.scores, manifest.intervals), manifest.tuned_metric
    meanings = metrics.MEANINGS
    if manifest.classes and manifest.scored_by == "trialyard" and "loss" in scores:  # a network's
        metric = "loss" if metric == "log-loss" else metric
        meanings = meanings | {"loss": meanings["log-loss"]}
    baselines = {name: _by_metric(some, {}) for name, some in manifest.baselines.items()}
    labels, coverage = [*map(str, manifest.classes)], schema.coverage if schema else {}
    return {
        "folder": shlex.quote(str(bundle.folder)),
        "manifest": manifest,
        "schema": schema,
        "members": members,
        "part_of_best": _part_of(best, members),
        "scores": scores,
        "baselines": baselines,
        "constant": baselines.get(CONSTANT),
        "meanings": meanings,
        "metric": metric if metric in scores else next(iter(scores), None),
        "insights": insights,
        "importance": insights and insights.importance and _bars(insights.importance),
        "prices": schema and schema.costs and describe_costs(schema.costs, labels),
        "coverage": {split: coverage_rows(one) for split, one in coverage.items()},
    }


def rounded(value: float, digits: int = 3) -> str:
    """Format a number with at least so many digits, and an exponent only if that is far shorter."""
    if not value or not 1e-5 <= abs(value) < 1e12:
        return f"{value:.{digits}g}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def coverage_rows(coverage: Any) -> list[list[str]]:
    """Return a `Coverage` as the rows of a table, of which the first has the headings."""
    parts = zip(FIFTHS, coverage.fifths, coverage.widths, strict=False)  # few rows have no fifths
    rows = [("all", coverage.share, coverage.width), *parts]
    cells = [[name, f"{share:.1%}", rounded(width, 4)] for name, share, width in rows]
    return [["predictions", "coverage", "median width"], *cells]


def _by_metric(by_split: Scores, intervals: Intervals) -> dict[str, dict[str, dict[str, Any]]]:
    """Arrange the scores and their intervals by metric, and then by split."""
    scores: dict[str, dict[str, dict[str, Any]]] = {}
    for split, some in sorted(by_split.items()):
        for metric, value in some.items():
            if value is not None:
                interval = intervals.get(split, {}).get(metric)
                scores.setdefault(metric, {})[split] = {"value": value, "interval": interval}
    return scores


def _members(
    manifest: Manifest, schema: Schema | None, experiment: Experiment
) -> list[dict[str, Any]]:
    name, number = str(manifest.network.get("name", "network")), None
    if manifest.trial:
        number = manifest.trial.number
    members = schema.members if schema else [Member(file="", family=name, weight=1, trial=number)]
    trials = {trial.number: trial for trial in experiment.trials}
    rows = []
    for member in sorted(members, key=lambda member: -member.weight):
        trial = None if member.trial is None else trials.get(member.trial)
        settings = {
            name.removeprefix("model."): value
            for name, value in flattened(trial.parameters if trial else {}).items()
            if value != member.family
        }
        rows.append(
            {
                **member.model_dump(include={"family", "weight", "trial"}),
                "score": trial.score if trial else None,
                "settings": assignments(settings),
            }
        )
    return rows


def _part_of(best: TrialRecord | None, members: list[dict[str, Any]]) -> str:
    shares = [one["weight"] for one in members if best and one["trial"] == best.number]
    if not shares:
        return "It is no part of the exported model."
    if len(members) == 1:
        return "It trained the exported model."
    return f"It has {sum(shares):.0%} of the weight in the exported model."


def _bars(importance: Importance) -> dict[str, Any]:
    """Return each bar's ends, and its interval's, as shares of the chart's width."""
    shown, hidden = importance.columns[:MOST_BARS], importance.columns[MOST_BARS:]
    shown += [importance.others] if importance.others else []
    left, right = min(0, *(one.low for one in shown)), max(0, *(one.high for one in shown))

    def span(*ends: float) -> str:
        start, end = sorted((at - left) / (right - left or 1) for at in ends)
        return f"left: {start:.2%}; width: {end - start:.2%}"

    def figure(value: float) -> str:
        """Round all to the same decimal place, so that a tiny one looks tiny."""
        if not 1e-5 <= right - left < 1e12:
            return rounded(value, 2)
        return f"{value:z,.{max(0, 2 - math.floor(math.log10(right - left)))}f}"

    rows = sorted({one.rows for one in shown})
    return {
        "bars": [(one, span(0, one.value), span(one.low, one.high)) for one in shown],
        "hidden": hidden,
        "figure": figure,
        "rows": f"{rows[0]:,} to " * (len(rows) > 1) + counted(rows[-1], "held-out row"),
        "shuffles": max(one.shuffles for one in shown),
    }


MOST_CLASSES = 20  # in a matrix that can still be read
MOST_MISTAKES = 6


def manifest_of(trial: TrialRecord) -> Manifest | None:
    """Return the manifest of the model that a trial saved, if it saved one."""
    try:
        return read_manifest(trial.folder / MODEL_FOLDER, verify=False)
    except InputError:
        return None


def mistakes_of(
    experiment: Experiment, bundle: Exported | None, best: TrialRecord | None
) -> list[ImageMistake]:
    """Return the pictured mistakes of the exported network's trial, or else of the best."""
    if bundle and (origin := bundle.manifest.trial):
        best = next((trial for trial in experiment.trials if trial.id == origin.id), None)
    return read_mistakes(best.folder) if best else []


def errors_of(folder: Path | None) -> dict[str, Any]:
    """Return the `confusion` or the `residuals` of a bundle, or of a trial's model."""
    found = read_diagnostics(folder) if folder else None
    if isinstance(found, Confusion):
        return {"confusion": confusion_of(found)}
    if not found or not found.actual:
        return {}
    residuals = [
        actual - guess for actual, guess in zip(found.actual, found.predicted, strict=True)
    ]
    sizes = sorted(map(abs, residuals))
    return {
        "residuals": {
            "predicted": found.predicted,
            "residuals": residuals,
            "rmse": math.hypot(*residuals) / math.sqrt(len(residuals)),
            "mae": sum(sizes) / len(sizes),
            "median": sizes[math.ceil(0.5 * len(sizes)) - 1],
            "ninetieth": sizes[math.ceil(0.9 * len(sizes)) - 1],
        }
    }


def confusion_of(found: Confusion) -> dict[str, Any]:
    """Summarize a confusion matrix. Of many classes, it keeps those mistaken most often."""
    counts, names, indices = found.counts, found.classes, range(len(found.classes))
    shown = sorted(sorted(indices, key=lambda i: counts[i][i] - sum(counts[i]))[:MOST_CLASSES])
    mistakes = [(counts[i][j], names[i], names[j]) for i in indices for j in indices if i != j]
    mistakes.sort(key=lambda mistake: -mistake[0])
    return {
        "classes": [names[i] for i in shown],
        "rows": [([counts[i][j] for j in shown], sum(counts[i])) for i in shown],
        "chosen": [sum(row[i] for row in counts) for i in shown],
        "all_classes": len(names),
        "correct": sum(counts[i][i] for i in indices),
        "total": sum(map(sum, counts)),
        "mistakes": [mistake for mistake in mistakes[:MOST_MISTAKES] if mistake[0]],
    }

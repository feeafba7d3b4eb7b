"""What the page says of the model that a search exported."""

import math
import shlex
from typing import Any

from pydantic import ValidationError

from trialyard.core import metrics
from trialyard.core.text import assignments, counted
from trialyard.models.bundles.diagnostics import Importance, read_insights
from trialyard.models.bundles.folder import Exported
from trialyard.models.bundles.manifest import CONSTANT, Intervals, Manifest, Scores
from trialyard.results.experiment import Experiment
from trialyard.results.records import TrialRecord, flattened
from trialyard.tables.schema import Member, Schema

MOST_BARS = 15


def describe_bundle(
    bundle: Exported, experiment: Experiment, best: TrialRecord | None
) -> dict[str, Any]:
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
    }


def rounded(value: float, digits: int = 3) -> str:
    """With at least so many significant digits, and an exponent only where it is far shorter."""
    if not value or not 1e-5 <= abs(value) < 1e12:
        return f"{value:.{digits}g}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def _by_metric(by_split: Scores, intervals: Intervals) -> dict[str, dict[str, dict[str, Any]]]:
    """By metric, and then by split."""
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
    """Each bar's ends, and its interval's, as shares of the chart's width."""
    shown, hidden = importance.columns[:MOST_BARS], importance.columns[MOST_BARS:]
    shown += [importance.others] if importance.others else []
    left, right = min(0, *(one.low for one in shown)), max(0, *(one.high for one in shown))

    def span(*ends: float) -> str:
        start, end = sorted((at - left) / (right - left or 1) for at in ends)
        return f"left: {start:.2%}; width: {end - start:.2%}"

    def figure(value: float) -> str:
        """All to the same decimal place, so that a tiny one looks tiny."""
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

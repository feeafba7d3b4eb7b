"""The scores that a bundle recorded at training, as far as new ones may be set against them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trialyard.core import metrics
from trialyard.core.objective import Objective
from trialyard.data.sheets.cell_text import quoted
from trialyard.models.bundles.manifest import Manifest
from trialyard.serving.evaluation.labelled import Labelled
from trialyard.tables.schema import Schema

Interval = tuple[float, float]


@dataclass
class Recorded:
    manifest: Manifest
    splits: Sequence[str]  # those that were scored as the new data is
    threshold: float | None  # the user's, which training's decisions did not have

    def scores(self, metric: str) -> dict[str, float]:
        """By split."""
        if self.threshold is not None and metric in metrics.OF_DECISIONS:
            return {}
        found = {split: self._score(split, metric) for split in self.splits}
        return {split: value for split, value in found.items() if value is not None}

    def intervals(self, metric: str) -> dict[str, Interval]:
        """By split."""
        stored = self.manifest.intervals
        found = {x: stored.get(x, {}).get(self._name(x, metric)) for x in self.scores(metric)}
        return {split: interval for split, interval in found.items() if interval}

    def interval(self, metric: str) -> Interval | None:
        """That of the test score, or if there is none, of validation's."""
        return self.intervals(metric).get("test" if "test" in self.scores(metric) else "validation")

    def is_worse(self, metric: str, interval: Interval | None) -> bool:
        """Whether the whole interval is worse than the whole recorded one, so never without one."""
        if not interval or not (before := self.interval(metric)):
            return False
        losses = Objective.to(metrics.direction_of(metric)).losses
        return min(map(losses, interval)) > max(map(losses, before))

    def _name(self, split: str, metric: str) -> str:
        """A network's scores have other names. What a script calls its loss may be anything."""
        is_own = self.manifest.scored_by == "trialyard"
        is_renamed = metric == "log-loss" and is_own and metric not in self.manifest.scores[split]
        return "loss" if is_renamed else metric

    def _score(self, split: str, metric: str) -> float | None:
        scores = self.manifest.scores[split]
        value = scores.get(self._name(split, metric))
        if value is None and metric == "rmse" and (squared := scores.get("mse")) is not None:
            return math.sqrt(max(squared, 0))
        return value


def like_weighted(manifest: Manifest, data: Labelled) -> tuple[list[str], list[str]]:
    """Return the splits that were weighted as `data` is, and why any other is not shown."""
    column = Schema.model_validate(manifest.table).weight if manifest.table else None
    weighted = manifest.weighted
    if weighted is None:
        weighted = [*manifest.scores] if column else []
    is_even = not np.ptp(data.sample.weights)
    alike = [
        split
        for split in manifest.scores
        if (data.is_weighted_as_trained if split in weighted else is_even)
    ]
    if not (others := [split for split in manifest.scores if split not in alike]):
        return alike, []
    then = f"weighted by {quoted(column)}" if others[0] in weighted else "unweighted"
    now = f"weighted by {quoted(data.weight)}" if data.weight else "unweighted"
    return alike, [
        f"Training's {' and '.join(others)} scores are {then} and these are {now}, so they are "
        "not compared."
        + " Name the weights with --weight."
        * (others[0] in weighted and not data.weight)
    ]

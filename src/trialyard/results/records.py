"""One trial of a search, and the order in which trials rank."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trialyard.search.scores import score_of

STOPPED = ("EARLY_STOPPED", "USER_CANCELED", "SYS_CANCELED")
ENDED = ("SUCCEEDED", "DIVERGED", "FAILED", *STOPPED)
# A stopped trial's score is that of a half-trained model, so it never beats a finished one.
_PLACES = {"SUCCEEDED": 0, "EARLY_STOPPED": 1, "DIVERGED": 3, "FAILED": 4}
_PLACE_OF_THE_REST = 2


@dataclass(slots=True)
class TrialRecord:
    id: str
    number: int
    status: str  # NNI's word, DIVERGED, INTERRUPTED or IMPORTED
    parameters: dict[str, Any]
    score: float | None  # finite; of a trial that was stopped early, its last
    metrics: dict[str, Any]  # the report that holds the score, under `default`
    curve: list[float]  # NaN where a report has no score
    seconds: float | None
    error: str | None  # one line
    folder: Path
    message: str = ""  # all that is known of how it ended
    ended: float | None = None  # as time.time()
    sent: Any = field(default=None, repr=False)  # as the trial got them; in NAS, the whole model

    @property
    def succeeded(self) -> bool:
        return self.status == "SUCCEEDED" and self.score is not None

    def standing(self, direction: str) -> tuple[int, float]:
        """Sorts the best trial first."""
        place = _PLACES.get(self.status, _PLACE_OF_THE_REST)
        if self.score is None:
            return max(place, _PLACE_OF_THE_REST), math.inf
        return place, -self.score if direction == "maximize" else self.score


def number_in(metric: Any) -> float:
    """A report's score, or NaN if it has none."""
    if (score := score_of(metric)) is None:
        score = score_of(_without_arrays(metric))
    try:
        return math.nan if score is None else float(score)
    except OverflowError:
        return math.nan


def outcome(status: str, metric: Any) -> dict[str, Any]:
    """The `status`, `score`, `metrics` and `error` of a trial that ended with this report."""
    metric = _without_arrays(metric)
    score, error = number_in(metric), None
    if status in ("SUCCEEDED", "EARLY_STOPPED") and not math.isfinite(score):
        if score_of(metric) is not None:
            status, error = "DIVERGED", "Diverged: the score is not finite."
        elif metric is not None:
            error = "The result is neither a number nor a dict with a number under 'default'."
        elif status == "SUCCEEDED":
            error = "No final result; call nni.report_final_result()."
    plain = {} if metric is None else {"default": metric}
    return {
        "status": status,
        "score": score if math.isfinite(score) else None,
        "metrics": metric if isinstance(metric, dict) else plain,
        "error": error,
    }


def _without_arrays(metric: Any) -> Any:
    """Stock NNI stores a NumPy array as a dict, even if it holds one number."""
    if not isinstance(metric, dict):
        return metric
    if "__ndarray__" not in metric:
        return {name: _without_arrays(value) for name, value in metric.items()}
    number = metric["__ndarray__"]
    while isinstance(number, list) and len(number) == 1:
        number = number[0]
    return metric["__ndarray__"] if isinstance(number, list) else number


def flattened(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values under dotted names. A nested choice's `_name` stands for the choice."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{name}.")
        else:
            flat[prefix[:-1] if prefix and name == "_name" else f"{prefix}{name}"] = value
    return flat

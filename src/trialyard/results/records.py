"""One trial of a search."""

import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trialyard.core.objective import has_result, score_of
from trialyard.core.space import Keys
from trialyard.core.status import Status
from trialyard.results.ending import Ending


@dataclass(slots=True)
class TrialRecord:
    id: str
    number: int
    status: Status
    parameters: dict[str, Any]
    score: float | None  # finite; of a trial that was stopped early, its last
    metrics: dict[str, Any]  # the report that holds the score, under `default`
    curve: list[float]  # NaN where a report has no score
    seconds: float | None
    error: str | None  # one line
    folder: Path
    message: str = ""  # all that is known of how it ended
    ending: Ending = field(default_factory=Ending)
    ended: float | None = None  # as time.time()
    progress: float | None = None  # the share of its length at its latest report, if it told
    sent: Any = field(default=None, repr=False)  # as the trial got them; in NAS, the whole model
    spans: list[tuple[float, float]] = field(default_factory=list, repr=False)  # when it ran

    @property
    def succeeded(self) -> bool:
        return has_result(self)

    @property
    def status_word(self) -> str:
        """For people."""
        return "timed out" if self.ending.timed_out else self.status.word

    @property
    def was_judged(self) -> bool:
        """A trial that diverged or was stopped early says something about its parameters too."""
        return self.succeeded or self.status in (Status.EARLY_STOPPED, Status.DIVERGED)


def number_in(metric: Any) -> float:
    """A report's score, or NaN if it has none."""
    if (score := score_of(metric)) is None:
        score = score_of(_without_arrays(metric))
    try:
        return math.nan if score is None else float(score)
    except OverflowError:
        return math.nan


def outcome(status: Status, metric: Any) -> dict[str, Any]:
    """The `status`, `score`, `metrics` and `error` of a trial that ended with this report."""
    metric = _without_arrays(metric)
    score, error = number_in(metric), None
    if status in (Status.SUCCEEDED, Status.EARLY_STOPPED) and not math.isfinite(score):
        if score_of(metric) is not None:
            status, error = Status.DIVERGED, "Diverged: the score is not finite."
        elif metric is not None:
            error = "The result is neither a number nor a dict with a number under 'default'."
        elif status == Status.SUCCEEDED:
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


def leaves(values: dict[str, Any], keys: Keys = ()) -> dict[Keys, Any]:
    """Nested values by the keys that lead to them. A nested choice's `_name` stands for it."""
    found: dict[Keys, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and value:
            found |= leaves(value, (*keys, str(name)))
        else:
            found[keys if keys and name == "_name" else (*keys, str(name))] = value
    return found


def dotted_names(places: Iterable[Keys]) -> dict[Keys, str]:
    """Where two would have one name, a key with a dot is quoted: `a.b` is nested, `"a.b"` not."""
    names = {keys: ".".join(keys) for keys in places}
    while len(set(names.values())) < len(names):
        counts = Counter(names.values())
        names |= {keys: _quoted(keys) for keys, name in names.items() if counts[name] > 1}
    return names


def _quoted(keys: Keys) -> str:
    return ".".join(
        json.dumps(key, ensure_ascii=False) if "." in key or '"' in key else key for key in keys
    )


def flattened(values: dict[str, Any]) -> dict[str, Any]:
    """Nested values under dotted names."""
    found = leaves(values)
    return {name: found[keys] for keys, name in dotted_names(found).items()}

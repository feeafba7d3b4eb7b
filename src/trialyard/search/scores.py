"""A metric is a number, or a dictionary whose `default` is one. That number is the score."""

import math
from typing import Any, Literal

Direction = Literal["maximize", "minimize"]
DIRECTIONS = ("maximize", "minimize")


def score_of(metric: Any) -> float | None:
    score = metric.get("default") if isinstance(metric, dict) else metric
    return score if isinstance(score, int | float) else None


def is_diverged(metric: Any) -> bool:
    score = score_of(metric)
    return score is not None and not math.isfinite(score)


def signed(metric: Any, direction: str) -> float | None:
    """The score with higher as better, and minus infinity if it diverged."""
    if (score := score_of(metric)) is None:
        return None
    if not math.isfinite(score):
        return -math.inf
    return float(score if direction == "maximize" else -score)


def worst_score(direction: str) -> float:
    return -math.inf if direction == "maximize" else math.inf


def worst_if_diverged(metric: Any, direction: str) -> Any:
    """The metric, with a NaN or infinite score moved to the losing end."""
    if not is_diverged(metric):
        return metric
    worst = worst_score(direction)
    return {**metric, "default": worst} if isinstance(metric, dict) else worst


def direction_of(config: dict[str, Any]) -> Direction | None:
    """The direction that a stored experiment config states, if any."""
    for role in ("tuner", "advisor", "assessor"):
        stated = ((config.get(role) or {}).get("classArgs") or {}).get("optimize_mode")
        if stated in DIRECTIONS:
            return stated
    is_tpe = str((config.get("tuner") or {}).get("name")).lower() == "tpe"
    return "minimize" if is_tpe else None  # its default, which stock NNI does not store

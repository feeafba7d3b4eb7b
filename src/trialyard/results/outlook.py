"""How many trials a search will run, and when it will be through with them."""

from typing import Any

from trialyard.core.space import Choice, parse


def planned_trials(config: dict[str, Any]) -> int | None:
    return min(filter(None, [config.get("maxTrialNumber"), _grid_size(config)]), default=None)


def last_trial_ends(ends: list[float], started: float, to_go: int, at_once: int) -> float:
    """`ends` are those of the trials since the search `started` or resumed, as time.time().

    The first trials load the libraries, so later ones tell the pace better.
    """
    ends = sorted(ends)
    if len(ends) < 2 * at_once:
        pace = (ends[-1] - started) / len(ends)
    else:
        pace = (ends[-1] - ends[at_once - 1]) / (len(ends) - at_once)
    return ends[-1] + pace * to_go


def _grid_size(config: dict[str, Any]) -> int | None:
    """The number of trials of a grid search over plain choices."""
    if str((config.get("tuner") or {}).get("name")).lower() != "gridsearch":
        return None
    size = 1
    for one in map(parse, (config.get("searchSpace") or {}).values()):
        if not isinstance(one, Choice) or any(isinstance(o, dict | list) for o in one.options):
            return None
        size *= len(one.options)
    return size

"""A trial's progress: the share of its own length that it has done, from 0 to 1.

Trials of different lengths are compared at the same share. Each intermediate result carries the
share that was set last.
"""

_share: float | None = None


def set_progress(share: float | None) -> None:
    """Note the share that this process's trial has done, or None if its length is unknown."""
    global _share
    _share = share


def current_progress() -> float | None:
    return _share

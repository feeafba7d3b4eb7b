"""Turns trials of any length into what the model learns from."""

import math
from typing import NamedTuple

import numpy as np

from trialyard.search.journal import Entry
from trialyard.search.ranks import merits_of
from trialyard.search.trust import RATIO

MOST_OBSERVATIONS = 240  # a fit's time grows with their cube


class Evidence(NamedTuple):
    entries: list[Entry]
    progress: np.ndarray  # 0 where trials are first stopped, and 1 at their end
    merits: np.ndarray


def _first_stop_and_length(entries: list[Entry]) -> tuple[int, int]:
    length = max((len(entry.curve) for entry in entries), default=0)
    stops = (len(entry.curve) for entry in entries if entry.state == "stopped" and entry.curve)
    return min(stops, default=length), length


def cost_of_a_miss(entries: list[Entry]) -> float:
    """The share of a whole training that a hopeless trial takes."""
    first, length = _first_stop_and_length(entries)
    return first / length if length else 1


def gather(entries: list[Entry], rng: np.random.Generator, share: float = 1) -> Evidence:
    """Each trial's last score, and its scores at the epochs where others were stopped."""
    first, length = _first_stop_and_length(entries)
    marks = [first * RATIO**power for power in range(4) if first < length]

    def progress_at(epoch: int) -> float:
        return math.log(epoch / first) / math.log(length / first) if epoch < length else 1

    seen: list[tuple[Entry, float, float]] = []
    for entry in entries:
        curve = entry.curve
        if entry.state == "failed":
            seen.append((entry, 1, -math.inf))
            continue
        seen += [(entry, progress_at(mark), curve[mark - 1]) for mark in marks if mark < len(curve)]
        if entry.state == "finished":
            seen.append((entry, 1, entry.final))
        elif entry.state == "stopped" and curve:
            seen.append((entry, progress_at(len(curve)), curve[-1]))
    progress = np.array([progress for _, progress, _ in seen])
    merits = merits_of(np.array([score for *_, score in seen]))
    kept = np.arange(len(seen))
    if len(seen) > (most := int(share * MOST_OBSERVATIONS)):
        best_first = np.argsort(-merits, kind="stable")
        best, rest = best_first[: most // 3], best_first[most // 3 :]
        kept = np.append(best, rng.choice(rest, most - len(best), replace=False))
    return Evidence([seen[index][0] for index in kept], progress[kept], merits[kept])

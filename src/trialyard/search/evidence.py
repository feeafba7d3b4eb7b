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

    # Flat lists: a tuple for each score would set off Python's slow full garbage collections.
    seen: list[Entry] = []
    progress: list[float] = []
    scores: list[float] = []

    def observe(entry: Entry, how_far: float, score: float) -> None:
        seen.append(entry)
        progress.append(how_far)
        scores.append(score)

    mark_progress = [(mark, progress_at(mark)) for mark in marks]
    for entry in entries:
        curve = entry.curve
        if entry.state == "failed":
            observe(entry, 1, -math.inf)
            continue
        for mark, how_far in mark_progress:
            if mark < len(curve):
                observe(entry, how_far, curve[mark - 1])
        if entry.state == "finished":
            observe(entry, 1, entry.final)
        elif entry.state == "stopped" and curve:
            observe(entry, progress_at(len(curve)), curve[-1])
    merits = merits_of(np.array(scores))
    kept = np.arange(len(seen))
    if len(seen) > (most := int(share * MOST_OBSERVATIONS)):
        best_first = np.argsort(-merits, kind="stable")
        best, rest = best_first[: most // 3], best_first[most // 3 :]
        kept = np.append(best, rng.choice(rest, most - len(best), replace=False))
    return Evidence([seen[index] for index in kept], np.array(progress)[kept], merits[kept])

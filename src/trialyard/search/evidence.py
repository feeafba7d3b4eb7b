"""Turns trials of any length into what the model learns from."""

import math
from typing import NamedTuple

import numpy as np

from trialyard.search.journal import Entry
from trialyard.search.ranks import normal_ranks

MOST_OBSERVATIONS = 240  # a fit's time grows with their cube


class Evidence(NamedTuple):
    entries: list[Entry]
    progress: np.ndarray  # 0 where trials are first stopped, and 1 at their end
    ranks: np.ndarray


def gather(entries: list[Entry], rng: np.random.Generator, share: float = 1) -> Evidence:
    stops = [len(entry.curve) for entry in entries if entry.state == "stopped" and entry.curve]
    length = max((len(entry.curve) for entry in entries), default=0)
    first = min(stops, default=length)
    seen: list[tuple[Entry, float, float]] = []
    for entry in entries:
        if entry.state == "failed":
            seen.append((entry, 1, -math.inf))
        elif entry.state == "finished":
            seen.append((entry, 1, entry.final))
        elif entry.state == "stopped" and entry.curve:
            progress = math.log(len(entry.curve) / first) / math.log(max(length / first, 2))
            seen.append((entry, progress, entry.curve[-1]))
        if entry.state != "failed" and stops and len(entry.curve) > first:
            seen.append((entry, 0, entry.curve[first - 1]))
    progress = np.array([progress for _, progress, _ in seen])
    ranks = normal_ranks(np.array([score for *_, score in seen]))
    kept = np.arange(len(seen))
    if len(seen) > (most := int(share * MOST_OBSERVATIONS)):
        by_rank = np.argsort(-ranks, kind="stable")
        best, rest = by_rank[: most // 3], by_rank[most // 3 :]
        kept = np.append(best, rng.choice(rest, most - len(best), replace=False))
    return Evidence([seen[index][0] for index in kept], progress[kept], ranks[kept])

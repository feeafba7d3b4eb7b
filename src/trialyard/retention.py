"""Bounds a search's disk use: only the trials at either end of its ranking keep their files."""

import contextlib
import math
import shutil
from pathlib import Path

from trialyard.files import atomic_write

KEPT_AT_EACH_END = 3  # a trial is not told which way the search goes

Ranked = tuple[float, int, Path]  # a finished trial's score and number, and one of its folders


def drop_middle_ranks(ranked: list[Ranked]) -> None:
    """Among equal scores, the earlier trial stays."""
    lowest = sorted(ranked)[:KEPT_AT_EACH_END]
    highest = sorted(ranked, key=lambda trial: (-trial[0], trial[1]))[:KEPT_AT_EACH_END]
    for *_, folder in set(ranked) - {*lowest, *highest}:
        shutil.rmtree(folder, ignore_errors=True)


def rank_checkpoints(checkpoints: Path, score: float, number: int) -> None:
    """Mark a trial's checkpoints as those of a finished trial, and drop the beaten ones."""
    if not math.isfinite(score):
        shutil.rmtree(checkpoints)
        return
    with atomic_write(checkpoints / "score") as file:
        file.write(f"{score!r} {number}".encode())
    drop_beaten_checkpoints(checkpoints.parents[1])


def drop_beaten_checkpoints(trials: Path) -> None:
    finished = []
    for mark in trials.glob("*/checkpoints/score"):
        with contextlib.suppress(OSError, ValueError):  # another trial is pruning too
            value, number = mark.read_text().split()
            finished.append((float(value), int(number), mark.parent))
    drop_middle_ranks(finished)

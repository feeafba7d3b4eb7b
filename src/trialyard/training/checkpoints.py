"""Reads and writes a folder of checkpoints: `0001.pt`, `0002.pt` and so on, and `best.pt`."""

import math
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.text import say
from trialyard.data.cache import save_tensors

FORMAT = "trialyard checkpoint"
EVALUATOR_FORMAT = "trialyard evaluator checkpoint"
VERSION = 1

Checkpoint = dict[str, Any]  # the manual lists its keys


class Checkpoints:
    """A folder that keeps every epoch and the best one, or else only the latest."""

    def __init__(self, folder: Path, *, keep_all: bool) -> None:
        self.folder, self.keep_all = folder, keep_all
        self.best_loss = math.inf
        prepare_folder(folder, "*.pt")

    def latest(self, epochs: int) -> tuple[Path, Checkpoint] | None:
        """Return the newest readable checkpoint within the first `epochs` epochs."""
        numbered = self._numbered()
        within = [path for path in numbered if int(path.stem) <= epochs]
        for path in [*reversed(within), self.folder / "best.pt", *numbered[len(within) :]]:
            if not (checkpoint := read_checkpoint(path)):
                continue
            # Starting anew would overwrite a longer run's best.
            if (epoch := checkpoint["epoch"]) > epochs:
                why = f"it is from epoch {epoch}, and this run ends with epoch {epochs}"
                raise cannot_resume(path, why)
            return path, checkpoint
        return None

    def restore_best(self, history: list[dict[str, float]]) -> None:
        """Learn the loss to beat from `best.pt`, and restore that file if it was lost."""
        if not self.keep_all:
            return
        best = read_checkpoint(self.folder / "best.pt")
        if not best:
            epoch = 1 + min(range(len(history)), key=lambda index: history[index]["val_loss"])
            if best := read_checkpoint(self._path(epoch)):
                write_checkpoint(self.folder / "best.pt", best)
        if best:
            self.best_loss = best["history"][-1]["val_loss"]

    def save(self, checkpoint: Checkpoint) -> None:
        checkpoint = {"format": FORMAT, "version": VERSION, **checkpoint}
        loss = checkpoint["history"][-1]["val_loss"]
        # best.pt goes first: a run that is killed between the two writes repeats the epoch.
        if self.keep_all and loss < self.best_loss:
            write_checkpoint(self.folder / "best.pt", checkpoint)
            self.best_loss = loss
        write_checkpoint(self._path(checkpoint["epoch"]), checkpoint)
        if not self.keep_all:
            for path in self._numbered():
                if int(path.stem) < checkpoint["epoch"]:
                    path.unlink(missing_ok=True)

    def _path(self, epoch: int) -> Path:
        return self.folder / f"{epoch:04d}.pt"

    def _numbered(self) -> list[Path]:
        paths = [path for path in self.folder.iterdir() if re.fullmatch(r"\d{4,}\.pt", path.name)]
        return sorted(paths, key=lambda path: int(path.stem))


def cannot_resume(path: Path, why: str) -> InputError:
    """Return the error for a checkpoint that belongs to another run."""
    return InputError(f"cannot resume from {path}: {why}; use another folder")


def say_resuming(path: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Print where a run resumes from, and which settings have changed."""
    say(f"resuming from {path}")
    for name, value in now.items():
        if before.get(name, value) != value:
            say(f"  {name} was {before[name]} and is now {value}")


def prepare_folder(folder: Path, pattern: str) -> None:
    """Create `folder`, and delete unfinished drafts of the files that `pattern` matches."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot keep checkpoints in {folder}: {error.strerror}") from None
    for draft in folder.glob(f".{pattern}.*.tmp"):  # left by a run that was killed while it wrote
        draft.unlink(missing_ok=True)


def read_checkpoint(path: Path, kind: str = FORMAT) -> Checkpoint | None:
    """Read the checkpoint at `path`, if there is one. Skip a damaged file with a warning."""
    if not path.exists():
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # torch raises a dozen kinds, by where the bytes stop making sense
        checkpoint = None
    if not isinstance(checkpoint, dict) or checkpoint.get("format") != kind:
        say(f"warning: skipping {path}: it is damaged, or not a checkpoint")
        return None
    if checkpoint["version"] > VERSION:
        raise InputError(f"{path} was written by a newer trialyard; upgrade to resume from it")
    return checkpoint


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write a checkpoint atomically."""
    try:
        save_tensors(path, checkpoint)
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}; earlier checkpoints are intact"
        raise TrialyardError(message) from None

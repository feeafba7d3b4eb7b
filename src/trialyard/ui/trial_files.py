"""Gives a page a trial's own files, and no others."""

import codecs
import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.status import Status
from trialyard.results.records import TrialRecord

MOST_FILES = 500
MOST_LOG_BYTES = 200_000


class NoSuchFile(InputError):
    """A page asked for a file that the trial does not have."""

    pass


def _own_folder(trial: TrialRecord) -> Path | None:
    """Return the trial's folder, if it is safe to read from.

    An imported result has none, and a database may give a path for a trial's id.
    """
    is_plain = "/" not in trial.id and trial.id not in (".", "..")
    return trial.folder.resolve() if is_plain and trial.status is not Status.IMPORTED else None


def file_of(trial: TrialRecord, name: str) -> Path:
    """Return a file of the trial. A link counts only if it stays within the trial's folder."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        if folder := _own_folder(trial):
            path = (folder / name).resolve()
            if path.is_relative_to(folder) and path.is_file():
                return path
    raise NoSuchFile(f"Trial {trial.number} has no file {name!r}.")


def files_of(trial: TrialRecord) -> list[tuple[str, int]]:
    """Return the names and sizes of the trial's files, without hidden ones."""
    return list(itertools.islice(_files(trial), MOST_FILES))


def _files(trial: TrialRecord) -> Iterator[tuple[str, int]]:
    folder = _own_folder(trial)
    for place, folders, names in os.walk(folder) if folder else ():
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(name for name in names if not name.startswith(".")):
            with contextlib.suppress(OSError, NoSuchFile):  # a running trial deletes checkpoints
                relative = os.path.relpath(os.path.join(place, name), folder)
                yield relative, file_of(trial, relative).stat().st_size


def log_of(trial: TrialRecord, name: str, offset: int) -> dict[str, Any]:
    """Return a log's `text` from `start` to `end`. It starts at `offset`, or near its end."""
    try:
        with file_of(trial, name).open("rb") as log:
            size = os.fstat(log.fileno()).st_size
            start = log.seek(max(offset if offset <= size else 0, size - MOST_LOG_BYTES))
            content = log.read(MOST_LOG_BYTES)
    except (NoSuchFile, OSError):
        start, content = 0, b""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    text = decoder.decode(content)
    unfinished, _ = decoder.getstate()  # a character that is half written
    return {"text": text, "start": start, "end": start + len(content) - len(unfinished)}

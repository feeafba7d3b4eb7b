"""The revisions of the code that a sweep's trials ran, so that no edit passes unseen."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trialyard.core.errors import InputError
from trialyard.core.files import atomic_write

FILE = "code.json"
VERSION = 1


class Revision(NamedTuple):
    """The state of a search's code from some time on."""

    since: float  # as time.time()
    files: dict[str, list[Any]]  # each one's size, time of change and SHA-256
    places: list[str]  # paths that the code names, where trials might write
    function: str  # the fingerprint of the function of `optimize`
    options: Mapping[str, str] = {}  # those of the objects in its space, such as classes

    @property
    def identity(self) -> tuple[list[str], str]:
        """A value that is equal for the same code, wherever it lies."""
        return sorted(state[-1] for state in self.files.values()), self.function

    def agrees_with(self, other: "Revision") -> bool:
        """Return whether the function, and each file and option that both have, are the same."""
        files, options = self.files.keys() & other.files, self.options.keys() & other.options
        return (
            self.function == other.function
            and all(self.files[path][-1] == other.files[path][-1] for path in files)
            and all(self.options[name] == other.options[name] for name in options)
        )

    def renewed(self) -> "Revision":
        """Return this revision with its files as they are now."""
        return revision_of(self.files, self.places, self.function)._replace(options=self.options)

    def first_change(self) -> str | None:
        """Say which file has been edited or deleted since, if any."""
        for path, (*stamp, digest) in self.files.items():
            if not os.path.exists(path):
                return f"{path} was deleted"
            if _stamp(path) != stamp and _digest(path) != digest:
                return f"{path} was edited"
        return None


def revision_of(files: Iterable[Path | str], places: Iterable[str], function: str = "") -> Revision:
    """Return a revision of the files as they are now."""
    states = {}
    for path in map(os.path.abspath, files):
        with contextlib.suppress(OSError):
            states[path] = [*_stamp(path), _digest(path)]
    return Revision(time.time(), states, sorted(places), function)


def read_revisions(folder: Path) -> list[Revision]:
    """Return the stored revisions, oldest first. Only `sweep` and `optimize` store any."""
    try:
        stored = json.loads((folder / FILE).read_bytes())
        if stored["version"] <= VERSION:
            return [Revision(**one) for one in stored["revisions"]]
    except (OSError, ValueError, LookupError, TypeError):
        return []
    raise InputError(f"{folder / FILE} has version {stored['version']}; upgrade trialyard")


def record_revision(folder: Path, revision: Revision) -> None:
    """Store a revision as the latest."""
    revisions = read_revisions(folder)
    if revisions and revisions[-1].identity == revision.identity:
        revision = revision._replace(since=revisions.pop().since)
    stored = {"version": VERSION, "revisions": [one._asdict() for one in [*revisions, revision]]}
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_write(folder / FILE) as file:
        file.write(json.dumps(stored, indent=1).encode())


def accept_edits(folder: Path) -> None:
    """Record the code as it is now, since a user resumes the search with it."""
    if (revisions := read_revisions(folder)) and (last := revisions[-1]).first_change():
        record_revision(folder, last.renewed())


def is_older(revisions: list[Revision], started: float) -> bool:
    """Return whether a run that started at that time had other code than the latest."""
    before = [revision for revision in revisions if revision.since <= started]
    return bool(before) and before[-1].identity != revisions[-1].identity


def _stamp(path: str) -> list[int]:
    found = os.stat(path)
    return [found.st_size, found.st_mtime_ns]


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

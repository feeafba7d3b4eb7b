"""The experiments that the dashboard knows, and the pages that are open on them.

A page names an experiment by its id, never by a path.
"""

import contextlib
import functools
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.files import DATABASE, NAS_HISTORY, SEARCH_STATUS
from trialyard.core.text import printable
from trialyard.results.folders import Activity, KnownExperiment, is_experiment, known_experiments
from trialyard.results.inventory import disk_use
from trialyard.ui.open_pages import OpenPages
from trialyard.ui.view import ChangeLog, ExperimentView, ThrottledCache, usage_of

KEPT_SECONDS = 300  # an experiment stays in memory after a page last asked for it
LISTING_SECONDS = 0.7  # then the list goes out, and the rest is read when the page asks again
LISTED = (
    "name",
    "status",
    "started",
    "ended",
    "planned",
    "best",
    "seconds",
    "timeLimit",
    "isInUse",
)


class UnknownExperiment(InputError):
    """A page asked for an id that no experiment has."""

    pass


class Catalog:
    """All known experiments, with a view of each that a page has asked for lately.

    `given` is one that may lie outside NNI's list. Only a foreground search has `open_pages`.
    """

    def __init__(self, given: Path | None, open_pages: OpenPages | None = None) -> None:
        self.open_pages = open_pages
        self.resumed: dict[str, subprocess.Popen[bytes]] = {}
        self._given, self._changes = given, ChangeLog()
        self._views: dict[str, tuple[ExperimentView, float]] = {}
        self._lines: dict[str, tuple[object, dict[str, Any]]] = {}  # each with its stamp
        self._sizes: dict[Path, ThrottledCache[int]] = {}
        self._listed: set[str] = set()
        self._views_lock, self._list_lock = threading.Lock(), threading.Lock()

    def known(self) -> dict[str, KnownExperiment]:
        known, given = known_experiments(half_written=True), self._given
        if given and given.is_dir():
            listed = known.get(given.name)
            if not listed or listed.folder.resolve() != given.resolve():
                known[given.name] = KnownExperiment(0, given, "")
        return known

    def find(self, id_: str) -> KnownExperiment:
        if found := self.known().get(id_):
            return found
        raise UnknownExperiment(f"There is no experiment {id_!r}. It may have been deleted.")

    def view(self, id_: str) -> ExperimentView:
        """Return the view of an experiment, and forget those that no page asks for."""
        with self._views_lock:
            now = time.monotonic()
            view = self._views.get(id_, (None, 0))[0]
            if not view or not view.folder.is_dir():
                view = ExperimentView(self.find(id_).folder)
            kept = {key: one for key, one in self._views.items() if now - one[1] < KEPT_SECONDS}
            self._views = kept | {id_: (view, now)}
            return view

    def read_ahead(self) -> None:
        """Read the given experiment, while the browser is still fetching the page for it."""
        with contextlib.suppress(UnknownExperiment):
            if self._given:
                self.view(self._given.name).changes("")

    def still_resumed(self) -> list[str]:
        """Return the ids of the searches that a page has resumed, and that still run."""
        return [id_ for id_, process in self.resumed.items() if process.poll() is None]

    def changes(self, cursor: str) -> dict[str, Any]:
        """Return what changed in the list. A line without a status has not been read yet."""
        with self._list_lock:
            known, deadline = self.known(), time.monotonic() + LISTING_SECONDS
            lines = {id_: self._line(id_, one, deadline) for id_, one in known.items()}
            self._changes.put("experiments", dict.fromkeys(self._listed - set(lines)) | lines)
            self._listed = set(lines)
            return self._changes.since(cursor)

    def _line(self, id_: str, known: KnownExperiment, deadline: float) -> dict[str, Any]:
        folder, activity = known.folder, usage_of(known.folder).activity
        is_live = activity is Activity.SEARCHING
        stamp = activity, [_stamp(folder / one) for one in (DATABASE, SEARCH_STATUS, NAS_HISTORY)]
        bare = {"id": id_, "name": printable(known.name or id_), "started": known.started or None}
        before, line = self._lines.get(id_, (None, bare))
        if (is_live or stamp != before) and time.monotonic() < deadline:
            summary = (
                self.view(id_) if is_live or id_ in self._views else ExperimentView(folder)
            ).summary()
            line = bare | {key: summary[key] for key in LISTED if summary.get(key) is not None}
            if not is_live or folder not in self._sizes:
                self._sizes[folder] = ThrottledCache(functools.partial(_size, folder))
            line["bytes"] = self._sizes[folder].get(stamp)[0]
            self._lines[id_] = stamp, line
        return line


def _size(folder: Path) -> int:
    return disk_use(folder) if is_experiment(folder, half_written=True) else 0


def _stamp(file: Path) -> object:
    with contextlib.suppress(OSError, ValueError):
        found = file.stat()
        return found.st_mtime_ns, found.st_size
    return None

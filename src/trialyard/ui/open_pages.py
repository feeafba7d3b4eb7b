"""The pages that are open on the dashboard of a single search, which ends once they are done."""

import time
from pathlib import Path
from typing import NamedTuple

from trialyard.engine.runner.dashboard import LINGER_SECONDS

POLL_SECONDS = 5  # a page in sight asks every second, unless it is busy


class _Poll(NamedTuple):
    time: float
    is_hidden: bool


class OpenPages:
    """The open pages that still need the dashboard.

    A page leaves when it closes, or once it has all that it needs of the search's end. After a page
    has stopped the search, none is told of an end, since its user may want to resume or delete it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder  # of the search
        self.search_has_ended = False
        self.has_stopped_search = False
        self._opened = self._last_heard = time.monotonic()
        self._polls: dict[str, _Poll] = {}
        self._left: set[str] = set()

    def note_poll(self, page: str, is_hidden: bool) -> None:
        self._last_heard = time.monotonic()
        self._polls[page] = _Poll(self._last_heard, is_hidden)

    def note_leaving(self, page: str) -> None:
        self._last_heard = time.monotonic()
        self._left.add(page)

    def is_waiting(self) -> bool:
        """Return whether a page has polled and has not left."""
        return bool(self._waiting())

    def is_visible_page_waiting(self) -> bool:
        """Return whether a page that is not hidden has polled lately.

        The browser that has just started the server counts too, though it has not asked yet.
        """
        polls = self._waiting() if self._polls else [_Poll(self._opened, False)]
        recently = time.monotonic() - POLL_SECONDS
        return any(poll.time > recently and not poll.is_hidden for poll in polls)

    def is_any_open(self) -> bool:
        """Return whether a page may still be open. One that reloads is gone for a moment."""
        patience = LINGER_SECONDS if self.is_waiting() else 2 * POLL_SECONDS
        return time.monotonic() < self._last_heard + patience

    def _waiting(self) -> list[_Poll]:
        return [poll for page, poll in self._polls.copy().items() if page not in self._left]

"""The open pages that still lack the final result of a foreground search."""

import time
from typing import NamedTuple

POLL_SECONDS = 5  # a page in sight asks every second, unless it is busy


class _Poll(NamedTuple):
    time: float
    is_hidden: bool


class Audience:
    """A page leaves when it closes, or once it has all that it needs of the search's end."""

    def __init__(self) -> None:
        self.search_has_ended = False
        self._opened = time.monotonic()
        self._polls: dict[str, _Poll] = {}
        self._left: set[str] = set()

    def note_poll(self, page: str, is_hidden: bool) -> None:
        self._polls[page] = _Poll(time.monotonic(), is_hidden)

    def note_leaving(self, page: str) -> None:
        self._left.add(page)

    def is_waiting(self) -> bool:
        return bool(self._waiting())

    def is_waiting_in_sight(self) -> bool:
        """The browser that has just started the server has not asked yet."""
        polls = self._waiting() if self._polls else [_Poll(self._opened, False)]
        recently = time.monotonic() - POLL_SECONDS
        return any(poll.time > recently and not poll.is_hidden for poll in polls)

    def _waiting(self) -> list[_Poll]:
        return [poll for page, poll in self._polls.copy().items() if page not in self._left]

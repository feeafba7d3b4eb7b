"""Keeps costly work from taking the CPU from a search."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

SHARE = 0.01  # of a core
FREE_SECONDS = 3  # so that the first results, with the imports that they need, come at once
Result = TypeVar("Result")


class Rationed(Generic[Result]):
    """Does the work again when its input has changed, but within a share of the time."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work, self._lock = work, threading.Lock()
        self._done: tuple[object, Result] | None = None
        self._paid_off = time.monotonic() - FREE_SECONDS / SHARE

    def get(self, stamp: object) -> tuple[Result, bool]:
        """`stamp` stands for the input. Also returns whether the result is for that input."""
        with self._lock:
            is_stale = self._done and self._done[0] != stamp
            if not self._done or (is_stale and time.monotonic() >= self._paid_off):
                before = time.thread_time()
                self._done = stamp, self._work()
                cost = (time.thread_time() - before) / SHARE
                self._paid_off = max(self._paid_off, time.monotonic() - FREE_SECONDS / SHARE) + cost
            return self._done[1], self._done[0] == stamp

"""On a node: the kernel's word on whether a retried trial has read a file of its earlier run.

A script that goes on after its saved epochs and one that starts over report alike, from number 0.
"""

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path

_ACCESS, _MODIFY, _CLOSE_NOWRITE, _ONESHOT = 0x1, 0x2, 0x10, 0x80000000  # see inotify(7)
_READ = _ACCESS | _CLOSE_NOWRITE  # a file that is mapped gives only the second
_EVENT = struct.Struct("iIII")


class ReadWatch:
    """Only a file's first use counts, so one that is overwritten and then sent was not read."""

    def __init__(self, files: Iterable[Path]) -> None:
        """Files that cannot be watched are taken to be read."""
        libc, mask = ctypes.CDLL(None), ctypes.c_uint32(_READ | _MODIFY | _ONESHOT)
        paths = list(map(os.fsencode, files))
        self._events = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if paths else -1
        self._was_read = any(libc.inotify_add_watch(self._events, one, mask) < 0 for one in paths)

    def was_read(self) -> bool:
        with contextlib.suppress(OSError):  # no event is left
            while not self._was_read:
                events = _EVENT.iter_unpack(os.read(self._events, 4096))
                self._was_read = any(mask & _READ for _, mask, _, _ in events)
        return self._was_read

    def close(self) -> None:
        if self._events >= 0:
            os.close(self._events)

"""Finds image files with the same bytes, which no split may divide."""

import contextlib
import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable


def find_copies(paths: Iterable[str]) -> dict[str, str]:
    """Map each file that repeats an earlier one to the first. Only files of equal size are read."""
    by_size: dict[int, list[str]] = defaultdict(list)
    for path in dict.fromkeys(paths):
        with contextlib.suppress(OSError):  # it is reported when it is decoded
            by_size[os.path.getsize(path)].append(path)
    firsts: dict[bytes, str] = {}
    copies = {}
    for path in (path for size, some in by_size.items() if size and len(some) > 1 for path in some):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            first = firsts.setdefault(hashlib.file_digest(file, "sha256").digest(), path)
            if first != path:
                copies[path] = first
    return copies

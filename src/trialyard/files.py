"""Atomic writes."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path, permissions: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete. A failure leaves `path` as it was."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with open(
            draft, "xb", opener=lambda name, flags: os.open(name, flags, permissions)
        ) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

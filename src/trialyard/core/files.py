"""Atomic writes."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from trialyard.core.errors import InputError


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


def write_output(path: Path, pieces: Iterable[bytes]) -> None:
    """A file is replaced only once all of it is written. Missing folders are made."""
    try:
        if path.exists() and not path.is_file():  # /dev/stdout or a pipe is not replaced
            with path.open("wb") as stream:
                stream.writelines(pieces)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path.resolve()) as file:
            file.writelines(pieces)
    except OSError as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write {path}: {cause}") from None

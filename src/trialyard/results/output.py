"""The file that a command's `-o` names."""

from collections.abc import Iterable
from pathlib import Path

from trialyard.errors import InputError
from trialyard.files import atomic_write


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

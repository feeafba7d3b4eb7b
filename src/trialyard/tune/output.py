"""The folder that the command fills."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trialyard.bundles.manifest import NAME
from trialyard.bundles.writing import DRAFT, refuse_existing
from trialyard.errors import InputError
from trialyard.tune.search import CONFIG, PREPARED, SPACE

REPORT = "report.html"
OWN_NAMES = (CONFIG, SPACE, PREPARED, REPORT)


@contextlib.contextmanager
def output_folder(folder: Path, force: bool) -> Iterator[None]:
    """Make room in `folder`, and leave it as it was unless a new bundle arrives in it."""
    if not force:
        refuse_existing(folder, "pass --force to replace the model in it")
    made = [one for one in (folder, *folder.parents) if not one.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        aside = Path(tempfile.mkdtemp(prefix=DRAFT, dir=folder))
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    before = _bundle_identity(folder)
    _move(folder, aside)
    try:
        yield
    finally:
        if _bundle_identity(folder) == before:
            with tempfile.TemporaryDirectory(dir=aside) as discarded:
                _move(folder, Path(discarded))
            _move(aside, folder)
        shutil.rmtree(aside, ignore_errors=True)
        with contextlib.suppress(OSError):
            for one in made:
                one.rmdir()  # only if it is empty


def _move(source: Path, target: Path) -> None:
    for name in OWN_NAMES:
        with contextlib.suppress(FileNotFoundError):
            (source / name).rename(target / name)


def _bundle_identity(folder: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        stat = (folder / NAME).stat()
        return stat.st_ino, stat.st_mtime_ns
    return None

"""Deletes experiments, for `trialyard rm` and `nnictl experiment delete`."""

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import (
    DATABASE,
    LATEST,
    LOCK_FILE,
    NAS_IDENTITY,
    FolderLock,
    experiments_home,
)
from trialyard.core.text import printable
from trialyard.results.activity import lock_experiment, refuse_in_use
from trialyard.results.locate import (
    Known,
    is_experiment,
    known_experiments,
    listed_folder,
    listing,
    matching,
    unknown_experiment,
)

# These go last, so that a deletion that is cut short can be run again.
_LAST = (DATABASE.parts[0], NAS_IDENTITY.parts[0], "log")
CLOSING_SECONDS = 3  # for a network file system to drop a deleted file that has been closed
_STILL_OPEN = (errno.ENOTEMPTY, errno.EBUSY)


def removable(exps: Iterable[str]) -> list[Known]:
    """The experiments with these folders, ids or names. Raises if one must not be deleted."""
    known = known_experiments(half_written=True)
    return checked(_only_match(exp, known) for exp in exps)


def checked(experiments: Iterable[Known]) -> list[Known]:
    chosen = {}
    for one in experiments:
        real = one.folder.resolve()
        if one.folder.is_symlink() and real.exists():
            raise InputError(
                printable(f"{one.folder} is a link; to delete what it names, give {real}")
            )
        if is_experiment(real, half_written=True) and experiments_home().resolve().is_relative_to(
            real
        ):
            raise InputError(printable(f"{real} holds more than an experiment"))
        refuse_in_use(one.folder)
        chosen[real] = one
    return list(chosen.values())


def remove(folders: list[Path]) -> None:
    """Deletes nothing unless it gets every lock. A folder of something else is only unlisted."""
    own = [folder for folder in folders if is_experiment(folder, half_written=True)]
    try:
        with contextlib.ExitStack() as locks:
            held = {folder: locks.enter_context(lock_experiment(folder)) for folder in own}
            for folder in folders:
                real = folder.resolve()
                if folder in own:
                    _delete(real, held[folder])
                _unlist(real)
    except OSError as error:
        cause = error.strerror
        if error.errno in _STILL_OPEN:
            cause = "a program still has a file open there; end it, and delete again"
        raise TrialyardError(printable(f"cannot delete {error.filename}: {cause}")) from None


def _only_match(exp: str, known: dict[str, Known]) -> Known:
    given = Path(os.path.abspath(os.path.expanduser(exp)))
    if exp and os.path.isdir(given):
        same = (one for one in known.values() if one.folder.resolve() == given.resolve())
        if (listed := next(same, None)) or is_experiment(given):
            return (listed or Known(0, given, ""))._replace(folder=given)
    found = matching(exp, known)
    if not found:
        raise unknown_experiment(exp, known)
    if len(found) > 1:
        ids = " ".join(one.folder.name for one in found)
        raise InputError(printable(f"{len(found)} experiments are named {exp!r}; give ids: {ids}"))
    return found[0]


def _delete(folder: Path, lock: FolderLock) -> None:
    """NFS keeps a deleted file as `.nfsXXXX` while it is open, so the lock must end first."""
    for path in sorted(folder.iterdir(), key=lambda p: p.name in _LAST and _LAST.index(p.name) + 1):
        if path.is_dir() and not path.is_symlink():
            _once_closed(partial(shutil.rmtree, path))  # which follows no link
        elif path.name != LOCK_FILE:
            _once_closed(partial(path.unlink, missing_ok=True))
    lock.release()
    _once_closed(folder.rmdir)


def _once_closed(delete: Callable[[], None]) -> None:
    patience = time.monotonic() + CLOSING_SECONDS
    while True:
        try:
            return delete()
        except OSError as error:
            if error.errno not in _STILL_OPEN or time.monotonic() > patience:
                raise
        time.sleep(0.02)


def _unlist(folder: Path) -> None:
    """Take away what points at the folder, but not at another with the same id."""
    from nni.tools.nnictl.config_utils import Experiments

    home = experiments_home()
    for id_, entry in listing().items():
        listed = listed_folder(id_, entry)
        has_moved_here = not is_experiment(listed) and (home / id_).resolve() == folder
        if listed.resolve() == folder or has_moved_here:
            Experiments(str(home)).remove_experiment(id_)
    for link in (folder.with_name(LATEST), home / LATEST, home / folder.name):
        if link.is_symlink() and link.resolve() == folder:
            link.unlink()

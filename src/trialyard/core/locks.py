"""One writer to a folder: `flock` on a file in it, so that the lock dies with its holder.

The file only says who holds the lock. One that a killed process left behind locks nothing.
"""

import errno
import fcntl
import json
import os
import socket
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from trialyard.core.errors import InputError
from trialyard.core.masking import masked_command

LOCK_FILE = ".trialyard.lock"
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)  # the last is Linux's ENOTSUPP


@dataclass(frozen=True)
class Holder:
    """The fields are empty in the instant before the holder has written them."""

    pid: int | None = None
    host: str = ""
    command: str = ""

    def __str__(self) -> str:
        if self.pid is None:
            return "another process"
        return f"process {self.pid} on {self.host} ({self.command})"


class FolderInUse(InputError):
    """Another process holds the folder's lock."""


class NoLocks(InputError):
    """The file system lacks `flock`."""


class FolderLock:
    """Takes the lock of an existing folder at once, or raises FolderInUse.

    `subject` is what the refusal calls the folder.
    """

    def __init__(self, folder: Path, subject: str | None = None) -> None:
        self._path = folder.absolute() / LOCK_FILE
        self._descriptor: int | None = _take(self._path, subject or str(folder))
        self._record(os.getpid(), _own_command())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def fileno(self) -> int:
        """The descriptor for a child's `pass_fds`. Whoever has it open keeps the lock alive."""
        if self._descriptor is None:
            raise ValueError("the lock was released or handed over")
        return self._descriptor

    def hand_over(self, pid: int, command: str | None = None) -> None:
        """Leave the lock to the child that inherited `fileno()`. `release` then does nothing."""
        self._record(pid, command or _own_command())
        self._close()

    def release(self) -> None:
        if self._descriptor is None:
            return
        # The file goes while it is still locked, so whoever locks it next sees that it is gone.
        with suppress(OSError):
            if _is_at(self._descriptor, self._path):
                self._path.unlink()
        self._close()

    def _close(self) -> None:
        descriptor, self._descriptor = self.fileno(), None
        os.close(descriptor)

    def _record(self, pid: int, command: str) -> None:
        record = json.dumps(asdict(Holder(pid, socket.gethostname(), command)))
        with suppress(OSError):  # on a full disk the lock holds without a name
            os.ftruncate(self.fileno(), 0)
            os.pwrite(self.fileno(), record.encode(), 0)


def holder(folder: Path) -> Holder | None:
    """Who holds the folder's lock, if anyone. Writes nothing, and never makes a taker fail."""
    try:
        descriptor = os.open(folder / LOCK_FILE, os.O_RDONLY)
    except OSError:
        return None
    try:
        return None if try_lock(descriptor, folder, fcntl.LOCK_SH) else _recorded(descriptor)
    except NoLocks:
        return None
    finally:
        os.close(descriptor)


def _take(path: Path, subject: str) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            if try_lock(descriptor, path.parent):
                if _is_at(descriptor, path):  # else its last holder removed it meanwhile
                    return descriptor
            # A holder bars a shared lock too. If we get one, only a query was in the way.
            elif not try_lock(descriptor, path.parent, fcntl.LOCK_SH):
                raise FolderInUse(
                    f"{subject} is in use by {_recorded(descriptor)}; "
                    "wait until it ends, or stop it"
                )
        except BaseException as error:
            is_unused = os.fstat(descriptor).st_size == 0
            os.close(descriptor)
            if isinstance(error, NoLocks) and is_unused:
                path.unlink(missing_ok=True)
            raise
        os.close(descriptor)
        time.sleep(0.001)


def try_lock(descriptor: int, folder: Path, kind: int = fcntl.LOCK_EX) -> bool:
    """Lock an open file of `folder`. Return False if another process has it."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        raise NoLocks(
            f"the file system of {folder} has no locks (flock: {error.strerror}), so two "
            "processes could overwrite each other's results. Use a folder on another disk, which "
            "may be linked here, or mount this one with locks (on Lustre, with -o flock)"
        ) from None
    return True


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _recorded(descriptor: int) -> Holder:
    try:
        return Holder(**json.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0)))
    except (ValueError, TypeError):
        return Holder()


def _own_command() -> str:
    return masked_command([Path(sys.argv[0]).name, *sys.argv[1:]])

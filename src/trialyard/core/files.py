"""Where an experiment's files lie, and how they are written safely: atomically, under a lock."""

import contextlib
import errno
import fcntl
import json
import os
import secrets
import socket
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO, Self

from trialyard.core.errors import InputError
from trialyard.core.masking import masked_command

LATEST = "_latest"  # NNI's link, beside the experiments, to the one started last

# Within an experiment's folder.
DATABASE = Path("db", "nni.sqlite")
TRIALS = Path("environments", "local-env", "trials")
# An architecture search that runs in its own process has no manager, and so no database.
NAS_IDENTITY = Path("checkpoint", "evaluator.json")
NAS_HISTORY = Path("checkpoint", "history.json")
NAS_TRIALS = Path("trials")
SEARCH_STATUS = Path("status.json")
ONE_SHOT_MODEL = Path("model")
CONFIG = Path("config.yml")  # of a search that a command wrote for itself
WORKSPACES = "working-copies"  # of the working folder, while a sweep runs

# Within a trial's folder.
STDOUT, STDERR = "trial.stdout", "trial.stderr"
MODEL_FOLDER = "trialyard-model"
WHY_NO_MODEL = "trialyard-model.error"  # why the model could not be saved
OUTPUT = "output"  # a sweep's {trial_dir}, with what the trial saved in its working folder
OUTPUT_MARKER = ".has-output"  # the output beside it holds files, and may be deleted
CHECKPOINTS = "checkpoints"
CHECKPOINTS_MARKER = ".trialyard"  # a checkpoints folder that has it may be deleted


def experiments_home() -> Path:
    """Return NNI's default place for experiments, and for its list of them."""
    return Path.home() / "nni-experiments"


def make_experiment_folder(folder: Path) -> None:
    """Make a new experiment's folder, for its owner alone. One that has started keeps its mode."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not any((folder / mark).exists() for mark in (DATABASE, NAS_IDENTITY)):
        with contextlib.suppress(OSError):  # some file systems have no modes
            folder.chmod(0o700)  # NNI may have made it first, for its log


def experiment_of(trial: Path) -> Path | None:
    """Return the folder of the experiment that holds a trial's. A remote trial has none."""
    return next((one for one in trial.absolute().parents if (one / DATABASE).exists()), None)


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


def detect_encoding(content: bytes) -> str | None:
    """Return the name of the codec that reads `content`, or None if it is not text."""
    if content.isascii() and b"\0" not in content:  # which saves the 0.1 s that chardet loads for
        return "utf-8"
    import chardet

    # A few words do not tell one code page from another, and two files of one source must be read
    # alike. So the only code page is the commonest.
    known = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    found = chardet.detect(
        content, max_bytes=len(content), compat_names=False, include_encodings=("ascii", *known)
    )
    return found["encoding"]


def write_output(path: Path, pieces: Iterable[bytes]) -> None:
    """Write a user's output file atomically, and make the folders that are missing."""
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


LOCK_FILE = ".trialyard.lock"
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)  # the last is Linux's ENOTSUPP


@dataclass(frozen=True)
class Holder:
    """The process that holds a lock.

    The fields are empty in the instant before the holder has written them.
    """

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
    """An exclusive lock on an existing folder, which is taken at once or raises FolderInUse.

    It is `flock` on a file in the folder, so it dies with its holder. The file only says who holds
    the lock: one that a killed process left behind locks nothing. `subject` is what the error calls
    the folder.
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
        """Return the descriptor for a child's `pass_fds`. Whoever has it open holds the lock."""
        if self._descriptor is None:
            raise ValueError("the lock was released or handed over")
        return self._descriptor

    def hand_over(self, pid: int, command: str | None = None) -> None:
        """Leave the lock to the child that inherited `fileno()`. `release` then does nothing."""
        self._record(pid, command or _own_command())
        self._close()

    def release(self) -> None:
        """Give up the lock and delete its file."""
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
    """Return who holds the folder's lock, if anyone. It writes nothing, and fails no taker."""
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

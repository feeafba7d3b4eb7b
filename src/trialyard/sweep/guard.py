"""Watches the user's files that a trial can reach outside its copy of the working folder."""

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

MODEL_SUFFIXES = (
    *(".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors", ".bin", ".h5", ".keras", ".onnx"),
    *(".pkl", ".pickle", ".joblib", ".model", ".msgpack"),
)
MOST_FILES = 300  # each takes a descriptor
MOST_LISTED = 1000  # entries of one folder
RESCUED = ".before-trialyard"  # ends the name of a model that a trial had replaced


def is_model(name: str) -> bool:
    return name.lower().endswith(MODEL_SUFFIXES)


class _Held(NamedTuple):
    descriptor: int
    state: os.stat_result
    is_leased: bool


class Guard:
    """A lease makes Linux hold up whoever opens a file for writing, and send us SIGIO first.

    See "Leases" in fcntl(2). Where there are none, as on NFS, a change is noticed afterwards.
    """

    def __init__(self) -> None:
        self._files: dict[str, _Held] = {}
        # With the time of its last change, and whether only a new model counts.
        self._folders: dict[str, tuple[int | None, bool]] = {}
        self._started = time.time_ns()
        self._on_write: Callable[[], object] = lambda: None
        self._handler = signal.signal(signal.SIGIO, lambda *_: self._on_write())

    def on_write(self, stop: Callable[[], object]) -> None:
        """`stop` must end the writer, which waits until then."""
        self._on_write = stop
        if self._awaited():
            stop()

    def watch_file(self, path: str) -> None:
        if path in self._files or len(self._files) >= MOST_FILES:
            return
        with contextlib.suppress(OSError):
            descriptor, is_leased = os.open(path, os.O_RDONLY | os.O_NONBLOCK), True
            try:
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except OSError as error:
                if error.errno == errno.EAGAIN and not is_model(path):
                    return os.close(descriptor)  # another program writes it, such as its log
                is_leased = False
            self._files[path] = _Held(descriptor, os.fstat(descriptor), is_leased)

    def watch_folder(self, path: str, only_models: bool = False) -> None:
        """Watch for a new entry. The folder may be made later."""
        self._folders.setdefault(path, (_changed(path), only_models))

    def watch_place(self, path: str) -> None:
        """Watch a model, or a folder for its models, since other programs use such a place too."""
        self.watch_folder(path, only_models=True)
        for model in _models_at(path):
            self.watch_file(model)

    def holds(self, path: str) -> bool:
        """Whether the path is that of a watched file, which was there before the trial."""
        return path in self._files

    def written(self) -> str | None:
        """Return a watched path that has been written to, or is about to be."""
        if path := self._awaited():
            return path
        for path, held in self._files.items():
            with contextlib.suppress(FileNotFoundError):
                now = os.stat(path)
                if (now.st_ino, now.st_mtime_ns) != (held.state.st_ino, held.state.st_mtime_ns):
                    return path
        for folder, (changed, only_models) in self._folders.items():
            if _changed(folder) != changed and (new := self._new_entry(folder, only_models)):
                return new
        return None

    def _awaited(self) -> str | None:
        """Return a file that someone waits to write."""
        for path, held in self._files.items():
            if held.is_leased and fcntl.fcntl(held.descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
                return path
        return None

    def _new_entry(self, folder: str, only_models: bool) -> str | None:
        slack = 10**7  # a file's time comes from a coarse clock
        with contextlib.suppress(OSError):
            for path in _models_at(folder) if only_models else map(str, Path(folder).iterdir()):
                is_new = os.lstat(path).st_ctime_ns > self._started - slack
                if is_new and not path.endswith("__pycache__"):
                    return path
        return None

    def close(self) -> None:
        """A rename over a model breaks no lease, but we still hold the old one, and save it."""
        for path, held in self._files.items():
            with open(held.descriptor, "rb") as old, contextlib.suppress(OSError):
                is_replaced = os.stat(path).st_ino != held.state.st_ino
                if is_replaced and is_model(path) and not os.fstat(held.descriptor).st_nlink:
                    with open(path + RESCUED, "xb") as rescued:
                        shutil.copyfileobj(old, rescued)
        self._files.clear()
        signal.signal(signal.SIGIO, self._handler)


def _changed(path: str) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return None


def _models_at(place: str) -> Iterator[str]:
    if is_model(place) and Path(place).is_file():
        yield place
    with contextlib.suppress(OSError), os.scandir(place) as entries:
        for entry in itertools.islice(entries, MOST_LISTED):
            if is_model(entry.name) and entry.is_file():
                yield entry.path

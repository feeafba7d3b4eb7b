"""Moves files on a node: gets each input once, and sends back what a trial writes."""

import contextlib
import ctypes
import os
import shutil
import struct
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock

from trialyard.core.files import STDERR, STDOUT
from trialyard.core.process import cache_folder
from trialyard.engine.backends.ray.transfer import (
    BATCH_BYTES,
    Piece,
    State,
    batches,
    contents,
    digest,
    state_of,
    walk,
    write_batch,
)
from trialyard.engine.backends.ray.uploads import MAX_DATA_FILES, Input

KEPT_SECONDS = 14 * 86400  # since a trial last asked for a copy

Ask = Callable[..., Any]


def download(ask: Ask, folder: Path, offer: str, *arguments: str) -> None:
    ask(offer, *arguments)
    while batch := ask("next_batch"):
        write_batch(folder, batch)


def local_copy(wanted: Input, ask: Ask, scratch: Path) -> Path:
    """Return the input's path on this node. The experiment's trials share the folder `scratch`."""
    store = cache_folder() / "shipped"
    copy, is_shared = store / wanted.digest, scratch / f"shared-{wanted.digest}"
    if is_shared.exists() or (not copy.exists() and _is_on_shared_disk(wanted)):
        is_shared.touch()
        return wanted.path
    store.mkdir(parents=True, exist_ok=True)
    with FileLock(copy.with_suffix(".lock")):  # of trials that start together, one asks
        if not copy.exists():
            _drop_unused(store)
            draft = copy.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            download(ask, draft, "offer_input", wanted.digest)
            if not (draft / wanted.path.name).exists():
                (draft / wanted.path.name).mkdir()  # an empty folder
            draft.rename(copy)
        os.utime(copy)
    return copy / wanted.path.name


def _is_on_shared_disk(wanted: Input) -> bool:
    with contextlib.suppress(OSError):
        files = islice(contents(wanted.path), MAX_DATA_FILES + 1)
        return wanted.path.exists() and digest(wanted.path, files) == wanted.digest
    return False


def _drop_unused(store: Path) -> None:
    for entry in store.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - entry.stat().st_mtime > KEPT_SECONDS:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def fetch_original(ask: Ask, source: str, path: Path) -> None:
    """Put a published file at `path`, if the manager's machine can get it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    before = state_of(path)
    with FileLock(path.with_name(".lock")), tempfile.TemporaryDirectory(dir=path.parent) as draft:
        if state_of(path) != before:
            return  # another trial has got it meanwhile
        download(ask, Path(draft), "offer_original", source, path.name)
        with contextlib.suppress(FileNotFoundError):
            Path(draft, path.name).replace(path)


@dataclass
class Delivery:
    """Files, log lines and a report, which take effect together with the batches staged before."""

    last_batch: list[Piece] = field(default_factory=list)
    written: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    appended: dict[str, bytes] = field(default_factory=dict)
    command: dict[str, Any] | None = None  # for the manager
    has_resumed: bool = False


def is_log(name: str) -> bool:
    """Return whether a file only grows, so that only its new end must travel."""
    return name in (STDOUT, STDERR, "trial.log") or "events.out.tfevents." in name


class Outputs:
    """Sends the changes in a trial's folder to the manager's machine."""

    def __init__(self, folder: Path, ask: Callable[..., Any]) -> None:
        """Take the files that `folder` now holds for those of an earlier run."""
        self.folder, self.ask = folder, ask
        self.sent: dict[str, State] = dict(walk(folder))
        self.seen = dict(self.sent)
        self.offsets: dict[str, int] = {}
        self.restored = ReadWatch(folder / name for name in self.sent)

    def close(self) -> None:
        self.restored.close()

    def send(self, command: dict[str, Any] | None = None, *, is_at_rest: bool) -> None:
        """Send what has changed, along with a command for the manager.

        A trial is at rest once it has ended, and while it waits for a report to be stored. At other
        times a file may be half written, so it goes only once it has stopped changing.
        """
        now = dict(walk(self.folder, _is_draft, follow=False))
        files = {name: state for name, state in now.items() if not is_log(name)}
        changed = [name for name, state in files.items() if self.sent.get(name) != state]
        ready = [name for name in changed if is_at_rest or self.seen.get(name) == files[name]]
        self.seen = files

        delivery = Delivery(command=command)
        delivery.has_resumed = bool(command) and self.restored.was_read()
        for batch in batches(self.folder, ready):
            if delivery.last_batch:
                self.ask("stage", delivery.last_batch)
            delivery.last_batch = batch
        delivery.written = [name for name in ready if state_of(self.folder / name) == files[name]]
        if len(delivery.written) == len(changed):  # else a checkpoint might go before the next came
            delivery.deleted = [name for name in self.sent if name not in files]
        self.sent |= {name: files[name] for name in delivery.written}
        for name in delivery.deleted:
            del self.sent[name]

        logs = {name: size for name, (size, _) in now.items() if is_log(name)}
        delivery.appended = self._new_ends(logs)
        if delivery != Delivery():
            self.ask("deliver", delivery)
        while rest := self._new_ends(logs):
            self.ask("deliver", Delivery(appended=rest))

    def _new_ends(self, sizes: dict[str, int]) -> dict[str, bytes]:
        ends = {}
        for name, size in sizes.items():
            if (offset := self.offsets.get(name, 0)) < size:
                with contextlib.suppress(FileNotFoundError), (self.folder / name).open("rb") as log:
                    if data := os.pread(log.fileno(), min(BATCH_BYTES, size - offset), offset):
                        ends[name], self.offsets[name] = data, offset + len(data)
        return ends


def _is_draft(name: str) -> bool:
    return name.endswith(".tmp") and name.rpartition("/")[2].startswith(".")


_ACCESS, _MODIFY, _CLOSE_NOWRITE, _ONESHOT = 0x1, 0x2, 0x10, 0x80000000  # see inotify(7)
_READ = _ACCESS | _CLOSE_NOWRITE  # a file that is mapped gives only the second
_EVENT = struct.Struct("iIII")


class ReadWatch:
    """Asks the kernel whether a retried trial has read a file of its earlier run.

    A script that goes on after its saved epochs and one that starts over both report from number 0.
    Only a file's first use counts, so one that is overwritten and then sent was not read.
    """

    def __init__(self, files: Iterable[Path]) -> None:
        """Watch the files. One that cannot be watched is taken to be read."""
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

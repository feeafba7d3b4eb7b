"""On a node: sends back what a trial writes, as it is written."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trialyard.core.files import STDERR, STDOUT
from trialyard.engine.backends.ray.read_watch import ReadWatch
from trialyard.engine.backends.ray.transfer import (
    BATCH_BYTES,
    Piece,
    State,
    batches,
    state_of,
    walk,
)


@dataclass
class Delivery:
    """Takes effect as a whole, along with the batches that were staged before it."""

    last_batch: list[Piece] = field(default_factory=list)
    written: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    appended: dict[str, bytes] = field(default_factory=dict)
    command: dict[str, Any] | None = None  # for the manager
    has_resumed: bool = False


def is_log(name: str) -> bool:
    """Whether a file only grows, so that its new end is all that must travel."""
    return name in (STDOUT, STDERR, "trial.log") or "events.out.tfevents." in name


class Outputs:
    def __init__(self, folder: Path, ask: Callable[..., Any]) -> None:
        """`folder` holds what an earlier run left."""
        self.folder, self.ask = folder, ask
        self.sent: dict[str, State] = dict(walk(folder))
        self.seen = dict(self.sent)
        self.offsets: dict[str, int] = {}
        self.restored = ReadWatch(folder / name for name in self.sent)

    def close(self) -> None:
        self.restored.close()

    def send(self, command: dict[str, Any] | None = None, *, is_at_rest: bool) -> None:
        """A trial is at rest once it has ended, and while it waits for a report to be stored.

        At other times a file may be half written, so it goes only once it has stopped changing.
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

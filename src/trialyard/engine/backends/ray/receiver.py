"""Stores the files, logs and reports that a remote trial sends, and offers it its inputs."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from trialyard.core.errors import TrialyardError
from trialyard.core.files import STDERR, STDOUT
from trialyard.engine.backends.ray.node_files import Delivery, is_log
from trialyard.engine.backends.ray.transfer import Piece, batches, inside, walk, write_batch
from trialyard.engine.backends.ray.uploads import Uploads
from trialyard.engine.nni_fixes.reporting import (
    WAITS,
    exchange,
    next_command,
    report_lost_run,
    reports_in,
)
from trialyard.results.retention import clean_up_after

STAGE = ".arriving"  # files wait there until all of a delivery has come


class Receiver:
    """A remote trial's folder, streams and channel on the manager's machine."""

    def __init__(
        self, folder: Path | None, channel: str | None, stdout: BinaryIO, stderr: BinaryIO
    ) -> None:
        """Keep the destinations. Outside an experiment there is no folder and no channel."""
        self.folder, self.channel = folder, channel
        self.streams = {STDOUT: stdout, STDERR: stderr}
        self.curve = Curve()
        self._has_written = False

    def say(self, line: str) -> None:
        """Write a line to the trial's stderr."""
        with contextlib.suppress(OSError):
            self._append(STDERR, f"{line}\n".encode(errors="replace"))

    def note(self, line: str) -> None:
        """Write a line to the trial's log, since the last on stderr is taken for an error."""
        text = f"trialyard-exec: {line}\n"
        self._append("trial.log" if self.folder else STDERR, text.encode(errors="replace"))

    def fetch_parameters(self) -> Any:
        """Return the manager's answer to a trial that asks for its parameters."""
        if not self.channel:
            return None
        if (command := next_command(self.channel)) is None:
            raise TrialyardError("the experiment has ended")
        return command

    def report_loss(self, cause: str, ends_search: str = "") -> None:
        """Tell the manager that the run was lost, so that it may run the trial again."""
        if self.channel:
            report_lost_run(cause, self.channel, ends_search)

    def report_wait(self, reason: str | None) -> None:
        """Tell the manager why the trial waits, or with None that it runs now."""
        if self.channel:
            exchange(self.channel, "PUT", {"type": WAITS, "reason": reason})

    def kept_files(self) -> list[str]:
        """Return the files that an earlier run of the trial wrote, which the next one needs."""
        files = walk(self.folder, skip=lambda name: name == f"{STAGE}/") if self.folder else ()
        return [name for name, _ in files if not is_log(name) and name not in self.streams]

    def stage(self, batch: list[Piece]) -> None:
        if self.folder:
            write_batch(self.folder / STAGE, batch)

    def deliver(self, delivery: Delivery) -> None:
        """Store a delivery. Its files go first, so that every stored metric has its checkpoint."""
        self.stage(delivery.last_batch)
        if self.folder and (delivery.last_batch or delivery.written or delivery.deleted):
            self._replace_files(self.folder, delivery)
            self._has_written = True
        for name, data in delivery.appended.items():
            self._append(name, data)
        if (command := delivery.command) and self.channel:
            if command.get("type") == "metric":
                reports = (
                    self.curve.admit(one, delivery.has_resumed) for one in reports_in(command)
                )
                if not (admitted := list(filter(None, reports))):
                    return
                command = {**command, "metric": admitted}
            exchange(self.channel, "PUT", command)

    def _replace_files(self, folder: Path, delivery: Delivery) -> None:
        for name in delivery.written:
            path = inside(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            (folder / STAGE / name).replace(path)
        for name in delivery.deleted:
            inside(folder, name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (folder / parent).rmdir()  # only if it is empty
        self.discard_staged()

    def _append(self, name: str, data: bytes) -> None:
        if stream := self.streams.get(name):
            stream.write(data)
            stream.flush()
        elif self.folder:
            path = inside(self.folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(data)

    def discard_staged(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder / STAGE, ignore_errors=True)

    def clean_up_after(self) -> None:
        """Delete the beaten trials' models, which a node cannot see."""
        if self.folder and self._has_written:
            clean_up_after(self.folder)


class Downloads:
    """Offers a run's node the files that it asks for, batch by batch."""

    def __init__(self, uploads: Uploads, receiver: Receiver, node: str) -> None:
        self._uploads, self._receiver, self._node = uploads, receiver, node
        self._batches: Iterator[list[Piece]] = iter(())

    def offer_kept_files(self) -> None:
        assert self._receiver.folder
        self._batches = batches(self._receiver.folder, self._receiver.kept_files())

    def offer_input(self, digest: str) -> None:
        folder, names = self._uploads.files[digest]
        self._receiver.note(f"sending {len(names):,} files from {folder} to {self._node}")
        self._batches = batches(folder, names)

    def offer_original(self, source: str, file: str) -> None:
        self._batches = iter(())
        if path := self._uploads.original(source, file):
            self._receiver.note(f"sending {path} to {self._node}")
            self._batches = batches(path.parent, [path.name])

    def next_batch(self) -> list[Piece] | None:
        return next(self._batches, None)


class Curve:
    """Decides where on its curve the reports of a retried trial belong.

    A retried script may start over, replay the epochs in its checkpoint, or go on after them. NNI
    numbers its reports from 0 in each case.
    """

    def __init__(self) -> None:
        self.has_final = False
        self._values: dict[int, str] = {}  # that the manager has, by number
        self._known = 0  # earlier attempts have reported the numbers below this
        self._shift: int | None = 0  # from this attempt's numbers to the trial's

    def restart(self) -> None:
        self._known = max(self._values, default=-1) + 1
        self._shift = None if self._values else 0

    def admit(self, text: str, has_resumed: bool) -> str | None:
        """Return a metric as the manager must get it, or None if the manager has it already.

        `has_resumed` says whether the trial has read a checkpoint.
        """
        metric = json.loads(text)
        if metric["type"] == "FINAL":
            self.has_final = True
            return text
        if self._shift is None:
            if not has_resumed:  # the manager replaces the curve from where it differs
                self._values, self._known = {}, 0
            counts_anew = metric["sequence"] == 0  # a script may set NNI's count itself
            self._shift = self._position(metric["value"]) if has_resumed and counts_anew else 0
        metric["sequence"] += self._shift
        if metric["sequence"] < self._known:
            return None
        self._values[metric["sequence"]] = metric["value"]
        return json.dumps(metric)

    def _position(self, value: str) -> int:
        """Return where on the curve a resumed script's first report belongs."""
        if value == self._values.get(0):
            return 0
        same = (number for number, stored in self._values.items() if stored == value)
        return max(same, default=self._known)

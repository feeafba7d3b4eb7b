"""The relay's answers to what one run of a trial asks from its node."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from trialyard.core.errors import TrialyardError
from trialyard.engine.backends.ray.receiver import Receiver
from trialyard.engine.backends.ray.session import Session
from trialyard.engine.backends.ray.transfer import Piece, batches


class Attempt:
    def __init__(self, session: Session, receiver: Receiver, key: str) -> None:
        self.session, self.receiver, self.key = session, receiver, key
        self.node = "a node"
        self.has_begun = self.has_launched = self.has_lost_node = self.was_told_to_stop = False
        self._is_over = False
        self._download: Iterator[list[Piece]] = iter(())
        self._lock = threading.Lock()  # so that nothing is stored once the attempt is over

    def answer(self, method: str, arguments: tuple) -> Any:
        if method in ("launch", "stage", "deliver"):
            with self._lock:
                if self._is_over:
                    raise TrialyardError("the trial was given up")
                return getattr(self if method == "launch" else self.receiver, method)(*arguments)
        return getattr(self, method)(*arguments)

    def begin(self, node_id: str, address: str) -> tuple[int, str, bool]:
        """The node actor's process id and folder, and whether an earlier run left files."""
        from ray.exceptions import RayError

        self.node, self.has_begun = f"node {address}", True
        self.receiver.note(f"running on {self.node}")
        try:
            return (*self.session.actor_on(node_id), bool(self.receiver.kept_files()))
        except RayError:
            self.has_lost_node = True
            raise

    def offer_kept_files(self) -> None:
        assert self.receiver.folder
        self._download = batches(self.receiver.folder, self.receiver.kept_files())

    def offer_input(self, digest: str) -> None:
        folder, names = self.session.uploads.files[digest]
        self.receiver.note(f"sending {len(names):,} files from {folder} to {self.node}")
        self._download = batches(folder, names)

    def offer_original(self, source: str, file: str) -> None:
        self._download = iter(())
        if path := self.session.uploads.original(source, file):
            self.receiver.note(f"sending {path} to {self.node}")
            self._download = batches(path.parent, [path.name])

    def next_batch(self) -> list[Piece] | None:
        return next(self._download, None)

    def launch(self) -> None:
        self.has_launched = True

    def pass_signal(self, number: int) -> bool:
        """Returns whether there is a process to take it."""
        if not self.has_launched or self._is_over:
            return False
        self.was_told_to_stop |= number in (signal.SIGINT, signal.SIGTERM)
        self._send(number)
        return True

    def close(self) -> None:
        with self._lock:
            self._is_over = True
            self.receiver.discard_staged()
        if self.has_launched:
            self._send(None)

    def _send(self, number: int | None) -> None:
        with contextlib.suppress(Exception):  # without a connection, Ray ends the task itself
            self.session.mailbox.send_signal.remote(self.key, number)

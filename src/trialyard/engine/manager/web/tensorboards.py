"""The TensorBoard servers that NNI's web UI starts for chosen trials.

Each runs this module, with its log folder and the descriptor of a socket that listens.
"""

import asyncio
import contextlib
import os
import secrets
import shutil
import signal
import socket
import sys
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.listener import Listener, listen
from trialyard.core.server import serve
from trialyard.engine.backends.processes import ProcessGroup

PORTS = range(6006, 6506)


class Tensorboards:
    """Starts and stops them, and lists them as NNI's routes do."""

    def __init__(self, experiment: Path, token: str) -> None:
        self._folder, self._token = experiment / "tensorboard", token
        self.tasks: dict[str, dict[str, Any]] = {}  # as NNI's routes give them
        self._servers: dict[str, tuple[ProcessGroup, asyncio.Task[None]]] = {}

    def start(self, trials: dict[str, tuple[int, Path]]) -> dict[str, Any]:
        """Start a server for some trials, each given by its id with its number and folder."""
        # One folder of links, since --logdir_spec breaks on commas and lacks the projector.
        links = self._folder / (id_ := secrets.token_hex(4))
        links.mkdir(parents=True)
        logs = [folder / "tensorboard" for _, folder in trials.values()]
        for (trial_id, (number, _)), log in zip(trials.items(), logs, strict=True):
            log.mkdir(parents=True, exist_ok=True)
            (links / f"{number}-{trial_id}").symlink_to(log)
        listener = listen(None, PORTS)
        with listener.socket:  # a browser waits in its queue until the server is up
            descriptor, port = listener.socket.fileno(), listener.port
            group = ProcessGroup(
                [sys.executable, "-P", "-m", __name__, str(links), str(descriptor)],
                pass_fds=[descriptor],
                env=os.environ | {"TRIALYARD_TOKEN": self._token},
            )
        self.tasks[id_] = {"id": id_, "status": "RUNNING", "trialJobIdList": list(trials)}
        self.tasks[id_] |= {"trialLogDirectoryList": list(map(str, logs))}
        self.tasks[id_] |= {"pid": group.pid, "port": str(port)}
        self._servers[id_] = group, asyncio.create_task(self._clear_after(group, id_))
        return self.tasks[id_]

    async def _clear_after(self, group: ProcessGroup, id_: str) -> None:
        await group.wait()
        shutil.rmtree(self._folder / id_, ignore_errors=True)
        if self.tasks[id_]["status"] != "STOPPED":
            self.tasks[id_]["status"] = "ERROR"

    def task(self, id_: str) -> dict[str, Any]:
        if id_ not in self.tasks:
            raise InputError("Tensorboard task not found")
        return self.tasks[id_]

    async def stop(self, id_: str) -> dict[str, Any]:
        self.task(id_)["status"] = "STOPPED"
        group, cleared = self._servers[id_]
        group.send_signal(signal.SIGKILL)
        with contextlib.suppress(OSError):
            await cleared
        return self.tasks[id_]

    async def stop_all(self) -> None:
        await asyncio.gather(*map(self.stop, self.tasks))


def main(logdir: str, descriptor: str) -> None:
    """Serve TensorBoard behind the access rule. TRIALYARD_TOKEN holds any token."""
    from tensorboard import program
    from uvicorn.middleware.wsgi import WSGIMiddleware

    listener = Listener(
        socket.socket(fileno=int(descriptor)), os.environ.get("TRIALYARD_TOKEN", "")
    )

    def serve_guarded(app: Any, _flags: object) -> None:
        serve(WSGIMiddleware(app), listener)
        sys.exit()

    board = program.TensorBoard(server_class=serve_guarded)
    # The fast loader would serve the same data to anyone, on a port of its own.
    board.configure(logdir=logdir, load_fast="false")
    board.main()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""One process per experiment, on the manager's machine, which holds the connection to Ray."""

import contextlib
import logging
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import psutil

from trialyard.engine.backends.ray.remote_trial import RemoteTrial
from trialyard.engine.backends.ray.session import Session
from trialyard.engine.backends.warm import wire
from trialyard.engine.config.cluster import split_flags

POLL_SECONDS = 0.1
RETRY_AFTER_SECONDS = 30  # for so long a failure to connect stands, and then a new relay may try
SHUTDOWN_SECONDS = 3


class Relay:
    def __init__(self, descriptor: str, manager: str, log: str, *arguments: str) -> None:
        self.listener = socket.socket(fileno=int(descriptor))
        self.listener.set_inheritable(False)
        self.path = self.listener.getsockname()
        self.manager = psutil.Process(int(manager))
        self.manager_environment = self.manager.environ()
        self.scratch = Path(tempfile.mkdtemp(prefix="trialyard-relay-"))
        self.session = Session(*split_flags(list(arguments)), on_loss=self.leave)
        self.leaving = threading.Lock()
        with open(log, "ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)

    def run(self) -> NoReturn:
        _in_background(self.accept_trials)
        _in_background(self.end_with_experiment)
        self.session.open(self.scratch)  # Ray wants the main thread
        shutil.rmtree(self.scratch, ignore_errors=True)
        if self.session.failure:
            time.sleep(RETRY_AFTER_SECONDS)
            self.leave()
        while True:
            time.sleep(3600)

    def accept_trials(self) -> None:
        while True:
            try:
                proxy = self.listener.accept()[0]
            except OSError:  # too many open files, until a trial ends
                time.sleep(POLL_SECONDS)
            else:
                _in_background(self.serve, proxy)

    def serve(self, proxy: socket.socket) -> None:
        with proxy, contextlib.suppress(OSError, EOFError):
            request, streams = wire.receive_request(proxy)
            with open(streams[0], "wb") as stdout, open(streams[1], "wb") as stderr:
                wire.send(proxy, {})
                if proxy.recv(1) != wire.READY:
                    return
                trial = RemoteTrial(self.session, request, self.manager_environment, stdout, stderr)
                _in_background(trial.forward_signals, proxy)
                wire.send(proxy, {"exit": trial.run()})

    def end_with_experiment(self) -> None:
        with contextlib.suppress(psutil.Error):
            while self.manager.is_running() and self.manager.status() != psutil.STATUS_ZOMBIE:
                time.sleep(POLL_SECONDS)
        self.leave()

    def leave(self) -> NoReturn:
        """Ray ends a job's tasks and actors once its driver has left."""
        self.leaving.acquire()
        with contextlib.suppress(OSError):
            os.unlink(self.path)
        shutil.rmtree(self.scratch, ignore_errors=True)
        _in_background(self.session.close).join(SHUTDOWN_SECONDS)
        os._exit(0)


def _in_background(function: Callable, *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _allow_many_files() -> None:
    import resource

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a trial takes three


if __name__ == "__main__":
    logging.basicConfig(format="[%(asctime)s] %(levelname)s %(message)s")
    _allow_many_files()
    Relay(*sys.argv[1:]).run()

"""Puts the manager's parts together, and runs them until it is stopped."""

import argparse
import asyncio
import gc
import json
import logging
import os
import signal
import socket
import sqlite3
import sys
import threading
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import DATABASE
from trialyard.engine.backends.base import Backend
from trialyard.engine.backends.local import LocalBackend
from trialyard.engine.backends.servers import Servers
from trialyard.engine.config.cluster import slurm_of
from trialyard.engine.manager.loop import Manager
from trialyard.engine.manager.past import CHANGEABLE, Past, past_of
from trialyard.engine.manager.store import connect, now, read_environments, read_profile
from trialyard.engine.runner.dashboard import Dashboard

OWNER_SECONDS = 0.5  # between looks at whether the command that owns the search is still there


def serve(
    flags: argparse.Namespace, handover: dict[str, Any], folder: Path, servers: Servers | None
) -> int:
    """Run the manager until it is stopped, and return the exit code."""
    _start_logging(folder, flags)
    os.chdir(folder / "log")  # where NNI runs its tuners
    sys.setswitchinterval(0.001)  # so that a busy tuner keeps no report waiting
    return asyncio.new_event_loop().run_until_complete(_serve(flags, handover, folder, servers))


async def _serve(
    flags: argparse.Namespace, handover: dict[str, Any], folder: Path, servers: Servers | None
) -> int:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    with open(handover["answer"], "w") as answer:
        try:
            manager = _manager(flags, handover, folder, servers)
            await manager.open()
        except (TrialyardError, sqlite3.Error, OSError) as error:
            json.dump({"error": f"cannot open the experiment in {folder}: {error}"}, answer)
            return 1
        dashboard = None if handover["owner"] else _dashboard(folder)  # an owner has its own
        json.dump({"dashboard": dashboard and dashboard.address}, answer)
    _import_nni(folder, flags)
    if not sys.stdin.read():
        return 1  # the launcher was killed before it had listed us, so no command could stop us
    await manager.start()

    from trialyard.engine.manager.web.app import WebServer

    sockets = [socket.socket(fileno=descriptor) for descriptor in handover["sockets"]]
    web = WebServer(manager, stop.set, flags.url_prefix or "", handover["token"], sockets)
    await web.start()
    if dashboard:
        web.dashboard = dashboard.address
        threading.Thread(target=_offer, args=[dashboard], name="dashboard", daemon=True).start()
    gc.freeze()  # what has loaded stays, and need not be searched for cycles again and again
    stopped, owner = asyncio.create_task(stop.wait()), handover["owner"]
    while not stopped.done() and owner in (None, os.getppid()):
        await asyncio.wait([stopped], timeout=OWNER_SECONDS)
    await manager.stop()
    await web.stop()
    return 0


def _manager(
    flags: argparse.Namespace, handover: dict[str, Any], folder: Path, servers: Servers | None
) -> Manager:
    config, is_new, only_views = (
        handover["config"],
        flags.action == "create",
        flags.action == "view",
    )
    connection = connect(folder / DATABASE, is_new=is_new, is_read_only=only_views)
    profile = {"params": config, "id": folder.name, "execDuration": 0, "logDir": str(folder)}
    profile |= {"startTime": now(), "nextSequenceId": 0, "revision": 0}
    past = Past()
    if not is_new:
        profile = read_profile(connection)
        is_fixed = only_views or config.get("experimentType") == "nas"  # its script changes it
        changes = {key: config.get(key) for key in ([] if is_fixed else CHANGEABLE)}
        stored = profile["params"] | changes
        config.clear()  # in place, since the servers follow it
        config.update({key: value for key, value in stored.items() if value is not None})
        profile["params"] = config
        past = past if only_views else past_of(folder, read_environments(connection))
    return Manager(
        folder,
        profile,
        connection,
        _backend(config, folder, servers),
        past=past,
        retries=handover["retries"],
        has_own_tuner=not flags.tuner_command_channel,
        only_views=only_views,
    )


def _backend(config: dict[str, Any], folder: Path, servers: Servers | None) -> Backend:
    if servers and (slurm := slurm_of(config["trainingService"]["trialCommand"])):
        from trialyard.engine.backends.slurm.backend import SlurmBackend

        return SlurmBackend(config, folder, slurm)
    if servers:
        return LocalBackend(config, folder, servers)
    from trialyard.engine.backends.ssh import SshBackend

    return SshBackend(config, folder)


def _dashboard(folder: Path) -> Dashboard | None:
    """Return the search's dashboard, which starts when a browser first asks for it.

    Its server ends by itself once we have, and any open page has the final result.
    """
    try:
        return Dashboard(folder, dict(os.environ))
    except InputError:  # no port is free
        return None


def _offer(dashboard: Dashboard) -> None:
    while True:
        dashboard.wait(OWNER_SECONDS)


def _start_logging(folder: Path, flags: argparse.Namespace) -> None:
    logger = logging.getLogger("NNIManager")
    logger.propagate, logging.raiseExceptions = False, False  # a full disk loses only the line
    logger.setLevel("DEBUG" if flags.log_level == "trace" else flags.log_level.upper())
    handlers: list[logging.Handler] = [logging.FileHandler(folder / "log" / "nnimanager.log")]
    if flags.foreground == "true":
        handlers.append(logging.StreamHandler(sys.stdout))
    for handler in handlers:
        line = "[%(asctime)s] %(levelname)s (%(name)s) %(message)s"
        handler.setFormatter(logging.Formatter(line, "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)
    logger.info("The manager starts, to %s %s", flags.action, folder.name)


def _import_nni(folder: Path, flags: argparse.Namespace) -> None:
    """Import NNI as its tuner process would, before two threads can race to."""
    (folder / "checkpoint").mkdir(exist_ok=True)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.update(
        SDK_PROCESS="dispatcher",
        NNI_MODE="resume" if flags.action == "resume" else "start",
        NNI_CHECKPOINT_DIRECTORY=str(folder / "checkpoint"),
        NNI_LOG_DIRECTORY=str(folder / "log"),
        NNI_LOG_LEVEL=flags.log_level,
        NNI_TUNER_COMMAND_CHANNEL="in this process",
    )
    import nni.__main__  # noqa: F401

"""Starts NNI's manager with the repairs in `manager/`.

NNI waits 3 s for it however busy the machine is, and gives trials whichever `python` is on PATH.
It lets two managers share one database.
"""

import contextlib
import json
import logging
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from trialyard.config.retries import settle_retries
from trialyard.core.layout import DATABASE, LATEST, WORKSPACES
from trialyard.core.objective import ASSUMED, DIRECTION_VARIABLE, SCORE, SCORE_VARIABLE, Objective
from trialyard.core.space import has_one_point
from trialyard.core.status import Status
from trialyard.errors import InputError, TrialyardError
from trialyard.host import activated_path, usable_cores
from trialyard.locks import FolderLock
from trialyard.patches.access import issue_token, ui_address
from trialyard.patches.lost_runs import IO_ERRORS
from trialyard.patches.resume import ADDED_TRIAL, past_of
from trialyard.patches.tools import replace
from trialyard.results import environment
from trialyard.results.activity import lock_experiment, refuse_in_use
from trialyard.results.code import accept_edits
from trialyard.results.ending import OUTSIDE_SIGNALS
from trialyard.results.provenance import record_start
from trialyard.web.listener import LOOPBACK, PortInUse, bind, chosen_host

_logger = logging.getLogger("nni.experiment")


def _require_free_port(port: int) -> None:
    try:
        for host in {LOOPBACK, chosen_host()}:
            bind(host, port).close()
    except PortInUse as error:
        advice = "or stop the experiment that has it (nnictl experiment list)"
        raise InputError(f"{error}, {advice}") from None


def _tuner_variables(config: dict[str, Any]) -> dict[str, str]:
    """What trials and the dispatcher need to know of the tuner."""
    from trialyard.config.algorithms import is_custom

    objective = Objective.of_config(config)
    is_users = config.get("experimentType") != "nas" and is_custom(config.get("tuner", {}))
    return {
        "TRIALYARD_CUSTOM_TUNER": "1" if is_users else "",
        DIRECTION_VARIABLE: objective.direction if objective else "",
        SCORE_VARIABLE: objective.metrics[0] if objective and objective.metrics[0] != SCORE else "",
    }


def _local_trials(args: Any, config: dict[str, Any]) -> dict[str, Any] | None:
    if args.action == "view" or args.mode != "local":
        return None
    return {
        "command": config["trainingService"]["trialCommand"],
        "cwd": config["trainingService"]["trialCodeDirectory"],
        "concurrency": config["trialConcurrency"],
    }


def _for_manager(args: Any, config: dict[str, Any], is_owner: bool) -> dict[str, Any]:
    folder = Path(args.experiments_directory, args.experiment_id)
    return {
        "pid": os.getpid(),
        "python": args.python_interpreter,
        "folder": str(folder),
        "workspaces": str(folder / WORKSPACES),
        "localTrials": _local_trials(args, config),
        "isOwner": is_owner,
        "cores": usable_cores(),
        "ended": [status for status in Status if status.has_ended],
        "retries": 0 if args.action == "view" else settle_retries(folder),
        "outsideSignals": OUTSIDE_SIGNALS,
        "ioErrors": IO_ERRORS,
        "needsParameters": not has_one_point(config.get("searchSpace")),
        "requirements": [
            one._asdict() for one in (Objective.of_config(config) or ASSUMED).requirements
        ],
        "addedTrial": ADDED_TRIAL,
        "past": past_of(folder, config) if args.action == "resume" else None,
    }


def _spawn(
    args: Any, config: dict[str, Any], log: Path | None, is_owner: bool, lock: FolderLock
) -> subprocess.Popen[bytes]:
    """The lock is the manager's stdin, because Node's children inherit any high descriptor."""
    import nni_node

    folder = Path(nni_node.__path__[0])
    command = [folder / "node", "--max-old-space-size=4096", "--max-semi-space-size=2"]
    command += ["--require", Path(__file__).with_name("manager") / "index.js", folder / "main.js"]
    experiment = Path(args.experiments_directory, args.experiment_id)
    if args.action == "create":
        environment.record(experiment)
    env = {
        **(environment.restored(experiment) if args.action == "resume" else os.environ),
        **_tuner_variables(config),
        "PATH": activated_path(),
        "TRIALYARD_TOKEN": issue_token(args.port),
    }
    with contextlib.ExitStack() as files:
        handover = files.enter_context(tempfile.TemporaryFile("w+"))
        json.dump(_for_manager(args, config, is_owner), handover)
        handover.seek(0)
        stdout, stderr = (
            files.enter_context((log / f"nnictl_{name}.log").open("ab")) if log else None
            for name in ("stdout", "stderr")
        )
        return subprocess.Popen(
            command + args.to_command_line_args(),
            stdin=lock.fileno(),
            stdout=stdout,
            stderr=stderr,
            cwd=folder,
            env=env | {"TRIALYARD_LAUNCHER_FD": str(handover.fileno())},
            pass_fds=[handover.fileno()],
            start_new_session=True,
        )


def _wait_until_ready(manager: subprocess.Popen[bytes], args: Any, rest: Any, log: Path) -> None:
    while manager.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            socket.create_connection((LOOPBACK, args.port)).close()  # far cheaper than what follows
            # Another program may have taken the port meanwhile, so see that it is ours.
            sockets = psutil.Process(manager.pid).net_connections("tcp")
            if any(held.status == psutil.CONN_LISTEN for held in sockets):
                rest.get(args.port, "/check-status", args.url_prefix)  # not JSON until ready
                return
        time.sleep(0.02)
    raise TrialyardError(f"NNI's manager ended as it started; the logs in {log} say why")


def start_patched_manager(launcher: ModuleType) -> None:
    @replace(launcher)
    def start_experiment(
        action: str,
        exp_id: str,
        config: Any,
        port: int,
        debug: bool,
        run_mode: Any,
        url_prefix: str | None,
        tuner_command_channel: str | None = None,
        tags: list[str] | None = None,
        is_owner: bool = False,  # of the manager, which then stops if this process is killed
    ) -> subprocess.Popen[bytes]:
        prefix = (url_prefix or "").strip("/") or None
        foreground = run_mode.value == "foreground"
        args = launcher.NniManagerArgs(
            action, exp_id, config, port, debug, foreground, prefix, tuner_command_channel
        )
        args.log_level = args.log_level.replace("fatal", "critical")  # the manager's word for it
        folder = Path(args.experiments_directory, exp_id)
        refuse_in_use(folder)  # before the port, which its holder may have too
        if action == "create" and (folder / DATABASE).exists():
            raise InputError(f"{exp_id} already exists; resume it, or use another id")
        _require_free_port(port)
        if action != "view" and args.mode != "local":
            _require_free_port(port + 1)
            _logger.warning(
                "The %s platform's workers dial in, so the manager listens on every interface, "
                "with no login. Whoever reaches port %d can run code as you.",
                args.mode,
                port,
            )
        log, settings = folder / "log", config.json()
        with lock_experiment(folder) as lock:
            log.mkdir(exist_ok=True)
            if action == "resume":
                accept_edits(folder)
            with contextlib.suppress(OSError):
                latest = folder.with_name(LATEST)
                latest.unlink(missing_ok=True)
                latest.symlink_to(exp_id, target_is_directory=True)

            verb = {"resume": "Resuming", "view": "Opening"}.get(action, "Creating")
            _logger.info("%s experiment, Experiment ID: ${CYAN}%s", verb, exp_id)
            is_detached = run_mode.value == "detach"
            manager = _spawn(args, settings, log if is_detached else None, is_owner, lock)
            lock.hand_over(manager.pid)
        try:
            _wait_until_ready(manager, args, launcher.rest, log)
            if action != "view":
                record_start(folder, usable_cores())
            launcher.Experiments().add_experiment(
                exp_id,
                port,
                int(time.time() * 1000),
                args.mode,
                config.experiment_name,
                pid=manager.pid,
                logDir=config.experiment_working_directory,
                tag=tags or [],
                prefixUrl=prefix,
                webuiUrl=[ui_address(port, prefix)],
            )
            launcher.rest.post(port, "/experiment", settings, prefix)
        except BaseException:
            manager.kill()
            manager.wait()  # for its lock
            raise
        return manager

"""Starts trialyard's manager wherever NNI would start its own.

NNI waits 3 s for it however busy the machine is, and gives trials whichever `python` is on PATH.
It lets two managers share one database.
"""

import contextlib
import json
import logging
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import DATABASE, LATEST
from trialyard.core.listener import LOOPBACK, PortInUse, bind, chosen_host, to_print
from trialyard.core.objective import DIRECTION_VARIABLE, SCORE, SCORE_VARIABLE, Objective
from trialyard.core.process import PRECISION_VARIABLE, activated_path, usable_cores
from trialyard.engine.config.trials import check_slurm, settle_retries
from trialyard.engine.nni_fixes.access import issue_token, ui_address
from trialyard.engine.nni_fixes.hook import replace
from trialyard.engine.nni_fixes.registries import MANAGER
from trialyard.results.code import accept_edits
from trialyard.results.folders import lock_experiment, refuse_in_use
from trialyard.results.provenance import (
    record_environment,
    record_start,
    restore_environment,
    search_precision,
)

_logger = logging.getLogger("nni.experiment")


def _listen(port: int, closing: contextlib.ExitStack) -> list[socket.socket]:
    """Listen on the chosen host, and on loopback too, which `nnictl` always dials."""
    host = chosen_host()
    hosts = [host] if host in (LOOPBACK, "localhost", "0.0.0.0") else [host, LOOPBACK]
    try:
        return [closing.enter_context(bind(one, port)) for one in hosts]
    except PortInUse as error:
        advice = "or stop the experiment that has it (nnictl experiment list)"
        raise PortInUse(f"{error}, {advice}") from None


def _tuner_variables(config: dict[str, Any]) -> dict[str, str]:
    """Return the variables that tell trials and the dispatcher about the tuner."""
    from trialyard.engine.config.algorithms import is_custom

    objective = Objective.of_config(config)
    is_users = config.get("experimentType") != "nas" and is_custom(config.get("tuner", {}))
    return {
        "TRIALYARD_CUSTOM_TUNER": "1" if is_users else "",
        DIRECTION_VARIABLE: objective.direction if objective else "",
        SCORE_VARIABLE: objective.metrics[0] if objective and objective.metrics[0] != SCORE else "",
    }


def _spawn(
    args: Any, config: dict[str, Any], log: Path | None, descriptors: list[int]
) -> subprocess.Popen[bytes]:
    """Start the manager's process.

    The manager starts no trial until its stdin says that it is listed, and ends without that.
    """
    folder = Path(args.experiments_directory, args.experiment_id)
    if args.action == "create":
        record_environment(folder)
    own = restore_environment(folder) if args.action == "resume" else os.environ
    env = {**own, **_tuner_variables(config), "PATH": activated_path()}
    env[PRECISION_VARIABLE] = search_precision(folder, args.action == "create")
    with contextlib.ExitStack() as files:
        stdout, stderr = (
            files.enter_context((log / f"nnictl_{name}.log").open("ab")) if log else None
            for name in ("stdout", "stderr")
        )
        return subprocess.Popen(
            [sys.executable, "-P", "-m", MANAGER, *args.to_command_line_args()],
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            env=env,
            pass_fds=descriptors,
            start_new_session=True,
        )


def _hand_over(
    manager: subprocess.Popen[bytes], handover: dict[str, Any], answer: int, log: Path
) -> str | None:
    """Wait until the manager has stored its start, and return its dashboard's address."""
    assert manager.stdin
    with contextlib.suppress(BrokenPipeError):
        manager.stdin.write(f"{json.dumps(handover)}\n".encode())
        manager.stdin.flush()
    with open(answer, closefd=False) as pipe:
        ended = {"error": f"the manager ended as it started; the logs in {log} say why"}
        said = json.loads(text) if (text := pipe.read()) else ended
    if "error" in said:
        raise TrialyardError(said["error"])
    return said["dashboard"]


def start_patched_manager(launcher: ModuleType) -> None:
    """Replace NNI's start of its Node program with the start of our manager."""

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
        if args.mode not in ("local", "remote") and action != "view":
            from trialyard.engine.config.loading import left_to_stock_nni

            raise InputError(left_to_stock_nni(args.mode))
        log, settings = folder / "log", config.json()
        if action == "resume" and args.mode == "local":  # a new config has been checked
            check_slurm(settings["trainingService"]["trialCommand"])
        with contextlib.ExitStack() as closing:
            sockets = [one.fileno() for one in _listen(port, closing)]
            lock = closing.enter_context(lock_experiment(folder))
            _prepare(folder, action)
            answer, its_answer = os.pipe()
            closing.callback(os.close, answer)
            handover = {
                "config": settings,
                "retries": 0 if action == "view" else settle_retries(folder),
                "token": issue_token(port),
                "owner": os.getpid() if is_owner else None,
                "lock": lock.fileno(),
                "sockets": sockets,
                "answer": its_answer,
            }
            try:
                descriptors = [lock.fileno(), its_answer, *sockets]
                manager = _spawn(
                    args, settings, log if run_mode.value == "detach" else None, descriptors
                )
            finally:
                os.close(its_answer)
            lock.hand_over(manager.pid)
            try:
                dashboard = _hand_over(manager, handover, answer, log)
                assert manager.stdin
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
                manager.stdin.write(b"listed")
                manager.stdin.close()
            except BaseException:
                manager.kill()
                manager.wait()  # for its lock
                raise
        if action != "view":
            precision = search_precision(folder, action == "create")
            record_start(
                folder, usable_cores(), precision, getattr(config, "trial_command", "") or ""
            )
        if dashboard:
            print(f"Dashboard: {to_print(dashboard)}", flush=True)
        return manager


def _prepare(folder: Path, action: str) -> None:
    (folder / "log").mkdir(exist_ok=True)
    if action == "resume":
        accept_edits(folder)
    with contextlib.suppress(OSError):
        latest = folder.with_name(LATEST)
        latest.unlink(missing_ok=True)
        latest.symlink_to(folder.name, target_is_directory=True)
    verb = {"resume": "Resuming", "view": "Opening"}.get(action, "Creating")
    _logger.info("%s experiment, Experiment ID: ${CYAN}%s", verb, folder.name)

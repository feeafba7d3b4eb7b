"""Connects to a Ray cluster, and checks that it can run a search before that starts."""

import contextlib
import json
import logging
import os
import re
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil

from trialyard.core.errors import InputError, TrialyardError, install_command
from trialyard.core.text import counted
from trialyard.engine.config.cluster import Cluster, amounts, split_flags

CONNECT_SECONDS = 5
TRIES = 3
TOKEN_ADVICE = "copy ~/.ray/auth_token from the head, or set RAY_AUTH_TOKEN"


def require_ray() -> None:
    if not (find_spec("ray") and find_spec("grpc") and find_spec("pathspec")):
        raise InputError(f"--ray needs Ray; run: {install_command('ray')}")


def connect(cluster: Cluster, code: Path | None = None) -> None:
    """Join the cluster, or raise one error that says why not. Ray unpacks `code` on each node."""
    require_ray()
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a lost connection starts a cluster here
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # nodes use the Python that they have
    _check_address(cluster)
    import ray

    for tries_left in reversed(range(TRIES)):
        try:
            ray.init(
                cluster.address,
                runtime_env={"working_dir": str(code)} if code else None,
                log_to_driver=False,
                logging_level=logging.WARNING,
            )
            return
        except Exception as error:  # Ray's depend on the kind of address, and some are gRPC's
            logging.exception("cannot connect")
            # The process that the head starts for each client now and then dies at once.
            problem, was_aborted = (
                translate_error(error, cluster),
                type(error) is ConnectionAbortedError,
            )
            if isinstance(problem, InputError) or not (was_aborted and tries_left):
                raise problem from None
            ray.shutdown()


def _check_address(cluster: Cluster) -> None:
    """Check the address and the token, since Ray would try for minutes and blame another cause."""
    try:
        socket.create_connection((cluster.host, cluster.port), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"no Ray cluster answers at {cluster.address} ({reason})") from None
    token_file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray/auth_token")
    has_token = os.environ.get("RAY_AUTH_TOKEN") or os.access(token_file, os.R_OK)
    if os.environ["RAY_AUTH_MODE"].lower() == "token" and not has_token:
        raise InputError(f"this machine has no token for Ray in {token_file}; {TOKEN_ADVICE}")
    if not cluster.is_client and not any(map(_is_raylet, psutil.process_iter())):
        raise InputError(
            f"--ray {cluster.address} works only on a node of the cluster, and this machine is "
            f"none; use ray://{cluster.address.rpartition(':')[0]}:10001"
        )


def _is_raylet(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.name() == "raylet"
    return False


def translate_error(error: BaseException, cluster: Cluster) -> TrialyardError:
    """Return one line for an error of Ray's, which may be wrapped in others and in tracebacks."""
    from ray.exceptions import AuthenticationError

    causes = [error]
    while (earlier := causes[-1].__cause__ or causes[-1].__context__) and earlier not in causes:
        causes.append(earlier)
    where = f"the Ray cluster at {cluster.address}"
    if any(isinstance(cause, AuthenticationError) for cause in causes):
        return InputError(f"{where} refused this machine's token; {TOKEN_ADVICE}")
    # Ray has no type or field for these two: they come from another machine as a traceback.
    text = "\n".join(map(str, causes))
    if len(versions := re.findall(r"Ray: (\S+)\s+Python: (\S+)", text)) >= 2:
        there, here = (f"Ray {ray} on Python {python}" for ray, python in versions[:2])
        return InputError(f"{where} runs {there}, and this machine {here}; they must match")
    if missing := re.search(r"No module named '([\w.]+)'", text):
        return InputError(
            f"a node of {where} lacks {missing[1]}; install this machine's version of "
            "trialyard on every node, with `pip install '.[ray]'` in its clone"
        )
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
    return TrialyardError(f"{where} failed: {lines[-1 if 'Traceback' in str(error) else 0]:.500}")


def node_sizes() -> list[tuple[float, float]]:
    """Return the numbers of CPUs and GPUs of each live node."""
    import ray

    owned = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [(some.get("CPU", 0), some.get("GPU", 0)) for some in owned]


def no_suitable_node(cluster: Cluster, sizes: list[tuple[float, float]]) -> InputError:
    kinds = sorted(set(sizes), reverse=True)
    return InputError(
        f"each trial needs {cluster.needs}, and no node of the Ray cluster at {cluster.address} "
        f"has that (they have {'; '.join(amounts(*kind) for kind in kinds[:5])}); "
        "lower --cpus or --gpus, or add a node"
    )


TIMEOUT_SECONDS = 120


def query_node_sizes(cluster: Cluster) -> list[tuple[float, float]]:
    """Return each node's CPUs and GPUs. A separate process asks, since Ray prints much."""
    command = [sys.executable, "-P", "-m", __name__, *cluster.flags(), "SCRIPT"]
    try:
        asked = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_SECONDS
        )
        answer = json.loads(asked.stdout.splitlines()[-1])
    except (subprocess.TimeoutExpired, IndexError, ValueError):
        raise TrialyardError(f"the Ray cluster at {cluster.address} gives no answer") from None
    if "error" in answer:
        raise (InputError if asked.returncode == 2 else TrialyardError)(answer["error"])
    return [(cpus, gpus) for cpus, gpus in answer["sizes"]]


def check_capacity(cluster: Cluster, concurrency: int) -> None:
    capacity = cluster.capacity(query_node_sizes(cluster))
    if capacity != concurrency:
        print(
            f"note: the cluster fits {counted(capacity, 'trial')} at once, "
            f"and the search runs {concurrency}",
            file=sys.stderr,
        )


def _answer(cluster: Cluster) -> tuple[dict[str, object], int]:
    try:
        connect(cluster)
        if not cluster.capacity(sizes := node_sizes()):
            raise no_suitable_node(cluster, sizes)
    except TrialyardError as error:
        return {"error": str(error)}, error.exit_code
    import ray

    ray.shutdown()
    return {"sizes": sizes}, 0


if __name__ == "__main__":
    answer, exit_code = _answer(split_flags(sys.argv[1:])[0])
    print(f"\n{json.dumps(answer)}", flush=True)
    os._exit(exit_code)

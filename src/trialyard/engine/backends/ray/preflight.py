"""For commands that start a search: tries the cluster first, and sends a config's trials to it."""

import json
import os
import re
import shlex
import subprocess
import sys
from typing import Any

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.text import counted
from trialyard.engine.backends.ray.connection import connect, node_sizes, too_small
from trialyard.engine.config.cluster import Cluster, split_flags

TIMEOUT_SECONDS = 120
_PYTHON = re.compile(r"(?<![^\s;&|(])(?:[\w./~-]*/)?(?:trialyard-exec|python[\d.]*)(?=\s)")


def query_node_sizes(cluster: Cluster) -> list[tuple[float, float]]:
    """Each node's CPUs and GPUs. A process of its own asks, since Ray prints much."""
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


def move_to_cluster(config: Any, cluster: Cluster) -> None:
    """Rewrite the command of an NNI config, which the experiment stores, so a resume has it too."""
    service = config.training_service
    if getattr(service, "platform", None) != "local":
        raise InputError("--ray needs `trainingService: {platform: local}`")
    holder = config if config.trial_command else service
    holder.trial_command = on_cluster(holder.trial_command, cluster)
    check_capacity(cluster, config.trial_concurrency)


def check_capacity(cluster: Cluster, concurrency: int) -> None:
    capacity = cluster.capacity(query_node_sizes(cluster))
    if capacity != concurrency:
        print(
            f"note: the cluster fits {counted(capacity, 'trial')} at once, "
            f"and the search runs {concurrency}",
            file=sys.stderr,
        )


def on_cluster(command: str, cluster: Cluster) -> str:
    """A trial command with `trialyard-exec --ray ...` for its Python."""
    found = list(_PYTHON.finditer(command))
    if len(found) != 1:
        raise InputError(
            "--ray needs a trialCommand that runs python or trialyard-exec once; in this one, "
            f"write `trialyard-exec {shlex.join(cluster.flags())}` where it belongs"
        )
    before, after = command[: found[0].start()], command[found[0].end() :]
    if re.match(r"(\s+-u)?\s+--(ray|cpus|gpus)\b", after):
        raise InputError("the trialCommand has its own --ray; change it there, or remove it")
    return f"{before}trialyard-exec {shlex.join(cluster.flags())}{after}"


def _answer(cluster: Cluster) -> tuple[dict[str, object], int]:
    try:
        connect(cluster)
        if not cluster.capacity(sizes := node_sizes()):
            raise too_small(cluster)
    except TrialyardError as error:
        return {"error": str(error)}, error.exit_code
    import ray

    ray.shutdown()
    return {"sizes": sizes}, 0


if __name__ == "__main__":
    answer, exit_code = _answer(split_flags(sys.argv[1:])[0])
    print(f"\n{json.dumps(answer)}", flush=True)
    os._exit(exit_code)

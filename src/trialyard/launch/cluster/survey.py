"""For commands that start a search: tries the cluster first, and sends a config's trials to it."""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass

from trialyard.errors import InputError, TrialyardError
from trialyard.launch.cluster.connection import connect, count_seats, node_sizes, too_small
from trialyard.launch.cluster.flags import Cluster, split_flags

PATIENCE_SECONDS = 120
_PYTHON = re.compile(r"(?<![^\s;&|(])(?:[\w./~-]*/)?(?:trialyard-exec|python[\d.]*)(?=\s)")


@dataclass(frozen=True)
class Capacity:
    seats: int  # trials at once
    most_cpus: float  # of a node that suits a trial


def survey(cluster: Cluster) -> Capacity:
    """Asks in a process of its own, since Ray prints much, and keeps its connection."""
    command = [sys.executable, "-P", "-m", __name__, *cluster.flags(), "SCRIPT"]
    try:
        asked = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE_SECONDS
        )
        answer = json.loads(asked.stdout.splitlines()[-1])
    except (subprocess.TimeoutExpired, IndexError, ValueError):
        raise TrialyardError(f"the Ray cluster at {cluster.address} gives no answer") from None
    if "error" in answer:
        raise (InputError if asked.returncode == 2 else TrialyardError)(answer["error"])
    return Capacity(**answer)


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
        if not (seats := count_seats(cluster)):
            raise too_small(cluster)
    except TrialyardError as error:
        return {"error": str(error)}, error.exit_code
    import ray

    most_cpus = max(cpus for cpus, gpus in node_sizes() if gpus >= cluster.gpus)
    ray.shutdown()
    return {"seats": seats, "most_cpus": most_cpus}, 0


if __name__ == "__main__":
    facts, exit_code = _answer(split_flags(sys.argv[1:])[0])
    print(f"\n{json.dumps(facts)}", flush=True)
    os._exit(exit_code)

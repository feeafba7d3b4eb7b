"""Stands for `trialyard-exec` once, to start a trial command's server and tell the manager of it.

The manager then sends each trial to that server itself, which saves a shell and a Python per trial.
"""

import json
import os
import sys
from pathlib import Path

from trialyard.launch import client


def main(experiment: Path, arguments: list[str]) -> None:
    if client.is_remote(arguments):
        from trialyard.launch.cluster import proxy

        server, request = proxy.dial(arguments, experiment)
        if_lost = proxy.loss_of_relay(arguments, experiment)
    else:
        (server, request), if_lost = client.dial(arguments, dict(os.environ)), None
    print(json.dumps({"path": server.getpeername(), "request": request, "ifLost": if_lost}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

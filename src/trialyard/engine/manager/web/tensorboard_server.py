"""Serves TensorBoard behind the access rule. Run it as a module, with the arguments LOGDIR FD.

FD is an inherited socket that listens, and TRIALYARD_TOKEN holds the token, if there is one.
"""

import os
import socket
import sys
from typing import Any

from tensorboard import program
from uvicorn.middleware.wsgi import WSGIMiddleware

from trialyard.core.listener import Listener
from trialyard.core.server import serve


def main(logdir: str, descriptor: str) -> None:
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

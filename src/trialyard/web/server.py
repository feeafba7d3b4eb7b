"""Runs a web application behind the access rule."""

import signal

import uvicorn
from starlette.types import ASGIApp

from trialyard.signals import on_stop_signal
from trialyard.web.access import Guard
from trialyard.web.listener import Listener


def serve(app: ASGIApp, listener: Listener, last_seconds: int = 5) -> None:
    """Returns after a stop signal, once the requests under way have had `last_seconds`."""
    config = uvicorn.Config(
        Guard(app, listener.token, listener.port),
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=last_seconds,
    )
    server = uvicorn.Server(config)
    # uvicorn ignores SIGHUP, and raises the other signals again once it has stopped.
    with on_stop_signal(lambda _: server.handle_exit(signal.SIGTERM, None)):
        server.run(sockets=[listener.socket])

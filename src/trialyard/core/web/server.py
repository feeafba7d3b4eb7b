"""Runs a web application behind the access rule."""

import asyncio
import signal

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from trialyard.core.signals import on_stop_signal
from trialyard.core.web.access import Guard
from trialyard.core.web.listener import Listener


def serve(
    app: ASGIApp, listener: Listener, last_seconds: int = 5, idle_seconds: float = 300
) -> None:
    """Returns after a stop signal, once the requests under way have had `last_seconds`.

    A client has `idle_seconds` to send a request's headers, and to read the end of an answer.
    """
    guarded = Guard(app, listener.token, listener.port, listener.any_local_user)
    server = uvicorn.Server(server_config(guarded, last_seconds, idle_seconds))
    # uvicorn ignores SIGHUP, and raises the other signals again once it has stopped.
    with on_stop_signal(lambda _: server.handle_exit(signal.SIGTERM, None)):
        server.run(sockets=[listener.socket])


def server_config(
    app: Guard, last_seconds: int = 5, idle_seconds: float = 300, has_websockets: bool = False
) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=_dropping_idle(idle_seconds),
        log_config=None,
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="websockets-sansio" if has_websockets else "none",
        ws_max_size=2**30,
        ws_ping_interval=None,  # a strategy may be busy for long
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=last_seconds,
    )


def _dropping_idle(seconds: float) -> type[H11Protocol]:
    """uvicorn waits for ever for a client that stalls in its headers, or that reads no answer."""

    class Protocol(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._idle = self.loop.call_later(seconds, self._drop_if_idle)

        def on_response_complete(self) -> None:
            self._idle.cancel()
            self._idle = self.loop.call_later(seconds, self._drop_if_idle)
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._idle.cancel()
            super().connection_lost(exc)

        def _drop_if_idle(self) -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.abort()

    return Protocol

"""Runs a web application that lets in only its owner on this machine, or whoever has its token."""

import asyncio
import os
import re
import secrets
import signal

import uvicorn
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from trialyard.core.listener import Listener, peer_user
from trialyard.core.process import on_stop_signal

_LOCAL = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
# These keep another site from framing a response, or from loading it as a script or an image.
_HEADERS = {
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "SAMEORIGIN",  # TensorBoard frames its own plugins
}


class Guard:
    """Checks each request and websocket of `app`, and refuses other sites' pages.

    With a token, everyone must give it. With an empty one, only this process's user gets in, or
    all of the machine's if `any_local_user`. Run uvicorn with `proxy_headers=False`, or a client
    could name another's address as its own.
    """

    def __init__(self, app: ASGIApp, token: str, port: int, any_local_user: bool = False) -> None:
        self._app, self._token, self._cookie = app, token, f"trialyard-token-{port}"
        self._any_local_user = any_local_user

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        request = HTTPConnection(scope)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if self._is_token(request.query_params.get("token")):
                    cookie = f"{self._cookie}={self._token}; Path=/; HttpOnly; SameSite=Lax"
                    headers.append("Set-Cookie", cookie)
            await send(message)

        refusal = self._refusal(request)
        app = PlainTextResponse(f"{refusal[1]}\n", refusal[0]) if refusal else self._app
        await app(scope, receive, send_with_headers)

    def _refusal(self, request: HTTPConnection) -> tuple[int, str] | None:
        if _is_from_another_site(request):
            return 403, "Refused: the request comes from a page of another site."
        if not self._token:
            # Any other name may be a site's own, pointed at this machine.
            if not _LOCAL.fullmatch(request.headers.get("host", "")):
                return 403, "Refused: use localhost, or start with TRIALYARD_HOST."
            if self._any_local_user or _is_from_owner(request.scope):
                return None
            return 403, (
                "Refused: only the user who started this server gets in. "
                "To let in others, or a proxy, start it with TRIALYARD_TOKEN."
            )
        header = re.sub(r"(?i)^(token|bearer) ", "", request.headers.get("authorization", ""))
        given = (request.query_params.get("token"), request.cookies.get(self._cookie), header)
        if any(map(self._is_token, given)):
            return None
        return 401, "A token is required. Open the address that the command printed."

    def _is_token(self, text: str | None) -> bool:
        given = (text or "").encode(errors="replace")
        return bool(given) and secrets.compare_digest(given, self._token.encode())


def _is_from_owner(scope: Scope) -> bool:
    """Return whether this process's user sent the request.

    It is asked for each request, since another user may have the same port a moment later.
    """
    client, server = scope.get("client"), scope.get("server")
    return client is not None and server is not None and peer_user(client, server) == os.geteuid()


def _is_from_another_site(request: HTTPConnection) -> bool:
    """Return whether another site's page sent the request. A followed link does not count."""
    headers = request.headers
    if "origin" in headers:
        return headers["origin"].partition("://")[2].lower() != headers.get("host", "?").lower()
    is_link = request.scope.get("method") == "GET" and headers.get("sec-fetch-dest") == "document"
    return headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_link


def serve(
    app: ASGIApp, listener: Listener, last_seconds: int = 5, idle_seconds: float = 300
) -> None:
    """Serve until a stop signal, and then give the requests under way `last_seconds`.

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
    """Return uvicorn's settings for a quiet server that trusts no proxy."""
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
    """Return a protocol that drops a connection which has been idle for `seconds`.

    uvicorn waits for ever for a client that stalls in its headers, or that reads no answer.
    """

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

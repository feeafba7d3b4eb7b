"""The Python side of the manager's access rules: its address, and the token that clients send."""

import functools
import socket
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from trialyard.core.files import atomic_write, experiments_home
from trialyard.core.listener import new_token, origin
from trialyard.engine.nni_fixes.hook import Function, wrap

SLOW_MACHINE_SECONDS = 120


def _token_file(port: int | None) -> Path:
    return experiments_home() / ".tokens" / str(port)


def issue_token(port: int) -> str:
    """Make and store the token of a manager about to start. It is empty on loopback."""
    file = _token_file(port)
    if not (token := new_token()):
        file.unlink(missing_ok=True)
        return ""
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(file, permissions=0o600) as draft:
        draft.write(token.encode())
    return token


def with_token(url: str) -> str:
    """Return a manager's URL with its token, if it has one."""
    file = _token_file(urlsplit(url).port)
    if not file.exists():
        return url
    return f"{url}{'&' if '?' in url else '?'}token={file.read_text()}"


def ui_address(port: int, prefix: str | None) -> str:
    """Return the address of NNI's web UI, without a token."""
    return origin(port) + (f"/{prefix}/" if prefix else "")


def credentials(port: int | None) -> dict[str, str]:
    """Return the headers that let a request in to the manager on a port."""
    file = _token_file(port)
    return {"Authorization": f"token {file.read_text()}"} if file.exists() else {}


def request_manager(method: str, url: str, **options: Any) -> Any:
    """Send a request with the manager's token, past any proxy, as `requests.request` would."""
    import requests

    headers = {"Connection": "close", **(options.pop("headers", None) or {})}
    headers |= credentials(urlsplit(url).port)
    options["timeout"] = SLOW_MACHINE_SECONDS
    with requests.Session() as session:
        session.trust_env = False
        return session.request(method, url, headers=headers, **options)


class _Requests:
    """Stands in for the `requests` module."""

    request = staticmethod(request_manager)

    def __getattr__(self, name: str) -> Any:
        if name in ("get", "put", "post", "delete"):
            return functools.partial(request_manager, name)
        import requests

        return getattr(requests, name)


def authorize_requests(client: ModuleType) -> None:
    """Make one of NNI's REST clients use `request_manager`.

    NNI's clients know no token, give up on a busy manager after 5 s, and send localhost's traffic
    to any configured proxy.
    """
    client.requests = _Requests()  # type: ignore[attr-defined]


def authorize_websocket(connection: ModuleType) -> None:
    """Make the tuner's connection send the token, pass any proxy, and wait for a slow manager."""

    @wrap(connection)
    async def _connect_async(original: Function, url: str) -> Any:
        if urlsplit(url).hostname != "localhost":
            return await original(url)
        direct = socket.create_connection(("127.0.0.1", urlsplit(url).port))
        direct.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return await connection.websockets.connect(
            with_token(url), sock=direct, max_size=None, open_timeout=None, ping_interval=None
        )

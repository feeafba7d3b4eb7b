"""Where a server listens: on loopback, or on TRIALYARD_HOST and then behind a token."""

import errno
import os
import re
import secrets
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from trialyard.core.errors import InputError
from trialyard.core.files import atomic_write
from trialyard.core.layout import experiments_home
from trialyard.core.text import prints_to_file
from trialyard.core.web.peer import can_tell_users

LOOPBACK = "127.0.0.1"


class PortInUse(InputError):
    """Another program listens there."""


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    token: str  # if empty, the owner gets in without one
    any_local_user: bool = False  # gets in as the owner does

    @property
    def port(self) -> int:
        return int(self.socket.getsockname()[1])

    def address(self, path: str = "/") -> str:
        """For a person to open."""
        return origin(self.port) + path + (f"?token={self.token}" if self.token else "")


def listen(port: int | None, defaults: range, any_local_user: bool = False) -> Listener:
    """On `port`, or else on the first of `defaults` that is free."""
    token = new_token(any_local_user)
    for candidate in defaults if port is None else [port]:
        try:
            return Listener(bind(chosen_host(), candidate), token, any_local_user)
        except PortInUse:
            if port is not None:
                raise
    raise InputError(f"no port from {defaults[0]} to {defaults[-1]} is free")


def bind(host: str, port: int) -> socket.socket:
    if not 0 < port < 65536:
        raise InputError(f"the port must be from 1 to 65535, not {port}")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        server = socket.create_server((host, port), family=family)
        # Connections inherit it. Without it, each answer's body waits 40 ms behind its headers.
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return server
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortInUse(f"port {port} is in use; choose another with --port") from None
        raise InputError(f"cannot listen on {host} port {port}: {error.strerror}") from None


def chosen_host() -> str:
    return os.environ.get("TRIALYARD_HOST") or LOOPBACK


def new_token(any_local_user: bool = False) -> str:
    """Empty, unless a variable asks for a token or the kernel cannot tell who the owner is."""
    is_asked = os.environ.get("TRIALYARD_HOST") or os.environ.get("TRIALYARD_TOKEN")
    if not is_asked and (any_local_user or can_tell_users()):
        return ""
    token = os.environ.get("TRIALYARD_TOKEN") or secrets.token_hex(24)
    if not re.fullmatch(r"[\w-]+", token, re.ASCII):
        raise InputError("TRIALYARD_TOKEN may hold only letters, digits, - and _")
    return token


def to_print(address: str) -> str:
    """Return the address for stdout. A log gets no token, but is told where to find it."""
    bare, _, token = address.partition("?token=")
    if not (token and prints_to_file()):
        return address
    if token == os.environ.get("TRIALYARD_TOKEN"):
        return f"{bare} (add ?token= and the value of TRIALYARD_TOKEN)"
    file = experiments_home() / ".tokens" / str(urlsplit(address).port)
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(file, permissions=0o600) as draft:
        draft.write(token.encode())
    return f"{bare} (add ?token= and the text of {file})"


def origin(port: int) -> str:
    host = socket.gethostname() if chosen_host() in ("0.0.0.0", "::") else chosen_host()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"

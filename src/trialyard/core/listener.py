"""Where a server listens, and which user of this machine is at the other end of a connection.

A server listens on loopback, or on TRIALYARD_HOST and then behind a token.
"""

import errno
import os
import re
import secrets
import socket
import struct
from dataclasses import dataclass
from urllib.parse import urlsplit

from trialyard.core.errors import InputError
from trialyard.core.files import atomic_write, experiments_home
from trialyard.core.text import prints_to_file

LOOPBACK = "127.0.0.1"


class PortInUse(InputError):
    """Another program listens there."""


@dataclass(frozen=True)
class Listener:
    """A listening socket, and who may use it."""

    socket: socket.socket
    token: str  # if empty, the owner gets in without one
    any_local_user: bool = False  # gets in as the owner does

    @property
    def port(self) -> int:
        return int(self.socket.getsockname()[1])

    def address(self, path: str = "/") -> str:
        """Return the address for a person to open, with the token if there is one."""
        return origin(self.port) + path + (f"?token={self.token}" if self.token else "")


def listen(port: int | None, defaults: range, any_local_user: bool = False) -> Listener:
    """Listen on `port`, or else on the first of `defaults` that is free."""
    token = new_token(any_local_user)
    for candidate in defaults if port is None else [port]:
        try:
            return Listener(bind(chosen_host(), candidate), token, any_local_user)
        except PortInUse:
            if port is not None:
                raise
    raise InputError(f"no port from {defaults[0]} to {defaults[-1]} is free")


def bind(host: str, port: int) -> socket.socket:
    """Return a socket that listens on the host and port."""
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
    """Return the host to listen on: TRIALYARD_HOST, or else loopback."""
    return os.environ.get("TRIALYARD_HOST") or LOOPBACK


def new_token(any_local_user: bool = False) -> str:
    """Return a token if a variable asks for one or the kernel cannot tell users apart."""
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
    """Return the scheme, host and port by which a browser reaches a server of this machine."""
    host = socket.gethostname() if chosen_host() in ("0.0.0.0", "::") else chosen_host()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_TCP_LISTEN = 10
_ANY = 0xFFFFFFFF  # state, or cookie
_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_REQUEST = struct.Struct("=BBxxIHH16s16sIII")  # inet_diag_req_v2
_ANSWER = struct.Struct("=xB62xII")  # of inet_diag_msg: the state, the user and the inode

Address = tuple[str, int]


def peer_user(client: Address, server: Address) -> int | None:
    """Return the id of the user whose socket at `client` is connected to `server`, if any.

    It asks Linux through sock_diag(7), which finds one socket by its addresses in microseconds,
    however many others there are.
    """
    try:
        state, user, inode = _look_up(client, server)
    except OSError:
        return None
    # A closed socket has no inode and reads as root's. In place of one that is gone, Linux
    # answers with whichever listens on its port.
    return user if inode and state != _TCP_LISTEN else None


def can_tell_users() -> bool:
    """Return whether this kernel has sock_diag, which some sandboxes and small kernels lack."""
    try:
        with socket.create_server(("127.0.0.1", 0)) as own:
            return _look_up(own.getsockname(), ("127.0.0.1", 0))[1] == os.geteuid()
    except OSError:
        return False


def _look_up(local: Address, remote: Address) -> tuple[int, int, int]:
    """Return the state, user and inode of a socket."""
    family = socket.AF_INET6 if ":" in local[0] else socket.AF_INET
    ports = (socket.htons(port) for _, port in (local, remote))
    hosts = (socket.inet_pton(family, host) for host, _ in (local, remote))
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY, *ports, *hosts, 0, _ANY, _ANY)
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.connect((0, 0))  # so that no process can answer in its place
        kernel.send(header + request)
        answer = kernel.recv(4096, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        raise OSError("no such socket")
    state, user, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    return state, user, inode

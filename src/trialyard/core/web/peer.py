"""Asks Linux which user is at the other end of a TCP connection within this machine.

The question goes through sock_diag(7), which finds one socket by its addresses in microseconds,
however many others there are.
"""

import os
import socket
import struct

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_TCP_LISTEN = 10
_ANY = 0xFFFFFFFF  # state, or cookie
_HEADER = struct.Struct("=IHHII")  # nlmsghdr
_REQUEST = struct.Struct("=BBxxIHH16s16sIII")  # inet_diag_req_v2
_ANSWER = struct.Struct("=xB62xII")  # of inet_diag_msg: the state, the user and the inode

Address = tuple[str, int]


def peer_user(client: Address, server: Address) -> int | None:
    """The id of the user whose socket at `client` is connected to `server`, if there is one."""
    try:
        state, user, inode = _look_up(client, server)
    except OSError:
        return None
    # A closed socket has no inode and reads as root's. In place of one that is gone, Linux
    # answers with whichever listens on its port.
    return user if inode and state != _TCP_LISTEN else None


def can_tell_users() -> bool:
    """Whether this kernel answers at all. Some sandboxes and small kernels lack sock_diag."""
    try:
        with socket.create_server(("127.0.0.1", 0)) as own:
            return _look_up(own.getsockname(), ("127.0.0.1", 0))[1] == os.geteuid()
    except OSError:
        return False


def _look_up(local: Address, remote: Address) -> tuple[int, int, int]:
    """The state, user and inode of a socket."""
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

"""Messages between the warm server and its clients, which share one user and one Python."""

import marshal
import socket

READY = b"\0"  # the client passes signals on from now, a byte each, so its trial may start
_HEADER_BYTES = 4


def send(peer: socket.socket, message: dict, descriptors: list[int] | None = None) -> None:
    body = marshal.dumps(message)
    socket.send_fds(peer, [len(body).to_bytes(_HEADER_BYTES)], descriptors or [])
    peer.sendall(body)


def receive(peer: socket.socket) -> tuple[dict, list[int]]:
    header, descriptors, _, _ = socket.recv_fds(peer, _HEADER_BYTES, 3)
    if not header:
        raise EOFError
    body, size = b"", int.from_bytes(header)
    while len(body) < size:
        if not (part := peer.recv(size - len(body))):
            raise EOFError
        body += part
    return marshal.loads(body), descriptors

"""Messages between a server and its clients: `trialyard-exec`, a sweep's trial, and the manager.

A client sends a request and awaits the answer. It then sends READY and a byte for each signal,
until it is told the exit.
"""

import json
import os
import socket

READY = b"\0"  # the client passes signals on from now, so its trial may start
HEADER_BYTES = 4


def encoded(message: dict) -> bytes:
    body = json.dumps(message).encode()
    return len(body).to_bytes(HEADER_BYTES) + body


def send(peer: socket.socket, message: dict, descriptors: list[int] | None = None) -> None:
    data = encoded(message)
    if rest := data[socket.send_fds(peer, [data], descriptors or []) :]:
        peer.sendall(rest)


def receive(peer: socket.socket) -> tuple[dict, list[int]]:
    header, descriptors, _, _ = socket.recv_fds(peer, HEADER_BYTES, 3)
    if not header:
        raise EOFError
    body, size = b"", int.from_bytes(header)
    while len(body) < size:
        if not (part := peer.recv(size - len(body))):
            raise EOFError
        body += part
    return json.loads(body), descriptors


def receive_request(client: socket.socket) -> tuple[dict, list[int]]:
    """With the trial's streams, which end with stdout and stderr.

    The manager names the two logs instead, since asyncio's streams pass no descriptors.
    """
    request, streams = receive(client)
    return request, streams or [os.open(log, os.O_WRONLY | os.O_APPEND) for log in request["logs"]]

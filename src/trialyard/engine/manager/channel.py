"""Where trials ask for their parameters and report, in the HTTP of NNI's trial API.

It has a port of its own, and each run a secret path. So it can be tunnelled to another machine
without the routes that run code, and what is left of a lost run is not listened to.
"""

import asyncio
import contextlib
import json
import re
import secrets
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from trialyard.core.listener import LOOPBACK

MAX_BYTES = 50 << 20  # NNI's limit
_REQUEST = re.compile(rb"(GET|PUT) /(\w*)")
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)

# Takes a trial's id and its command, or None if it asks for one. Returns a status and a body.
Handler = Callable[[str, Any], Awaitable[tuple[HTTPStatus, str]]]


class Channel:
    """A small HTTP server that admits each run by its secret path."""

    def __init__(self, handle: Handler) -> None:
        self._handle = handle
        self._trials: dict[str, str] = {}  # by the secret of their run
        self.port = 0

    async def open(self) -> None:
        self._server = await asyncio.start_server(self._serve, LOOPBACK, 0, backlog=1024)
        self.port = self._server.sockets[0].getsockname()[1]

    def admit(self, trial_id: str) -> str:
        """Return the secret path of a new run."""
        self._trials[secret := secrets.token_hex(16)] = trial_id
        return secret

    def dismiss(self, secret: str) -> None:
        del self._trials[secret]

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ended = OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError
        with contextlib.closing(writer), contextlib.suppress(*ended):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                status, text = await self._answer(head, reader)
                body = text.encode()
                line = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Length: {len(body)}"
                writer.write(f"{line}\r\nContent-Type: application/json\r\n\r\n".encode() + body)
                if status is not HTTPStatus.OK:
                    return

    async def _answer(self, head: bytes, reader: asyncio.StreamReader) -> tuple[HTTPStatus, str]:
        request, length = _REQUEST.match(head), _LENGTH.search(head)
        if not request or (secret := request[2].decode()) not in self._trials:
            return HTTPStatus.NOT_FOUND, ""
        if (size := int(length[1]) if length else 0) > MAX_BYTES:
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, ""
        body = await reader.readexactly(size)
        if secret not in self._trials:
            return HTTPStatus.NOT_FOUND, ""
        try:
            command = json.loads(body) if request[1] == b"PUT" else None
            return await self._handle(self._trials[secret], command)
        except (ValueError, LookupError, TypeError):
            return HTTPStatus.BAD_REQUEST, ""

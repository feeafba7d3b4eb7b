"""A local stand-in for the manager's channel, for a script on a Ray node or in a sweep."""

import json
import secrets
import socketserver
import sys
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any

Command = dict[str, Any]


class Channel(socketserver.TCPServer):
    """Gives a script its `parameters` and passes its commands to `handle`, at a secret URL."""

    request_queue_size = 128

    def __init__(self, parameters: Command | None, handle: Callable[[Command], None]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.parameters, self.handle = parameters, handle
        self.path = f"/{secrets.token_hex(16)}"
        self.url = f"http://127.0.0.1:{self.server_address[1]}{self.path}"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError | TimeoutError):  # the trial was killed
            raise


class _Handler(BaseHTTPRequestHandler):
    server: Channel
    timeout = 10

    def do_GET(self) -> None:
        if self._is_the_trial():
            self._reply(200, json.dumps(self.server.parameters).encode())

    def do_PUT(self) -> None:
        if self._is_the_trial():
            try:
                command = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)))
            except ValueError:
                return self._reply(400)
            self.server.handle(command)
            self._reply(200)

    def _is_the_trial(self) -> bool:
        if secrets.compare_digest(self.path.rstrip("?").encode(), self.server.path.encode()):
            return True
        self._reply(404)
        return False

    def _reply(self, status: int, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any, **__: Any) -> None:
        pass

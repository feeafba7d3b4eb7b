"""A real server in a thread."""

import contextlib
import http.client
import threading

import pytest
import requests
import uvicorn

from harness import free_port, wait_for
from trialyard.core.listener import bind
from trialyard.core.server import _dropping_idle
from trialyard.serving.app import build_app


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:

        def serve(model, idle_seconds=120, **options):
            listener = stack.enter_context(bind("127.0.0.1", free_port()))
            app, protocol = build_app(model, "model", **options), _dropping_idle(idle_seconds)
            server = uvicorn.Server(uvicorn.Config(app, http=protocol, log_config=None, ws="none"))
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return Client(listener.getsockname()[1], server, stack)

        yield serve


class Client:
    def __init__(self, port, server, stack):
        self.port, self.server, self._stack = port, server, stack

    def post(self, **options):
        return requests.post(f"http://127.0.0.1:{self.port}/predict", timeout=120, **options)

    def get(self, path, **options):
        return requests.get(f"http://127.0.0.1:{self.port}{path}", timeout=120, **options)

    def begin(self, body, length=None):
        """Send a request, or only the start of one, and leave its answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        self._stack.callback(connection.close)
        headers = {"Content-Type": "text/csv", "Content-Length": length or len(body)}
        connection.request("POST", "/predict", body, headers)
        return connection

    def wait_for_requests(self, count):
        wait_for(lambda: len(self.server.server_state.tasks) == count)

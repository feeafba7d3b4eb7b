"""A server lets in its owner, and anyone else only with its token."""

import contextlib
import os
import socket
import threading

import psutil
import pytest
import requests
import uvicorn
from starlette.responses import PlainTextResponse
from tensorboard.summary import Writer

from harness import free_port, wait_for
from tests.results.stored import Stored
from tests.strangers import WEBSOCKET, needs_second_user, strangers_status
from tests.ui.pages import start_ui
from trialyard.core import listener as peer
from trialyard.core.listener import bind, new_token
from trialyard.core.server import Guard


async def greet(scope, receive, send):
    if scope["type"] == "http":
        return await PlainTextResponse("hello")(scope, receive, send)
    await receive()
    await send({"type": "websocket.accept"})


@contextlib.contextmanager
def guarded(token, **options):
    port = free_port()
    app = Guard(greet, token, port, **options)
    server = uvicorn.Server(
        uvicorn.Config(app, lifespan="off", proxy_headers=False, log_config=None)
    )
    thread = threading.Thread(target=server.run, args=[[bind("127.0.0.1", port)]])
    thread.start()
    try:
        yield f"http://127.0.0.1:{port}/"
    finally:
        server.should_exit = True
        thread.join()


def owners_status(url, headers=None):
    with requests.get(url, headers=headers, stream=True) as response:
        return response.status_code


@needs_second_user
@pytest.mark.parametrize(("headers", "let_in"), [({}, 200), (WEBSOCKET, 101)])
def test_the_owner_or_the_token_gets_in(headers, let_in):
    def statuses(url, **more):
        return owners_status(url, headers | more), strangers_status(url, headers=headers | more)

    with guarded("") as url:
        assert statuses(url) == statuses(f"{url}?token=") == (let_in, 403)
        assert statuses(url, Origin="http://site.example") == (403, 403)
    with guarded("made-up") as url:
        assert statuses(url) == statuses(f"{url}?token=wrong") == (401, 401)
        assert statuses(f"{url}?token=made-up") == (let_in, let_in)
    with guarded("", any_local_user=True) as url:
        assert statuses(url) == (let_in, let_in)


def test_only_an_open_connection_has_a_user():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        with socket.create_connection(address) as client, server.accept()[0]:
            source = client.getsockname()
            assert peer.peer_user(source, address) == os.geteuid()
            client.shutdown(socket.SHUT_WR)  # and it waits for the answer
            assert peer.peer_user(source, address) == os.geteuid()
            client.close()
            assert peer.peer_user(source, address) is None
        assert peer.peer_user(address, ("127.0.0.1", free_port())) is None  # it only listens
        assert peer.peer_user(("127.0.0.1", free_port()), address) is None


def test_a_token_is_made_if_asked_for_or_if_the_kernel_cannot_tell_users(monkeypatch):
    assert new_token() == ""
    monkeypatch.setattr(peer, "_NETLINK_SOCK_DIAG", 31)  # which no kernel has
    assert (len(new_token()), new_token(any_local_user=True)) == (48, "")
    monkeypatch.setenv("TRIALYARD_TOKEN", "made-up")
    assert new_token() == new_token(any_local_user=True) == "made-up"


@needs_second_user
def test_a_second_user_deletes_nothing_through_the_dashboard(lab):
    stored = Stored(folder := lab.home / "nni-experiments/one")
    stored.trial({"x": 1}, 1)
    stored.save()
    api = f"{start_ui(lab)[1]}api/experiments/one"

    assert strangers_status(api) == strangers_status(api, "DELETE") == 403
    assert folder.exists()
    assert requests.delete(api).ok
    assert not folder.exists()


@needs_second_user
def test_tensorboard_is_held_to_the_same_rule(lab, page):
    writer = Writer(str(lab.folder / "logs/first"))
    writer.add_scalar("accuracy", 0.5, step=1)
    writer.close()
    with bind("127.0.0.1", port := free_port()) as listening:
        arguments = (
            "-m",
            "trialyard.engine.manager.web.tensorboards",
            "logs",
            listening.fileno(),
        )
        board = lab.spawn("python", *arguments, pass_fds=[listening.fileno()])
    url = f"http://127.0.0.1:{port}/"

    assert wait_for(lambda: requests.get(f"{url}data/runs").json()) == ["first"]
    page.goto(url)
    page.get_by_text("accuracy").first.wait_for()
    assert strangers_status(f"{url}data/runs") == 403
    sockets = [one for process in lab.processes() for one in process.net_connections()]
    assert [one.laddr.port for one in sockets if one.status == psutil.CONN_LISTEN] == [port]
    board.terminate()
    assert board.wait() == 0

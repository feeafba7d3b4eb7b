"""`serve` under careless clients: a real server in a thread, with its limits made small."""

import contextlib
import io
import json
import socket

import numpy as np
import pytest
from PIL import Image

from harness import wait_for
from tests.serving.bundles import INPUTS, RELEASED
from trialyard import load_model
from trialyard.serving import app as application
from trialyard.serving import bodies as limits

PARCELS = (INPUTS / "parcels.csv").read_bytes()
CSV = {"Content-Type": "text/csv"}


@pytest.fixture(scope="module")
def table():
    return load_model(RELEASED / "table")


@pytest.mark.parametrize("limit", ["STALL_SECONDS", "UPLOAD_SECONDS"])
def test_a_body_that_does_not_arrive_is_dropped(serve, table, monkeypatch, limit):
    monkeypatch.setattr(application, "STALL_SECONDS", 600)
    monkeypatch.setattr(application, "UPLOAD_SECONDS", 600)
    monkeypatch.setattr(application, limit, 0.1)
    response = serve(table).begin(PARCELS, 10**6).getresponse()
    assert (response.status, response.will_close) == (408, True)
    assert "must arrive within" in json.load(response)["error"]


def test_a_client_that_stalls_in_its_headers_is_dropped(serve, table):
    with socket.create_connection(("127.0.0.1", serve(table, 0.2).port), 120) as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nHost: local")
        with contextlib.suppress(ConnectionResetError):
            assert connection.recv(1) == b""


def test_stalled_uploads_fill_only_their_share_and_give_it_back(serve, table, monkeypatch):
    monkeypatch.setattr(application, "STALL_SECONDS", 600)
    monkeypatch.setattr(application, "MAX_BUFFERED_BYTES", application.RESERVED_BYTES + 2**20)
    client, large = serve(table), PARCELS + b" " * 400_000
    stalled = [client.begin(large, 10**7) for _ in range(2)]
    client.wait_for_requests(2)
    wait_for(lambda: client.post(data=large, headers=CSV).status_code == 503)
    assert client.post(data=large, headers=CSV).headers["Retry-After"]
    assert client.post(data=PARCELS, headers=CSV).ok
    for connection in stalled:
        connection.close()
    client.wait_for_requests(0)
    assert all(client.post(data=large, headers=CSV).ok for _ in range(4))


def test_abandoned_work_is_dropped_whether_it_waits_or_runs(serve, table, monkeypatch):
    begun, own_batches = [], table.batches

    def endless_at_first(inputs):
        begun.append(inputs)
        batches = [*own_batches(inputs)]
        while len(begun) == 1:
            yield from batches
        yield from batches

    monkeypatch.setattr(limits, "MAX_OUTPUTS", np.inf)
    monkeypatch.setattr(table, "batches", endless_at_first)
    client = serve(table, idle_seconds=600)
    running = client.begin(PARCELS)
    wait_for(lambda: begun)
    waiting = [client.begin(PARCELS) for _ in range(7)]
    client.wait_for_requests(8)
    for connection in waiting:
        connection.close()
    client.wait_for_requests(1)
    running.close()
    assert client.post(data=PARCELS, headers=CSV).ok
    assert len(begun) == 2


def test_an_answer_has_a_limit_too(serve, table, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OUTPUTS", 5)
    assert "over 5 numbers" in serve(table).post(data=PARCELS, headers=CSV).json()["error"]


def encoded(side, kind="png"):
    content = io.BytesIO()
    Image.new("1" if kind == "png" else "L", (side, side)).save(content, kind)
    return content.getvalue()


def test_pixels_are_limited_in_an_image_and_in_a_request(serve):
    client, largest = serve(load_model(RELEASED / "image")), encoded(4096)

    def post(*contents):
        return client.post(files=[("images", ("a.png", one)) for one in contents]).json()

    assert "'a.png' has over 16,777,216 pixels" in post(encoded(4097))["error"]
    assert "over 67,108,864 pixels" in post(encoded(8200, "jpeg"))["error"]
    assert "pixels in all" in post(*[largest] * 17)["error"]
    down = (INPUTS / "images/down/0.png").read_bytes()
    black, first, same, second = post(largest, down, encoded(6000, "jpeg"), down)["probabilities"]
    assert (black, first) == (pytest.approx(same, abs=1e-6), pytest.approx(second, abs=1e-6))
    assert first != black

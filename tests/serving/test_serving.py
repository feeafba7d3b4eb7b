"""`trialyard serve`, as a process that real clients and a browser talk to."""

import gzip
import http.client
import io
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pytest
import requests
from playwright.sync_api import expect

from harness import Lab, free_port, wait_for
from tables.samples import orders
from tests.serving.bundles import INPUTS, ORDERS, RELEASED
from trialyard import load_model
from trialyard.core.listener import bind
from trialyard.serving.bodies import MAX_BYTES

NEW = orders(64, seed=5).drop(columns="Rating")
ROWS = json.loads(NEW.to_json(orient="records", date_format="iso"))
CSV = {"Content-Type": "text/csv"}


def start(lab, bundle, **options):
    process = lab.spawn("trialyard", "serve", bundle, "--port", free_port(), **options)
    line = process.stdout.readline()
    assert line.startswith("Serving: "), process.communicate()
    return process, line.split()[1]


def served(bundle):
    @pytest.fixture(scope="module")
    def address(tmp_path_factory):
        lab = Lab(tmp_path_factory.mktemp("serve"))
        yield start(lab, bundle)[1]
        lab.close()

    return address


table, images = served(ORDERS), served(RELEASED / "image")


def post(address, **options):
    return requests.post(f"{address}predict", timeout=120, **options)


def chances(response):
    assert response.ok, response.text
    return pd.DataFrame(response.json()["probabilities"]).to_numpy()


def test_json_and_csv_get_the_values_of_predict(table, lab):
    NEW.to_csv(lab.folder / "new.csv", index=False)
    printed = lab.run("trialyard", "predict", ORDERS, "new.csv").stdout
    expected = pd.read_csv(io.StringIO(printed), keep_default_na=False)
    content = (lab.folder / "new.csv").read_bytes()
    for response in (
        post(table, json=ROWS),
        post(table, json=[[*row.values()] for row in ROWS]),
        post(table, data=content, headers=CSV),
        post(table, files={"file": ("new.csv", content)}),
    ):
        np.testing.assert_allclose(chances(response), expected.iloc[:, 1:], rtol=1e-6)
        assert response.json()["predictions"] == expected["prediction"].tolist()


def test_32_clients_each_get_their_own_answer(table):
    with ThreadPoolExecutor(32) as pool:
        answers = [*pool.map(lambda row: chances(post(table, json=row))[0], ROWS)]
    np.testing.assert_allclose(answers, load_model(ORDERS).predict_proba(NEW), atol=1e-4)


def test_an_answer_is_not_held_back_for_the_next_packet():
    with (
        bind("127.0.0.1", free_port()) as server,
        socket.create_connection(server.getsockname()),
        server.accept()[0] as connection,
    ):
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def without(row, key):
    return {name: cell for name, cell in row.items() if name != key}


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"json": [ROWS[0], ROWS[1] | {"Weight": "heavy"}]}, 400, "row 2, column 'Weight'"),
        ({"json": [ROWS[0], ROWS[1] | {"Colour": ["Red"]}]}, 400, "row 2, column 'Colour'"),
        ({"json": [ROWS[0], without(ROWS[1], "Shop")]}, 400, "row 2 lacks the column 'Shop'"),
        ({"json": without(ROWS[0], "Shop")}, 400, "lacks the column 'Shop'"),
        ({"json": [ROWS[0], [1]]}, 400, "row 2 is a list of 1, and row 1 is an object"),
        ({"json": [ROWS[0] | {"Note": "\ud800"}]}, 400, "not JSON"),
        ({"json": [ROWS[0] | {"Weight": 10**400}]}, 400, "not JSON"),
        ({"json": []}, 400, "one or more rows"),
        ({"json": [{}]}, 400, "no rows"),
        ({"json": [0] * 100_001}, 400, "over 100,000 rows"),
        ({"data": "[", "headers": {"Content-Type": "application/json"}}, 400, "not JSON"),
        ({"data": gzip.compress(b"a,b\n1,2"), "headers": CSV}, 400, "packed"),
        ({"data": "", "headers": CSV}, 400, "request.csv"),
        ({"data": "x", "headers": {"Content-Type": "image/png"}}, 400, "no images"),
        ({"data": {"a": 1}}, 415, "application/json"),
        ({"json": ROWS, "params": {"threshold": 0.4}}, 400, "this model has 3"),
        ({"json": ROWS, "params": {"interval": 0.9}}, 400, "this model predicts classes"),
        ({"json": ROWS, "params": {"treshold": 0.4}}, 400, "did you mean 'threshold'"),
        ({"json": ROWS, "params": {"threshold": [0.4, 0.6]}}, 400, "more than once"),
        ({"files": {"a": ("a.csv", "")}, "data": {"threshold": 1}}, 400, "?threshold="),
        ({"json": [{f"key {n}": 0} for n in range(5000)]}, 400, "more columns"),
        ({"json": [{f"key {n % 900}": 0} for n in range(20_000)]}, 400, "16,777,216 cells"),
    ],
)
def test_a_bad_request_is_told_why(table, options, status, message):
    response = post(table, **options)
    assert response.status_code == status
    assert message in response.json()["error"]


def test_a_reply_carries_the_notes_that_predict_prints(table, lab):
    odd = NEW.assign(Colour="Pink")
    odd.to_csv(lab.folder / "new.csv", index=False)
    printed = lab.run("trialyard", "predict", ORDERS, "new.csv").stderr.splitlines()
    assert any("'Colour' has an unseen category" in line for line in printed)
    assert post(table, data=odd.to_csv(index=False), headers=CSV).json()["notes"] == printed
    assert post(table, json=[row | {"Colour": "Pink"} for row in ROWS]).json()["notes"] == printed
    assert "notes" not in post(table, json=ROWS[0]).json()


def test_no_reply_offers_a_flag(table):
    header, first, *rest = NEW.to_csv(index=False).splitlines()
    texts = [
        post(table, data="\n".join(lines), headers=CSV).json()
        for lines in ([header, f"{first},1,2", *rest], [header, first, "", *rest])
    ]
    assert texts[0]["error"].endswith("put quotes around a cell that holds the separator")
    assert texts[1]["notes"][1].endswith("do not line up with request.csv by position.")
    for cell in ("heavy", "a; b --c"):
        error = post(table, json=ROWS[0] | {"Weight": cell}).json()["error"]
        assert error.endswith(f"{cell!r} is not a number; correct it")


def test_no_request_can_name_a_file(table, images, tmp_path):
    NEW.to_csv(rows := tmp_path / "rows.csv", index=False)
    for address, path in ((table, rows), (images, INPUTS / "images/down/0.png")):
        for body in (str(path), [str(path)], [[str(path)]], {"path": str(path)}):
            assert post(address, json=body).status_code == 400
        assert post(address, data=str(path), headers=CSV).status_code == 400
    assert requests.get(f"{table}manifest.json", timeout=60).status_code == 404


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_body_past_the_limit_is_refused_before_its_end(table, is_chunked):
    connection = http.client.HTTPConnection(urlsplit(table).netloc, timeout=60)
    connection.putrequest("POST", "/predict")
    connection.putheader("Content-Type", "text/csv")
    if is_chunked:
        connection.putheader("Transfer-Encoding", "chunked")
        connection.endheaders(b"%x\r\n" % (MAX_BYTES + 9) + b"1" * (MAX_BYTES + 1))
    else:
        connection.putheader("Content-Length", MAX_BYTES + 1)
        connection.endheaders()
    assert connection.getresponse().status == 413
    connection.close()


def test_images_get_the_values_of_predict(images):
    paths = sorted((INPUTS / "images").glob("*/0.png"))
    expected = load_model(RELEASED / "image").predict_proba(paths)
    files = [("images", (path.name, path.read_bytes())) for path in paths]
    np.testing.assert_allclose(chances(post(images, files=files)), expected, atol=1e-6)
    alone = post(images, data=paths[1].read_bytes(), headers={"Content-Type": "image/png"})
    np.testing.assert_allclose(chances(alone), expected[1:2], atol=1e-6)
    for content in (b"%!PS-Adobe-3.0 EPSF-3.0\n", paths[0].read_bytes()[:-40]):
        refused = post(images, files=[*files, ("images", ("bad.png", content))])
        assert (refused.status_code, "'bad.png'" in refused.text) == (400, True)


def test_the_schema_has_the_columns_and_the_page_tries_them(table, images, page):
    assert requests.get(f"{table}health", timeout=60).json()["status"] == "ok"
    operation = requests.get(f"{table}openapi.json", timeout=60).json()["paths"]["/predict"]["post"]
    row = operation["requestBody"]["content"]["application/json"]["schema"]["items"]
    assert row["required"] == [*NEW.columns.drop(["Order ID", "Country"])]

    page.goto(table)
    for name in row["required"]:
        page.get_by_label(name, exact=True).fill(
            "" if ROWS[0][name] is None else str(ROWS[0][name])
        )
    page.get_by_role("button", name="Predict").click()
    expect(page.locator("#chances")).to_contain_text(
        f"{chances(post(table, json=ROWS))[0].max():.1%}"
    )
    expect(page.locator("#target")).to_have_text("Predicted Rating")
    page.get_by_label("Colour").fill("<i>Pink")
    expect(page.locator("section")).to_have_text("")  # the answer was for another input
    page.get_by_role("button", name="Predict").click()
    expect(page.locator("#notes")).to_contain_text("unseen category in 1 of 1 row: '<i>pink'")
    page.get_by_label("Weight").fill("<i>heavy")
    page.get_by_role("button", name="Predict").click()
    expect(page.get_by_role("alert")).to_contain_text("'<i>heavy' is not a number")

    page.goto(images)
    page.get_by_label("Image").set_input_files(INPUTS / "images/down/0.png")
    page.get_by_role("button", name="Predict").click()
    expect(page.locator("#prediction")).to_have_text("down")


def test_sigterm_lets_an_open_request_finish(lab):
    process, address = start(lab, RELEASED / "table")
    port, content = urlsplit(address).port, (INPUTS / "parcels.csv").read_bytes()
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("POST", "/predict", content[:9], CSV | {"Content-Length": len(content)})
    requests.get(f"{address}health", timeout=60)  # the first request has then begun
    process.send_signal(signal.SIGTERM)

    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port))

    wait_for(is_closed)
    connection.send(content[9:])
    expected = pd.read_csv(RELEASED.parent / "predictions/table.csv")["prediction"].tolist()
    assert json.load(connection.getresponse())["predictions"] == expected
    connection.close()
    assert process.wait(60) == 0


def test_with_a_host_it_asks_for_the_token_and_a_regression_gets_numbers(lab):
    env = lab.env | {"TRIALYARD_HOST": "127.0.0.1", "TRIALYARD_TOKEN": "secret"}
    address = start(lab, RELEASED / "architecture", env=env)[1].partition("?")[0]
    numbers = np.load(INPUTS / "numbers.npy")
    assert post(address, json=numbers.tolist()).status_code == 401
    answer = post(address, json=numbers.tolist(), headers={"Authorization": "Bearer secret"}).json()
    expected = pd.read_csv(RELEASED.parent / "predictions/architecture.csv")["prediction"]
    assert answer == {"predictions": pytest.approx(expected.tolist(), rel=1e-4)}

"""What a server says of its model in /health, and of its work in /metrics."""

import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import wait_for
from tests.serving.bundles import INPUTS, RELEASED, trained
from trialyard import load_model
from trialyard.serving import monitoring

ODD = 'say "hi" \\ {now}'  # a column's name


def visits(count, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({ODD: rng.normal(size=count), "town": rng.choice(["a", "b", "c"], count)})
    return frame.assign(buys=np.where(frame[ODD] + rng.normal(size=count) > 0, "yes", 'n"o'))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("visits"), visits(400, 0), target="buys")


def scrape(client):
    """Return each sample's value, by its name and the values of its sorted labels."""
    response = client.get("/metrics")
    assert response.headers["Content-Type"].startswith("text/plain; version=")
    families = text_string_to_metric_families(response.text)
    return {
        (one.name.removeprefix("trialyard_"), *dict(sorted(one.labels.items())).values()): one.value
        for family in families
        for one in family.samples
    }


def drifted(client):
    return {key[1:]: x for key, x in scrape(client).items() if key[0] == "drift_ratio" and x}


def test_health_names_the_model_and_no_path(serve, bundle, tmp_path):
    own, copied, other = (
        serve(load_model(folder)).get("/health").json()
        for folder in (bundle, shutil.copytree(bundle, tmp_path / "copy"), RELEASED / "image")
    )
    named = {"status": "ok", "model": "model", "task": "classification", "target": "buys"}
    assert own == copied == named | {"model_id": own["model_id"]}
    assert own["model_id"] != other["model_id"]


def test_requests_and_predictions_are_counted_in_series_that_no_request_adds(serve, bundle):
    client, rows = serve(load_model(bundle)), visits(30, 1).to_dict("records")
    predictions = client.post(json=rows).json()["predictions"]
    for number in range(3):
        assert client.post(json=[{f"key {number}": 1}]).status_code == 400
        assert client.get(f"/page-{number}").status_code == 404
    found = scrape(client)
    assert {key[1:]: x for key, x in found.items() if key[0] == "requests_total"} == {
        ("/predict", "200"): 1,
        ("/predict", "400"): 3,
        ("other", "404"): 3,
    }
    assert found["request_duration_seconds_bucket", "+Inf", "/predict"] == 4
    assert found["request_duration_seconds_sum", "/predict"] > 0
    for label in ("yes", 'n"o'):
        assert found["predictions_total", label] == predictions.count(label)
    model_id = client.get("/health").json()["model_id"]
    assert found["model_info", "model", model_id, "buys", "classification"] == 1
    assert found["drift_window_rows",] == 30


def test_a_request_that_its_client_gave_up_is_no_bad_request(serve, bundle):
    client = serve(load_model(bundle))
    connection = client.begin(b"town", 1000)
    client.wait_for_requests(1)
    connection.close()
    wait_for(lambda: scrape(client).get(("requests_total", "/predict", "499")) == 1)


def test_drift_shows_across_single_rows_and_ends_when_they_are_usual(serve, bundle, monkeypatch):
    monkeypatch.setattr(monitoring, "WINDOW_ROWS", 100)
    client, usual = serve(load_model(bundle)), visits(100, 2)
    assert scrape(client)["drift_ratio", ODD, "shift"] == 0
    for row in usual[usual[ODD].between(0.3, 2)][:25].to_dict("records"):
        assert "notes" not in client.post(json=row).json()  # no one row is unusual
    assert drifted(client) == {(ODD, "shift"): pytest.approx(1, abs=0.1)}
    before = scrape(client).keys()
    client.post(json=usual.assign(town=[f"new {n}" for n in range(100)]).to_dict("records"))
    assert drifted(client)["town", "unseen"] == 0.8
    assert scrape(client).keys() == before
    client.post(json=usual.to_dict("records"))
    assert drifted(client) == {}
    assert scrape(client)["drifted_columns",] == 0


def test_a_network_has_metrics_but_none_of_drift(serve):
    client = serve(load_model(RELEASED / "image"))
    client.post(files={"images": (INPUTS / "images/down/0.png").read_bytes()})
    found = scrape(client)
    assert sum(x for key, x in found.items() if key[0] == "predictions_total") == 1
    assert not any("drift" in key[0] for key in found)


def test_the_small_install_of_an_older_bundle_serves_without_the_library(
    serve, bundle, monkeypatch
):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    client = serve(load_model(bundle))
    assert client.post(json=visits(1, 1).to_dict("records")).ok
    refusal = client.get("/metrics")
    assert refusal.status_code == 501
    assert "pip install prometheus-client" in refusal.json()["error"]

"""A real search on a table of images, and what the other commands make of its model."""

import contextlib
import csv
import json
import signal
from types import SimpleNamespace

import pytest
import requests

from harness import Lab, until_the_first_trial
from tests.serving.test_serving import start
from tests.tune.swatches import saved, write_swatches
from trialyard.results.experiment import open_experiment

pytestmark = pytest.mark.slow
ODD = "<b>&t"  # in file names


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Killed after its first trial, and then resumed with no time left."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("listed"))) as lab:
        lab.env["TRIALYARD_DATA"] = str(lab.folder / "cache")
        data = lab.folder / "my data"
        rows, fresh = write_swatches(data, 80), write_swatches(data, 12, prefix=ODD, seed=1)
        for frame in (rows, fresh):
            frame["price"] = 5e6 + 1000 * frame.pop("level")
        fresh.loc[4, "price"] += 900_000
        fresh.loc[[6, 7], "path"] = ["gone.png", "labels.csv"]
        saved(rows, data / "labels.csv")
        saved(fresh, data / "test.csv")
        command = ["trialyard", "tune", "my data/labels.csv", "--image", "path", "-o", "model"]
        command += ["--target", "price", "--group", "site", "--test", "my data/test.csv"]
        killed = lab.spawn(*command, "--budget", "1h")
        until_the_first_trial(killed)
        [id_] = lab.listed()
        place = lab.home / "nni-experiments" / id_
        killed.send_signal(signal.SIGKILL)
        err = killed.communicate()[1]
        lab.run(*command, "--budget", "10s", "--resume")
        yield SimpleNamespace(lab=lab, err=err, fresh=fresh, experiment=open_experiment(place))


def test_what_is_left_out_is_said_and_listed(tuned):
    assert "test.csv: Left out 1 row with a missing image: row 8 (gone.png)." in tuned.err
    assert "Left out 1 broken image" in tuned.err
    assert len((tuned.lab.folder / "model/left_out.txt").read_text().splitlines()) == 2


def test_predict_serve_and_evaluate_agree_with_the_search(tuned):
    lab, fresh = tuned.lab, tuned.fresh.drop([6, 7])
    result = lab.run("trialyard", "predict", "model", "my data/test.csv", "--keep", "site")
    rows = list(csv.DictReader(result.stdout.splitlines()))
    assert [[row["file"], row["site"]] for row in rows] == fresh[["path", "site"]].values.tolist()
    assert "1 row with a broken image: row 9 (labels.csv)" in result.stderr
    errors = fresh["price"] - [float(row["prediction"]) for row in rows]
    assert errors.drop(4).abs().mean() < 25_000

    picture = (lab.folder / "my data" / rows[0]["file"]).read_bytes()
    url, kind = f"{start(lab, 'model')[1]}predict", {"Content-Type": "image/png"}
    answer = requests.post(url, picture, headers=kind, timeout=120).json()
    assert answer["predictions"] == pytest.approx([float(rows[0]["prediction"])])
    listed = f"path\n{lab.folder}/my data/pictures/0.png\n"
    refusal = requests.post(url, listed, headers={"Content-Type": "text/csv"}, timeout=120)
    assert 400 <= refusal.status_code < 500  # a request's text is never a path

    saved(tuned.fresh.rename(columns={"path": "photo"}), lab.folder / "my data/new.csv")
    flags = ["--image", "photo", "--format", "json", "-o", "page.html"]
    found = json.loads(lab.run("trialyard", "evaluate", "model", "my data/new.csv", *flags).stdout)
    rmse = found["scores"]["rmse"]
    expected = pytest.approx((errors**2).mean() ** 0.5, rel=1e-4)
    assert rmse["value"] == expected
    assert rmse["recorded"]["test"] == expected
    assert (found["mistakes"][0]["place"], len(found["warnings"])) == (fresh["path"][4], 2)
    assert (lab.folder / "page.html").read_text().count("data:image/jpeg") == 10


def test_the_report_shows_the_wrong_value_first(tuned, page):
    page.goto((tuned.lab.folder / "model/report.html").as_uri())
    first = page.locator("#mistakes figure").first
    assert f"pictures/{ODD}4.png (test)" in first.inner_text()
    assert first.locator("img").evaluate("image => image.naturalWidth") == 160
    assert "rmse" in page.locator("#model-tiles").inner_text().lower()


def test_the_config_runs_again(tuned):
    lab = tuned.lab
    with (lab.folder / "model/config.yml").open("a") as config:
        config.write("maxTrialNumber: 1\n")
    lab.run("trialyard", "run", "model/config.yml")
    [id_] = set(lab.listed()) - {tuned.experiment.id}
    [trial] = open_experiment(tuned.experiment.folder.with_name(id_)).trials
    assert trial.score == trial.metrics["val_rmse"] < 30_000

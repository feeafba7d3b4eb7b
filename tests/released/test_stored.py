"""What the release stored opens, resumes and predicts as it did."""

import contextlib
import importlib
import io
import json
import pickle
import pkgutil
import shutil
import sqlite3
import sys
from pathlib import Path

import nni
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from torch import nn

import trialyard
from harness import BIN, Experiment, free_port
from released.programs import run_script, run_trialyard
from trialyard.core.imports import MOVED, MovedNames
from trialyard.evaluators import Classification
from trialyard.training import Settings, fit

STORED = Path(__file__).with_name("stored")
EXPERIMENT = "q8aeb3ud"
INPUTS = {
    "network": "pixels.npy",
    "architecture": "numbers.npy",
    "image": "images",
    "table": "parcels.csv",
    "table_network": "parcels.csv",
}


def restore(lab, name):
    """Make the lab the folder, and its home the home, in which a stored search ran."""
    shutil.copytree(STORED / name, lab.folder, dirs_exist_ok=True)
    for path in list(lab.home.rglob("*")):
        if path.suffix in (".sql", ".json") or path.name == ".experiment":
            text = path.read_text().replace("@LAB@", str(lab.folder)).replace("@BIN@", str(BIN))
            path.write_text(text)
        if path.suffix == ".sql":
            with contextlib.closing(sqlite3.connect(path.with_suffix(".sqlite"))) as database:
                database.executescript(text)
            path.unlink()


def read(name):
    return json.loads((STORED / name).read_text())


def as_far_as(released, today):
    """`today` without the fields that were added since `released`."""
    if isinstance(released, dict) and isinstance(today, dict):
        return {key: as_far_as(released[key], today[key]) for key in released if key in today}
    if isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        return list(map(as_far_as, released, today))
    return today


def check_columns(frame, released):
    expected = pd.read_csv(STORED / released)
    assert [name for name in frame if name in expected] == list(expected)
    pd.testing.assert_frame_equal(frame[list(expected)], expected, rtol=1e-4, atol=1e-5)


def check_predictions(bundle, name):
    written = run_trialyard("predict", bundle, STORED / "inputs" / INPUTS[name])
    frame = pd.read_csv(io.StringIO(written))
    check_columns(frame, f"predictions/{name}.csv")
    # Programs read these columns by their position too.
    assert written.startswith((STORED / f"predictions/{name}.csv").read_text().splitlines()[0])


@pytest.fixture(
    params=[
        ("experiment", EXPERIMENT, "released", "maximize", "network"),
        ("nas", "nas", "nas", "minimize", "architecture"),
    ],
    ids=["experiment", "nas"],
)
def search(request, lab, monkeypatch):
    restore(lab, request.param[0])
    monkeypatch.setenv("HOME", str(lab.home))
    return request.param


def test_a_search_has_the_same_results(search):
    kind, id_, name, direction, _ = search
    released = read(f"{kind}/results.json")
    today = json.loads(run_trialyard("results", id_, "--format", "json"))
    assert as_far_as(released, today) == released
    [best] = json.loads(run_trialyard("results", "--format", "json", "--top", 1))
    assert best["id"] == released[0]["id"]
    table = pd.read_csv(io.StringIO(run_trialyard("results", id_, "--format", "csv")))
    check_columns(table, f"{kind}/results.csv")

    frame = trialyard.load_results(id_)
    text = frame.to_csv(index=False).replace("[nan]", "[null]")  # a diverged curve, as JSON has it
    check_columns(pd.read_csv(io.StringIO(text)), f"{kind}/results.csv")
    assert frame.attrs.items() >= {"id": id_, "name": name, "direction": direction}.items()


def test_a_search_is_reported_and_exported(search, tmp_path):
    kind, id_, _, _, bundle = search
    run_trialyard("report", id_, "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(trial["id"] in page for trial in read(f"{kind}/results.json"))

    run_trialyard("export", id_, "-o", tmp_path / "model")
    check_predictions(tmp_path / "model", bundle)
    released = read(f"bundles/{bundle}/manifest.json")
    del released["versions"], released["files"]
    written = json.loads((tmp_path / "model/manifest.json").read_text())
    assert as_far_as(released, written) == released


def test_an_experiment_resumes(lab):
    restore(lab, "experiment")
    port = free_port()
    lab.run("nnictl", "resume", EXPERIMENT, "--port", port)
    experiment = Experiment(lab, port)
    trials = experiment.wait()
    experiment.stop()

    released = sorted(read("experiment/results.json"), key=lambda trial: trial["number"])
    today = json.loads(run_trialyard("results", experiment.folder, "--format", "json"))
    *ended, interrupted, new = sorted(today, key=lambda trial: trial["number"])
    assert as_far_as(released[:5], ended) == released[:5]
    assert (interrupted["id"], interrupted["status"]) == (released[5]["id"], "SUCCEEDED")
    assert interrupted["parameters"] == released[5]["parameters"]
    assert (interrupted["curve"][:2], len(interrupted["curve"])) == (released[5]["curve"], 5)
    assert "0002.pt" in (trials[5].folder / "trial.stderr").read_text()  # it did not start anew
    assert new["status"] in ("SUCCEEDED", "EARLY_STOPPED")
    assert new["parameters"] not in [trial["parameters"] for trial in released]


@pytest.mark.slow
def test_an_architecture_search_resumes(lab):
    restore(lab, "nas")
    output = lab.run("python", "search.py", free_port(), 3).stdout
    scores = {sample["width"]: score for sample, score in json.loads(output.splitlines()[-1])}
    assert list(scores.values()) == sorted(scores.values())
    assert np.isfinite(scores.pop(2))
    released = read("nas/results.json")
    assert scores == {trial["parameters"]["width"]: trial["score"] for trial in released}
    frame = trialyard.load_results(lab.home / "nni-experiments/nas").sort_values("number")
    assert list(frame.id)[:-1] == [trial["id"] for trial in released]


def test_a_checkpoint_resumes(tmp_path):
    folder = shutil.copytree(STORED / "checkpoint", tmp_path / "run")
    flags = "--dataset=digits", "--features=8", "--lr=0.1", "--momentum=0.9", "--epochs=3"
    # Training anew would follow this seed, and end elsewhere.
    output = run_script("trials/fashion.py", *flags, "--seed", 1, "--output", folder)
    released, line = read("checkpoint/last_line.json"), json.loads(output.splitlines()[-1])
    assert as_far_as(released, line) == pytest.approx(released, rel=1e-3)

    before, after = (torch.load(folder / f"000{n}.pt", weights_only=True) for n in (2, 3))
    assert set(before) <= set(after)
    assert as_far_as(before["history"], after["history"][:2]) == before["history"]


@pytest.mark.parametrize("name", INPUTS)
def test_a_bundle_predicts_the_same(name):
    bundle, inputs = STORED / "bundles" / name, STORED / "inputs" / INPUTS[name]
    check_predictions(bundle, name)

    model, expected = trialyard.load_model(bundle), pd.read_csv(STORED / f"predictions/{name}.csv")
    released = read(f"bundles/{name}/manifest.json")
    assert as_far_as(released, model.manifest) == released
    assert model.classes == released["classes"]
    if not model.classes:
        np.testing.assert_allclose(model.predict(inputs), expected.prediction, rtol=1e-4)
    else:
        assert list(model.predict(inputs)) == list(expected.prediction.astype(str))
        probabilities = expected.filter(like="probability_")
        np.testing.assert_allclose(model.predict_proba(inputs), probabilities, atol=1e-5)
    if released["kind"] == "network":
        batch = torch.ones(2, *released["preprocessing"]["shape"])
        assert torch.equal(model(batch), model.module(batch))


def test_the_config_of_a_table_runs_again(lab):
    shutil.copytree(STORED / "bundles/table", lab.folder / "model")
    config = yaml.safe_load((lab.folder / "model/config.yml").read_text())
    del config["maxExperimentDuration"]  # a busy machine would end no trial in it
    config["trialCommand"] = config["trialCommand"].replace("--seconds 1.4", "--seconds 600")
    lab.write("model/config.yml", yaml.safe_dump(config | {"maxTrialNumber": 1}))
    lab.run("trialyard", "run", "model/config.yml", "--port", free_port())

    lab.run("trialyard", "export", "-o", "again")
    model = trialyard.load_model(lab.folder / "again")
    assert model.manifest["scores"]["validation"]["accuracy"] == 0.5  # the release's `linear`
    assert model.predict_proba(STORED / "inputs/parcels.csv").shape == (5, 3)
    released = read("bundles/table/manifest.json")
    written = json.loads((lab.folder / "again/manifest.json").read_text())
    assert set(written) >= set(released)
    assert set(written["scores"]["validation"]) >= set(released["scores"]["validation"])
    assert written["table"]["measured"]


def test_pickled_networks_give_the_same_outputs():
    stored = torch.load(STORED / "networks.pt", weights_only=False)
    with torch.no_grad():
        outputs = {name: network(stored["inputs"]) for name, network in stored["networks"].items()}
    torch.testing.assert_close(outputs, stored["outputs"])


def test_serialized_evaluators_load_and_train():
    """An architecture search stores its evaluator in this form, with each trial."""
    stored = nni.load((STORED / "evaluators.json").read_text())
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    result = stored["classification"].fit(network)
    assert as_far_as(dict(stored["result"]), result) == pytest.approx(stored["result"], rel=1e-3)
    assert (stored["functional"].fit(network), stored["functional"].optimize_mode) == (
        2,
        "minimize",
    )

    settings = Settings(dataset="digits", epochs=1)
    evaluator = Classification.from_settings(settings, callbacks=[stored["report"]])
    assert evaluator.fit(network)["default"] > 0.5


@pytest.mark.parametrize("old", MOVED)
def test_each_moved_name_leads_to_its_new_module(old):
    module = importlib.import_module(f"trialyard.{old}")
    assert module.__spec__.loader is MovedNames  # a new file of that name would hide the table
    for name, place in MOVED[old].items():
        assert getattr(module, name).__module__ == f"trialyard{place.partition(':')[0]}"


@pytest.mark.parametrize("name", ["trialyard.errors", "trialyard.patches.hook", "trialyard.estim"])
def test_no_other_old_module_lives_on(name):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)


@pytest.fixture(scope="module")
def pickled():
    """What a user of 9c6cae3 kept with `pickle.dump`."""
    return pickle.loads((STORED / "objects.pickle").read_bytes())


def test_pickled_public_names_are_todays(pickled):
    assert pickled["names"] == {name: pkgutil.resolve_name(name) for name in pickled["names"]}


def test_a_pickled_estimator_predicts_the_same(pickled):
    regressor, rows, predictions = pickled["regressor"]
    assert regressor.predict(pd.DataFrame(rows)).tolist() == pytest.approx(predictions)


def test_a_pickled_residual_network_gives_the_same_outputs_and_trains(pickled):
    network, inputs, outputs = pickled["network"]
    torch.testing.assert_close(network(inputs), outputs)
    network.train()(inputs.repeat(2, 1, 1, 1)).sum().backward()
    assert all(weight.grad is not None for weight in network.parameters())


def test_pickled_data_and_settings_train_a_pickled_network(pickled):
    epochs = list(fit(pickled["trained"], pickled["data"], pickled["settings"]))
    assert [epoch.number for epoch in epochs] == [1, 2, 3]


def test_a_pickled_result_has_its_trials(pickled):
    result = pickled["result"]
    assert (result.best.parameters, result.best.score, len(result.trials)) == ({"x": 5}, 10, 2)
    assert "Best: trial 1, score 10" in repr(result)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a pickled function needs its Python")
def test_an_optimize_of_9c6cae3_resumes_with_the_names_that_its_function_uses(lab):
    restore(lab, "optimize")
    lab.run("trialyard", "resume", "stored", "--more", 3, "--port", free_port())
    trials = trialyard.load_results(lab.home / "nni-experiments/mhp5wu4j").sort_values("x")
    assert [curve[0] for curve in trials.curve] == [1, 2, 3, 4, 5]
    assert set(trials.status) <= {"SUCCEEDED", "EARLY_STOPPED"}


def test_a_sweep_of_9c6cae3_opens_resumes_and_keeps_every_trials_files(lab):
    restore(lab, "sweep")
    listed = json.loads(lab.run("trialyard", "results", "stored", "--format", "json").stdout)
    assert [(trial["number"], trial["score"]) for trial in listed[:4]] == [
        (2, 0.6),
        (0, 0.4),
        (3, 0.3),
        (1, 0.1),
    ]
    assert (listed[4]["status"], len(listed[4]["curve"])) == ("INTERRUPTED", 1)

    lab.run("trialyard", "resume", "stored", "--port", free_port())
    trials = trialyard.load_results(lab.home / "nni-experiments/hjx5dnyg").sort_values("arg2")
    assert trials.curve.tolist() == [[x / 20, x / 10] for x in range(1, 7)]
    assert len(list(lab.home.glob("nni-experiments/hjx5dnyg/**/output/model.txt"))) == 6
    lab.run("trialyard", "export", "stored", "-o", "best")
    assert (lab.folder / "best/model.txt").read_text() == "6"

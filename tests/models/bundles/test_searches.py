"""From a real search to predictions."""

import csv
import json
import runpy
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from harness import Lab, choice
from trialyard import load_model
from trialyard.core.errors import InputError
from trialyard.data import load
from trialyard.models.bundles.diagnostics import read_diagnostics

OWN_CLASS = """
import sys

import nni
import torch
from torch import nn

import trialyard


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Linear(4, width), nn.Linear(width, 3)

    def forward(self, inputs):
        return self.second(torch.sin(self.first(inputs.view(-1, 4))))


def make(width):
    torch.manual_seed(width)
    return Net(width)


if __name__ == "__main__":
    was_warm = "onnx" in sys.modules
    width = nni.get_next_parameter()["width"]
    trialyard.save_model(make(width))
    nni.report_final_result({"default": width / 10, "test_error": width / 5})
    assert width > 3  # the three best scores belong to trials that then fail
    assert width < 12 or was_warm  # saving must not keep the server from loading its libraries
"""
WIDTHS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]


def test_a_fashion_model_outlives_its_experiment(lab, trialyard):
    experiment = lab.start_shipped(
        "fashion",
        searchSpace={"features": choice(16, 32), "lr": choice(0.1)},
        tuner={"name": "GridSearch", "classArgs": {"optimize_mode": "maximize"}},
        assessor=None,
        trialCommand="trialyard-exec trials/fashion.py --epochs 1 --batch-size 256 --device cpu",
    )
    best = max(experiment.wait(), key=lambda trial: trial.final["default"])
    experiment.manager.kill()
    assert f"trial {best.number} of {experiment.id}" in (
        lab.run("trialyard", "export", "-o", "exported").stdout
    )
    lab.close()
    shutil.rmtree(lab.home)
    bundle = (lab.folder / "exported").rename(lab.folder / "moved")

    data = load("fashion-mnist")
    images, labels = data.test.inputs.numpy()[:, 0], np.array(data.classes)[data.test.targets]
    np.save("test.npy", images)
    lab.run("trialyard", "predict", bundle, "test.npy", "-o", "predictions.csv")
    with open("predictions.csv", newline="") as file:
        predicted = [row["prediction"] for row in csv.DictReader(file)]
    manifest = json.loads((bundle / "manifest.json").read_text())
    accuracy = manifest["scores"]["test"]["accuracy"]
    assert np.mean(predicted == labels) == accuracy == best.final["test_accuracy"] > 0.7
    assert manifest["parameters"] == best.parameters

    (lab.folder / "photos").mkdir()
    for number, image in enumerate(images[:400]):  # more than one batch
        Image.fromarray(image).save(f"photos/{number:03d}.png")
    assert load_model(bundle).predict("photos").tolist() == predicted[:400]
    counts = np.array(read_diagnostics(bundle).counts)
    assert counts.sum(1).tolist() == data.validation.targets.bincount().tolist()
    assert counts.trace() / counts.sum() == best.final["default"]

    trialyard("export", bundle, "-o", "with-onnx", "--onnx")
    chances = [load_model("with-onnx", onnx=way).predict_proba(images) for way in (True, False)]
    np.testing.assert_allclose(*chances, atol=1e-5)


@pytest.fixture(scope="module")
def own_search(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("own"))
    try:
        tuner = {"name": "Batch", "classArgs": {}}
        assessor = {"name": "Medianstop", "classArgs": {"optimize_mode": "minimize"}}
        space = {"all": choice(*({"width": width} for width in WIDTHS))}
        experiment = lab.create(OWN_CLASS, space, tuner=tuner, assessor=assessor)
        experiment.wait()
        yield experiment
    finally:
        lab.close()


def test_the_three_best_trials_keep_a_model_and_failed_ones_displace_none(own_search):
    kept = [one for one in own_search.trials() if (one.folder / "trialyard-model").exists()]
    # Without a `Trial` block, a beaten model goes only when the next trial saves: the last stays.
    assert [trial.parameters["width"] for trial in kept] == [4, 5, 6, 12]
    assert {trial.status for trial in kept} == {"SUCCEEDED"}


def test_a_class_of_the_users_own_needs_only_save_model(own_search, trialyard, predict):
    trialyard("export", own_search.folder, "-o", "bundle")
    script = runpy.run_path(str(own_search.lab.folder / "trial.py"))
    inputs = torch.randn(7, 4)
    expected = script["make"](4)(inputs).softmax(1).detach().numpy()

    model = load_model("bundle", model=script["Net"](4))
    np.testing.assert_allclose(model.predict_proba(inputs), expected, atol=1e-6)
    assert model.manifest["scores"] == {"validation": {"default": 0.4}, "test": {"error": 0.8}}
    assert model.manifest["scored_by"] == "script"

    np.savetxt("inputs.csv", inputs, delimiter=",")
    rows = predict("bundle", "inputs.csv")
    assert [int(row["prediction"]) for row in rows] == expected.argmax(1).tolist()
    assert [float(row["probability_2"]) for row in rows] == pytest.approx(expected[:, 2], abs=1e-6)

    with pytest.raises(InputError, match=r"'Net', which only your code can build.*model="):
        load_model("bundle")
    with pytest.raises(InputError, match=r"first.weight was \[4, 4\] and is \[5, 4\].*'width': 4"):
        load_model("bundle", model=script["Net"](5))


def test_no_other_model_stands_in_for_the_best_trials(own_search, trialyard, tmp_path):
    [best] = (trial for trial in own_search.trials() if trial.parameters["width"] == 4)
    copy = shutil.copytree(own_search.folder, tmp_path / "copy", symlinks=True)
    shutil.rmtree(copy / best.folder.relative_to(own_search.folder) / "trialyard-model")
    error = trialyard("export", copy, "-o", "bundle", code=1)
    assert f"number {best.number} ({best.id}), has no model: its script saved none" in error
    assert not (tmp_path / "bundle").exists()

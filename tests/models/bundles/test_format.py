"""Bundles of this version keep opening, and all that is not one is refused."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from trialyard import load_model, save_model
from trialyard.core.errors import InputError
from trialyard.data import load
from trialyard.models.bundles.diagnostics import read_diagnostics
from trialyard.models.bundles.manifest import GUIDE

VERSION_1 = Path(__file__).with_name("bundle-v1")


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "bundle")


def edit(bundle, **changes):
    path = bundle / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_version_1_still_earns_its_score():
    model, test = load_model(VERSION_1), load("digits").test
    accuracy = np.mean(model.predict(test.inputs) == test.targets.numpy().astype(str))
    assert accuracy == model.manifest["scores"]["test"]["accuracy"] > 0.8
    assert np.sum(read_diagnostics(VERSION_1).counts) == 300


def link_outside(bundle):
    outside = (bundle / "model.safetensors").rename(bundle.parent / "outside")
    (bundle / "model.safetensors").symlink_to(outside)


def network(kind, name, **options):
    described = {"kind": kind, "name": name, "in_shape": [1, 8, 8], "outputs": 10}
    return lambda bundle: edit(bundle, network={**described, "options": options})


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (shutil.rmtree, "no such folder"),
        (lambda bundle: (bundle / "manifest.json").unlink(), "has no manifest.json"),
        (lambda bundle: os.truncate(bundle / "manifest.json", 100), "manifest.json is not JSON"),
        (lambda bundle: (bundle / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda bundle: os.truncate(bundle / "model.safetensors", 900), "not the file that was"),
        (link_outside, "link to a file outside"),
        (lambda bundle: edit(bundle, format="web app"), "trialyard did not write"),
        (lambda bundle: edit(bundle, version=2, kind="new"), "version 2, from a newer trialyard"),
        (lambda bundle: edit(bundle, files={"../outside": ""}), "'files.../outside"),
        (lambda bundle: edit(bundle, files={}), "lacks the preprocessing or the weights"),
        (lambda bundle: edit(bundle, classes=[]), "the task and the classes"),
        (lambda bundle: edit(bundle, network={}), "cannot rebuild"),
        (network("layer", "pathlib.Path"), "no network or layer 'pathlib.Path'"),
        (network("built-in", "mlp", features=10**9), "the architecture changed"),
    ],
)
def test_what_is_not_a_sound_bundle_is_one_line(bundle, trialyard, harm, message):
    harm(bundle)
    [line] = trialyard("predict", bundle, "inputs.npy", code=2).splitlines()
    assert message in line
    with pytest.raises(InputError, match=message):
        load_model(bundle)


def test_an_existing_folder_is_written_to_only_when_asked(bundle, diabetes_bundle, trialyard):
    trialyard("export", diabetes_bundle, "-o", "out", "--onnx")
    Path("out/notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    assert "--force" in trialyard("export", bundle, "-o", "out", code=2)
    assert "Not a directory" in trialyard("export", bundle, "-o", "out/notes.txt", code=2)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before

    trialyard("export", bundle, "-o", "out", "--force")
    assert set(os.listdir("out")) == {"notes.txt", *GUIDE, *os.listdir(bundle)}
    assert len(load_model("out").classes) == 10


def test_a_class_of_ones_own_is_saved_outside_a_search_and_loaded_into_a_module():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = nn.Linear(4, 32), nn.Linear(32, 3)

        def forward(self, inputs):
            return self.head(self.hidden(inputs).relu())

    net, classes = Net(), ["setosa", "versicolor", "virginica"]
    model = load_model(save_model(net, classes=classes), model=Net())
    assert model.predict(np.ones((1, 4)))[0] == classes[net(torch.ones(1, 4)).argmax()]

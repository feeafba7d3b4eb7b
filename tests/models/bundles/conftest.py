import csv
import io
import signal
import sys

import pytest
import torch

from trialyard import save_model
from trialyard.cli import main
from trialyard.data import load
from trialyard.models import build
from trialyard.training import Settings, fit


@pytest.fixture(autouse=True)
def _seeded_in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def trialyard(monkeypatch, capsys):
    """Run the command in this process, which spares importing torch again."""

    def run(*arguments, code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["trialyard", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, run.stderr = capsys.readouterr()
        assert stop.value.code == code, run.stderr
        return run.stderr if code else out

    yield run
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # as Python starts


@pytest.fixture
def predict(trialyard):
    """The rows that `trialyard predict` prints."""
    return lambda *arguments: list(csv.DictReader(io.StringIO(trialyard("predict", *arguments))))


def _trained(folder, dataset, size, network, **settings):
    data = load(dataset, size=size)
    torch.manual_seed(0)
    model = build(network, in_shape=data.shape, outputs=data.outputs)
    list(fit(model, data, Settings(optimizer="adam", lr=0.01, device="cpu", **settings)))
    return save_model(model, folder)


@pytest.fixture(scope="session")
def digits_bundle(tmp_path_factory):
    """Trained on images of 8x8 that were resized to 12x12."""
    return _trained(tmp_path_factory.mktemp("digits"), "digits", 12, "cnn", epochs=4)


@pytest.fixture(scope="session")
def diabetes_bundle(tmp_path_factory):
    network = {"_name": "mlp", "features": 16}
    return _trained(tmp_path_factory.mktemp("diabetes"), "diabetes", None, network, epochs=10)

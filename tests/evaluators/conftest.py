import functools

import nni
import pytest
import torch
from nni.runtime import trial_command_channel as channels
from torch.utils.data import TensorDataset

from trialyard.core.process import current_progress
from trialyard.data import load


class Recorder(channels.TrialCommandChannel):
    """Stands where NNI's manager would, and keeps what it is sent."""

    def __init__(self):
        self.curve, self.finals, self.progress = [], [], []

    def receive_parameter(self):
        return {"parameter_id": 0, "parameters": {}}

    def send_metric(self, type, parameter_id, trial_job_id, sequence, value):
        (self.finals if type == "FINAL" else self.curve).append(value)
        if type != "FINAL":
            self.progress.append(current_progress())


@pytest.fixture(autouse=True)
def reports(monkeypatch, tmp_path):
    """What the test reported. It runs seeded, in a folder of its own."""
    recorder = Recorder()
    monkeypatch.setattr(channels, "_channel", recorder)
    monkeypatch.setattr(nni.trial, "_params", None)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    return recorder


def _data_sets(name):
    data = load(name)
    pairs = (split.tensors() for split in (data.train, data.validation))
    return [TensorDataset(inputs.flatten(1), targets.flatten()) for inputs, targets in pairs]


@pytest.fixture
def digits():
    return _data_sets("digits")


@pytest.fixture
def diabetes():
    """With targets of shape (N,), as scikit-learn has them."""
    return _data_sets("diabetes")


@pytest.fixture
def home(monkeypatch, tmp_path):
    """Keeps the experiments of this process out of the real home."""
    from nni.experiment import experiment
    from nni.nas.experiment import experiment as nas_experiment

    monkeypatch.setenv("HOME", str(tmp_path))
    listed = functools.partial(experiment.Experiments, str(tmp_path / "nni-experiments"))
    for module in (experiment, nas_experiment):
        monkeypatch.setattr(module, "Experiments", listed)
    return tmp_path / "nni-experiments"

import pytest
import torch

from trialyard.data import load
from trialyard.models import build
from trialyard.training import Settings, fit


@pytest.fixture
def cuda_graphs(monkeypatch):
    monkeypatch.setenv("TRIALYARD_CUDA_GRAPHS", "1")


@pytest.fixture(scope="session")
def digits():
    return load("digits")


@pytest.fixture(scope="session")
def train(digits):
    """Seed, build and fit as a script does. Returns the model and the metrics of its epochs."""

    def train(network=None, data=digits, checkpoints=None, tensorboard=None, **changes):
        settings = Settings(
            **{"lr": 0.05, "momentum": 0.9, "epochs": 2, "device": "cpu", **changes}
        )
        torch.manual_seed(settings.seed)
        network = network or {"_name": "mlp", "features": 16}
        model = (
            network()
            if callable(network)
            else build(network, in_shape=data.shape, outputs=data.outputs)
        )
        epochs = fit(model, data, settings, checkpoints=checkpoints, tensorboard=tensorboard)
        return model, [epoch.metrics for epoch in epochs]

    return train

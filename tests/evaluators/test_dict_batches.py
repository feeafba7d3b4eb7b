"""Data that yields dicts."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from trialyard import load_model
from trialyard.core.errors import InputError
from trialyard.evaluators import Classification


def fit(digits, model, row, **options):
    train, validation = (DataLoader([row(*pair) for pair in data], 64) for data in digits)
    options |= {"train_dataloaders": train, "val_dataloaders": validation, "max_epochs": 1}
    torch.manual_seed(0)
    return Classification(learning_rate=0.03, **options).fit(model)


def plain():
    return nn.Linear(64, 10)


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

    def forward(self, pixels, mask, labels=None):
        assert labels is None
        return {"logits": super().forward(pixels * mask)}


class Named(Masked):
    def forward(self, pixels):
        return nn.Linear.forward(self, pixels)


@pytest.mark.parametrize(
    ("model", "row", "options"),
    [
        (plain, lambda x, y: {"image": x, "label": y, "path": "a.png"}, {}),
        (plain, lambda x, y: {"digit": y, "x": x}, {"target": "digit"}),
        (Named, lambda x, y: {"id": 7, "pixels": x, "y": y}, {}),
        (Masked, lambda x, y: {"mask": torch.ones(1), "id": 7, "pixels": x, "labels": y}, {}),
    ],
)
def test_dicts_train_as_pairs_do(digits, model, row, options):
    assert fit(digits, model, row, **options) == fit(digits, plain, lambda *pair: pair)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (lambda x, y: {"x": x, "digit": y}, {}, "holds the targets; name it with target="),
        (lambda x, y: {"x": x, "y": y, "label": y}, {}, "holds the targets"),
        (lambda x, y: {"x": x, "digit": y}, {"target": "digits"}, "did you mean 'digit'"),
        (lambda x, y: {"x": x, "id": 7, "y": y}, {}, r"keys \['x', 'id'\] the model takes"),
    ],
)
def test_unclear_keys_are_refused(digits, row, options, message):
    with pytest.raises(InputError, match=message):
        fit(digits, plain, row, **options)


def test_a_trial_keeps_a_model_that_predicts(digits, monkeypatch, tmp_path):
    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path))
    result = fit(digits, Named, lambda x, y: {"pixels": x, "label": y})
    inputs, labels = digits[1].tensors
    predicted = torch.tensor(load_model("trialyard-model", onnx=True).predict(inputs))
    assert (predicted == labels).float().mean().item() == pytest.approx(result["default"])

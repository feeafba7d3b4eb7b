"""`save_model` on modules of many kinds, and what comes back from their bundles."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import Normalize

from models.bundles.checks import check_scores
from trialyard import load_model, save_model
from trialyard.core.errors import InputError, TrialyardError
from trialyard.data import load
from trialyard.models import build
from trialyard.models.bundles.networks import onnx_file
from trialyard.models.bundles.networks.description import LAYERS
from trialyard.training import Settings, fit


class Tutorial(nn.Module):
    """Its view() lets wrong sizes through, as a longer batch."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2)
        self.dropout, self.linear = nn.Dropout(), nn.Linear(2 * 13 * 13, 3)

    def forward(self, images):
        maps = nn.functional.max_pool2d(self.norm(self.convolution(images)), 2)
        return self.linear(self.dropout(maps.view(-1, 2 * 13 * 13))).log_softmax(1)


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 3)

    def forward(self, images):
        return self.convolution(images).mean((2, 3)).softmax(1)


def changed_mlp():
    model = build("mlp", in_shape=(6,), outputs=2, features=4)
    model[2] = nn.Tanh()
    return model


def hooked():
    model = nn.Sequential(nn.Linear(6, 2))
    model[0].register_forward_hook(lambda module, inputs, outputs: 2 * outputs)
    return model


def every_layer():
    plain = "ReLU ReLU6 PReLU SELU SiLU Mish Hardswish Sigmoid Tanh Dropout Identity"
    return nn.Sequential(
        Normalize([0.1, 0.2, 0.3], [0.5, 0.6, 0.7]),
        nn.Conv2d(3, 4, (3, 1), padding="same", padding_mode="reflect", bias=False),
        nn.Sequential(nn.BatchNorm2d(4, eps=0.1), nn.GroupNorm(2, 4), nn.Dropout2d()),
        *(nn.MaxPool2d(2, ceil_mode=True), nn.AvgPool2d(2, 1, 1, count_include_pad=False)),
        *(nn.AdaptiveAvgPool2d((5, 4)), nn.AdaptiveMaxPool2d(4), nn.Flatten(2)),
        *(nn.Conv1d(4, 4, 2, dilation=2, groups=2), nn.BatchNorm1d(4, affine=False)),
        *(nn.MaxPool1d(2), nn.AvgPool1d(2, 1), nn.AdaptiveAvgPool1d(3), nn.Dropout1d()),
        *(nn.Flatten(), nn.Unflatten(1, (2, 6)), nn.LayerNorm(6, bias=False), nn.Softmax(2)),
        *(nn.Flatten(), nn.Linear(12, 5), nn.LeakyReLU(0.3), nn.ELU(0.5), nn.GELU("tanh")),
        *(nn.Softplus(2), *(getattr(nn, name)() for name in plain.split()), nn.LogSoftmax(1)),
    )


@pytest.mark.parametrize(
    ("make", "shape", "kind"),
    [
        (lambda: build("cnn", in_shape=(1, 8, 8), outputs=3, channels=2), (1, 8, 8), "built-in"),
        (lambda: nn.Linear(6, 1).double(), (6,), "layer"),
        (changed_mlp, (6,), "sequence"),
        (every_layer, (3, 9, 9), "sequence"),
        (hooked, (6,), "own"),
    ],
)
def test_a_network_comes_back_with_the_same_outputs(make, shape, kind):
    model = make()
    inputs = torch.rand(5, *shape).to(next(model.parameters()))
    model(inputs)  # moves batch norm's statistics
    loaded = load_model(save_model(model, "bundle", example=inputs), onnx=kind == "own")
    assert loaded.manifest["network"]["kind"] == kind
    torch.testing.assert_close(loaded(inputs), model.eval()(inputs), atol=1e-6, rtol=1e-6)


def test_that_test_has_every_layer():
    assert {type(layer).__name__ for layer in every_layer().modules()} >= set(LAYERS)


def test_a_plain_run_saves_under_runs_and_training_goes_on_undisturbed(capsys):
    model = Tutorial()
    model.norm.eval()
    state = torch.get_rng_state()
    folder = save_model(nn.DataParallel(model))
    assert torch.equal(torch.get_rng_state(), state)
    assert (model.training, model.dropout.training, model.norm.training) == (True, True, False)
    assert folder.parts[0] == "runs"
    assert f"{folder}\n  taken for a classification of inputs of 1x28x28" in capsys.readouterr().err

    nn.init.normal_(model.linear.weight, std=0.1)
    assert save_model(model) == folder
    images = torch.randint(256, (5, 28, 28), dtype=torch.uint8)
    expected = model.eval()(images[:, None] / 255).exp().detach()
    for loaded in (load_model(folder, Tutorial()), load_model(folder, onnx=True)):
        np.testing.assert_allclose(loaded.predict_proba(images), expected, atol=1e-5)


def test_a_network_for_any_size_gets_each_image_at_its_own():
    model, pixels = Pooling(), np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype="u1")
    loaded = load_model(save_model(model, "bundle", mean=0.5, std=0.25), onnx=True)
    Image.fromarray(pixels).save("wide.png")
    expected = model((torch.tensor(pixels).permute(2, 0, 1)[None] / 255 - 0.5) / 0.25).detach()
    for inputs in ("wide.png", pixels):
        np.testing.assert_allclose(loaded.predict_proba(inputs), expected, atol=1e-6)


def test_images_are_refused_where_their_normalisation_is_unknown():
    folder = save_model(nn.Linear(64, 3), "bundle", example=torch.randn(4, 64))
    with pytest.raises(InputError, match="mean and std"):
        load_model(folder).predict(Image.new("L", (8, 8)))


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid()])
def test_one_output_serves_two_classes(last):
    model, inputs = nn.Sequential(nn.Linear(3, 1), last), 3 * torch.randn(20, 3)
    loaded = load_model(save_model(model, "bundle", classes=["no", "yes"]))
    chance = model[0](inputs).sigmoid().detach()[:, 0]
    np.testing.assert_allclose(loaded.predict_proba(inputs)[:, 1], chance, atol=1e-6)
    assert loaded.predict(inputs).tolist() == np.where(chance > 0.5, "yes", "no").tolist()


def test_tokens_and_tied_weights():
    def make():
        model = nn.Sequential(nn.EmbeddingBag(9, 4), nn.Linear(4, 9))
        model[1].weight = model[0].weight
        return model

    model, tokens = make(), torch.randint(9, (6, 5))
    loaded = load_model(save_model(model, "bundle", example=tokens), make())
    assert loaded.predict(tokens.numpy()).tolist() == model(tokens).argmax(1).tolist()


@pytest.mark.parametrize("in_trial", [False, True])
def test_an_onnx_file_that_differs_from_the_model_is_not_kept(trialyard, monkeypatch, in_trial):
    class Branching(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) * (2 if len(inputs) == 2 else 1)

    monkeypatch.setattr(onnx_file, "_export_by_dynamo", onnx_file._export_by_tracing)  # it is slow
    if in_trial:
        monkeypatch.setenv("NNI_OUTPUT_DIR", "trial")
    trialyard("export", save_model(Branching(3, 2)), "-o", "bundle")
    assert not Path("bundle/model.onnx").exists()
    assert "outputs differ" in trialyard("export", "bundle", "-o", "new", "--onnx", code=1)
    assert "outputs differ" in trialyard("predict", "bundle", "inputs.csv", code=2)


def test_the_second_exporter_serves_what_the_first_cannot():
    class Spectrum(nn.Linear):
        def forward(self, inputs):
            return super().forward(torch.fft.rfft(inputs).abs())

    model, inputs = Spectrum(5, 2), torch.randn(7, 8)
    loaded = load_model(save_model(model, "bundle", example=inputs), onnx=True)
    torch.testing.assert_close(loaded(inputs), model(inputs), atol=1e-4, rtol=0)


def test_the_scores_are_those_of_the_weights_that_were_saved(monkeypatch, tmp_path):
    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path))
    data = load("digits")
    model = build("mlp", in_shape=data.shape, outputs=data.outputs, features=16)
    settings = Settings(lr=0.1, epochs=3, device="cpu", output=Path("epochs"))
    first, _, last = fit(model, data, settings)
    model.load_state_dict(torch.load("epochs/0001.pt")["model"])
    last.final()
    scores = check_scores("trialyard-model", "digits")
    assert scores["validation"] == first.metrics["default"] < last.metrics["default"]


def test_a_model_that_the_script_saved_is_not_replaced_by_the_last_epochs(monkeypatch, tmp_path):
    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path))
    data = load("digits")
    model = build("mlp", in_shape=data.shape, outputs=data.outputs, features=16)
    for epoch in fit(model, data, Settings(lr=0.1, epochs=3, device="cpu")):
        if epoch.number == 1:
            folder, score = save_model(model), epoch.metrics["default"]
    assert epoch.final()["default"] > score == check_scores(folder, "digits")["validation"]


def test_a_trial_keeps_its_score_if_its_model_cannot_be_saved(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path))
    (tmp_path / "trialyard-model").touch()
    model = nn.Linear(10, 1)
    [epoch] = fit(model, load("diabetes"), Settings(epochs=1, device="cpu"))
    assert epoch.final() == epoch.metrics
    assert "warning: the model was not saved for export" in capsys.readouterr().err
    with pytest.raises(TrialyardError, match="cannot write a bundle"):
        save_model(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": {}}, "takes a torch.nn.Module, got dict"),
        ({"folder": torch.ones(2)}, "pass inputs as example="),
        ({"folder": "."}, "already exists"),
        ({"classes": ["a", "b"]}, "3 outputs, but there are 2 classes"),
        ({"example": torch.ones(2, 5)}, r"cannot take the example batch \(2, 5\)"),
        ({"task": "ranking"}, "task must be"),
        ({"mean": 0.5}, "go together"),
        ({"parameters": {"loss": nn.MSELoss()}}, "JSON"),
    ],
)
def test_wrong_arguments_are_named(tmp_path, arguments, message):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match=message):
        save_model(**{"model": nn.Linear(4, 3), "folder": "bundle", **arguments})
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]

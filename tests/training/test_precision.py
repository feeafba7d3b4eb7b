"""When training takes bf16, that scores never do, and that a resume keeps what it had."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.nn import functional

from harness import wait_for
from trialyard import save_model
from trialyard.core.errors import InputError
from trialyard.evaluators import Classification
from trialyard.models import build
from trialyard.results.provenance import VERSIONS_FILE
from trialyard.training import Settings, device, fit
from trialyard.training.steps import AutogradStepper, DenseStepper, make_optimizer

WIDE = {"_name": "mlp", "features": 384}
IMAGES = torch.rand(64, 1, 8, 8)


@pytest.fixture
def native(monkeypatch):
    """Takes this processor for one with bf16 instructions. torch emulates them if it has none."""
    monkeypatch.setattr(device, "has_native_bf16", lambda _: True)
    monkeypatch.delenv("TRIALYARD_PRECISION", raising=False)


def wide():
    torch.manual_seed(0)
    return build(WIDE, in_shape=(1, 8, 8), outputs=10)


def watched(model):
    """The types that the first layer gives, in training and outside it."""
    seen = {True: set(), False: set()}

    def note(layer, _, outputs):
        if len(outputs) > 2:  # `auto` tries two examples in bf16
            seen[layer.training].add(outputs.dtype)

    model[1].register_forward_hook(note)
    return seen


class ThroughNumpy(nn.Identity):
    def forward(self, inputs):
        return inputs - inputs.detach().numpy().mean()


@pytest.mark.parametrize(
    ("model", "batch", "classifies", "expected"),
    [
        (wide(), IMAGES, True, "bf16"),
        (wide(), IMAGES[:4], True, "fp32"),
        (wide(), IMAGES, False, "fp32"),
        (wide(), IMAGES.flatten(1), True, "fp32"),
        (wide().double(), IMAGES, True, "fp32"),
        (wide().append(ThroughNumpy()), IMAGES, True, "fp32"),
        (wide().append(nn.LazyLinear(10)), IMAGES, True, "fp32"),
        (nn.Sequential(nn.Conv2d(1, 64, 1), nn.Conv2d(64, 64, 5, groups=2)), IMAGES, True, "bf16"),
        (
            nn.Sequential(nn.Conv2d(1, 512, 1), nn.Conv2d(512, 512, 5, groups=512)),
            IMAGES,
            True,
            "fp32",
        ),
    ],
)
def test_auto_is_bf16_for_an_image_classifier_that_gains(
    native, model, batch, classifies, expected
):
    random = torch.get_rng_state()
    assert device.choose_precision("auto", model, batch, classifies) == expected
    assert torch.get_rng_state().equal(random)
    assert all(layer.training and not layer._forward_hooks for layer in model[:2].modules())


def test_auto_is_fp32_where_bf16_would_be_emulated(lab):
    script = """
import torch
from trialyard.models import build
from trialyard.training.device import choose_precision
model, batch = build("mlp", in_shape=(1, 28, 28), outputs=10), torch.rand(64, 1, 28, 28)
print(*(choose_precision("auto", model, batch, True, resumed) for resumed in (None, "bf16")))
"""
    lab.env["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    assert lab.run("python", "-c", script).stdout == "fp32 fp32\n"


def test_the_variable_decides_what_auto_means(native, monkeypatch):
    monkeypatch.setenv("TRIALYARD_PRECISION", "fp32")
    assert device.choose_precision("auto", wide(), IMAGES, True) == "fp32"
    assert device.choose_precision("bf16", wide(), IMAGES, True) == "bf16"
    monkeypatch.setenv("TRIALYARD_PRECISION", "half")
    with pytest.raises(InputError, match="TRIALYARD_PRECISION must be auto, fp32 or bf16"):
        device.choose_precision("auto", wide(), IMAGES, True)


@pytest.mark.parametrize("optimizer", [{"lr": 0.1}, {"optimizer": "adam", "lr": 0.01}])
def test_bf16_learns_and_keeps_float32_weights(train, optimizer):
    model, history = train(precision="bf16", epochs=4, **optimizer)
    exact = train(epochs=4, **optimizer)[1]
    assert history != exact
    assert history[-1]["val_loss"] == pytest.approx(exact[-1]["val_loss"], abs=0.1)
    assert model[1].weight.dtype == torch.float32


@pytest.mark.parametrize("momentum", [0, 0.2, 0.9])
def test_the_dense_stepper_follows_autograd_in_bf16(digits, momentum):
    settings = Settings(momentum=momentum, weight_decay=0.01, precision="bf16")
    start = wide()
    dense, plain = copy.deepcopy(start), copy.deepcopy(start)
    steppers = (
        DenseStepper(dense, settings),
        AutogradStepper(plain, make_optimizer(plain, settings)),
    )
    for batch in digits.train.batches(64):
        ours, exact = (stepper(*batch, 0.05)[0].item() for stepper in steppers)
        assert ours == pytest.approx(exact, abs=0.01)
    for before, ours, exact in zip(
        *(one.parameters() for one in (start, dense, plain)), strict=True
    ):
        assert (ours - exact).norm() < 0.05 * (exact - before).norm()


def test_fit_scores_in_fp32_and_records_what_it_trained_in(native, digits, tmp_path, capsys):
    seen = watched(model := wide())
    [epoch] = fit(model, digits, Settings(epochs=1, device="cpu", output=tmp_path / "run"))
    inputs, targets = digits.test.tensors()
    exact = functional.cross_entropy(model(inputs), targets).item()
    assert epoch.final()["test_loss"] == pytest.approx(exact, rel=1e-6)
    assert seen == {True: {torch.bfloat16}, False: {torch.float32}}
    assert "training in bf16 on cpu" in capsys.readouterr().err
    manifest = json.loads((save_model(model, tmp_path / "model") / "manifest.json").read_text())
    assert manifest["settings"]["precision"] == "bf16"


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize(("network", "first"), [(WIDE, "fp32"), (WIDE, "auto"), (None, "bf16")])
def test_a_resume_keeps_its_precision(native, train, tmp_path, network, first, optimizer):
    options = {"optimizer": optimizer, "lr": 0.01}
    whole, history = train(network, precision=first, **options)
    train(network, precision=first, epochs=1, output=tmp_path, **options)
    resumed, again = train(network, output=tmp_path, **options)
    assert again == history
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def evaluate(**changes):
    seen = watched(model := wide())
    settings = Settings(dataset="digits", device="cpu", **{"epochs": 1, **changes})
    Classification.from_settings(settings).evaluate(model)
    return seen


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("auto", torch.bfloat16), ("bf16", torch.bfloat16), ("fp32", torch.float32)],
)
def test_an_evaluator_scores_in_fp32_and_resumes_as_it_trained(native, tmp_path, precision, dtype):
    expected = {True: {dtype}, False: {torch.float32}}
    assert evaluate(precision=precision, output=tmp_path) == expected
    assert evaluate(epochs=2, output=tmp_path) == expected


def test_an_evaluators_checkpoint_that_records_no_precision_is_fp32(native, tmp_path):
    evaluate(precision="fp32", output=tmp_path)
    saved = torch.load(tmp_path / "last.ckpt")
    del saved["precision"]
    torch.save(saved, tmp_path / "last.ckpt")
    assert evaluate(epochs=2, output=tmp_path)[True] == {torch.float32}


@pytest.mark.parametrize(("is_recorded", "expected"), [(True, "auto"), (False, "fp32")])
def test_a_search_that_records_no_precision_resumes_in_fp32(lab, is_recorded, expected):
    script = """
        import os, time
        with open("seen", "a") as seen:
            print(os.environ["TRIALYARD_PRECISION"], file=seen)
        time.sleep(600)
    """
    seen = lab.write("seen", "")
    experiment = lab.create(script)
    wait_for(seen.read_text)
    experiment.stop()
    if not is_recorded:
        stored = json.loads((experiment.folder / VERSIONS_FILE).read_text())
        del stored["precision"]
        (experiment.folder / VERSIONS_FILE).write_text(json.dumps(stored))
    experiment.resume()
    wait_for(lambda: len(seen.read_text().split()) == 2)
    assert seen.read_text().split() == ["auto", expected]
    assert json.loads((experiment.folder / VERSIONS_FILE).read_text())["precision"] == expected


@pytest.mark.gpu
def test_auto_is_bf16_on_a_gpu_only_for_a_large_network():
    batch, is_native = torch.rand(256, 3, 128, 128), torch.cuda.get_device_capability()[0] >= 8
    small, large = (
        build(x, in_shape=(3, 128, 128), outputs=9).cuda() for x in ("cnn", "se_resnext50")
    )
    assert device.choose_precision("auto", small, batch, True) == "fp32"
    assert device.choose_precision("auto", large, batch, True) == ("bf16" if is_native else "fp32")

import copy
import math

import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from trialyard.core.errors import InputError
from trialyard.data import load
from trialyard.models import build
from trialyard.models.bundles.networks.metadata import eval_mode
from trialyard.models.bundles.networks.scoring import top_k
from trialyard.training import Settings, fit
from trialyard.training.device import pick_device, prepare_model
from trialyard.training.run import Run, choose_stepper
from trialyard.training.steps import AutogradStepper, DenseStepper, GraphStepper

MLP = {"_name": "mlp", "features": 24}


def plain_losses(model, data, settings):
    """The loop of PyTorch's tutorial, on the batches that the seed gives."""
    options = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    if settings.optimizer == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), momentum=settings.momentum, **options)
    else:
        adam = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[settings.optimizer]
        optimizer = adam(model.parameters(), **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.epochs)
    examples = TensorDataset(*data.train.tensors())
    generator = torch.Generator().manual_seed(settings.seed)
    losses = []
    for _ in range(settings.epochs):
        order = torch.randperm(len(examples), generator=generator).tolist()
        for inputs, targets in DataLoader(examples, settings.batch_size, sampler=order):
            loss = functional.cross_entropy(model(inputs.to(next(model.parameters()))), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        if settings.schedule == "cosine":
            schedule.step()
    return losses


def our_losses(run):
    losses = []
    while not run.finished:
        run.run_epoch([lambda step, loss, outputs, targets: losses.append(loss.item())])
    return losses


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float64, 1e-9)])
@pytest.mark.parametrize(
    ("network", "changes", "stepper"),
    [
        (MLP, {}, DenseStepper),
        (MLP, {"momentum": 0.9}, DenseStepper),
        (MLP, {"momentum": 0.3, "weight_decay": 0.01, "schedule": "cosine"}, DenseStepper),
        ({**MLP, "layers": 0}, {"momentum": 1.0}, DenseStepper),
        (MLP, {"optimizer": "adamw", "weight_decay": 0.1}, AutogradStepper),
        ("cnn", {"optimizer": "adam", "schedule": "cosine"}, AutogradStepper),
        ("cnn", {"momentum": 0.9, "weight_decay": 0.01}, AutogradStepper),
    ],
)
def test_the_losses_are_those_of_a_plain_loop(digits, network, changes, stepper, dtype, tolerance):
    lr = 0.003 if "optimizer" in changes else 0.02
    settings = Settings(lr=lr, epochs=2, batch_size=50, seed=3, device="cpu", **changes)
    torch.manual_seed(0)
    model = build(network, in_shape=digits.shape, outputs=10).to(dtype)
    plain = copy.deepcopy(model)
    run = Run(model, digits, settings)
    assert type(run.stepper) is stepper
    assert our_losses(run) == pytest.approx(plain_losses(plain, digits, settings), abs=tolerance)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[1].weight.requires_grad_(False),
        lambda model: model[1].weight.register_hook(lambda gradient: 2 * gradient),
        lambda model: model[2].register_forward_hook(lambda *_: None),
        lambda model: model.insert(3, nn.Dropout()),
        lambda model: model.add_module("2", nn.Tanh()),
        lambda model: model.add_module("3", nn.Linear(24, 24, bias=False)),
    ],
)
def test_any_other_stack_goes_through_autograd(change):
    model = build(MLP, in_shape=(4,), outputs=2)
    assert DenseStepper.supports(model, Settings())
    change(model)
    assert not DenseStepper.supports(model, Settings())


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])  # the first has the dense stepper
@pytest.mark.parametrize("trains", [(False, True, True), (True, False, True)])
def test_a_layer_may_be_frozen_and_thawed_between_epochs(digits, tmp_path, activation, trains):
    def network():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 24), activation(), nn.Linear(24, 10))
        model[1].requires_grad_(trains[0])
        return model

    settings = Settings(lr=0.05, momentum=0.9, weight_decay=0.01, epochs=3, device="cpu")
    plain, generator = network(), torch.Generator().manual_seed(settings.seed)
    optimizer = torch.optim.SGD(plain.parameters(), 0.05, momentum=0.9, weight_decay=0.01)
    for flag in trains:
        plain[1].requires_grad_(flag)
        order = torch.randperm(len(digits.train), generator=generator)
        for inputs, targets in digits.train.batches(settings.batch_size, order):
            optimizer.zero_grad()
            functional.cross_entropy(plain(inputs), targets).backward()
            optimizer.step()

    def trained(epochs, folder=None):
        model, until = network(), settings.model_copy(update={"epochs": epochs})
        for epoch in fit(model, digits, until, checkpoints=folder):
            model[1].requires_grad_(trains[epoch.number % 3])
        return model.state_dict()

    torch.testing.assert_close(trained(3), plain.state_dict(), rtol=0, atol=1e-4)
    trained(1, tmp_path)
    torch.testing.assert_close(trained(3, tmp_path), trained(3), rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_layer_that_is_replaced_between_epochs_learns(digits, optimizer):
    torch.manual_seed(0)
    model, head = build(MLP, in_shape=digits.shape, outputs=10), nn.Linear(24, 10)
    untrained = head.weight.clone()
    settings = Settings(optimizer=optimizer, momentum=0.9, epochs=2, device="cpu")
    for _ in fit(model, digits, settings):
        model[-1] = head
    assert not head.weight.equal(untrained)


def test_tf32_is_off_while_a_model_is_scored(digits):
    def uses_tf32():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    seen, model = set(), nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    model.register_forward_hook(lambda module, *_: seen.add((module.training, *uses_tf32())))
    torch.set_float32_matmul_precision("high")  # as on CUDA
    try:
        *_, last = fit(model, digits, Settings(epochs=2, device="cpu"))
        last.final()
        with eval_mode(model):
            model(torch.ones(1, 64))
        assert uses_tf32() == (True, True)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {(True, True, True), (False, False, False)}


def test_scores_are_those_of_the_model_and_test_scores_come_last(digits):
    torch.manual_seed(0)
    model = build(MLP, in_shape=digits.shape, outputs=10)
    *_, last = fit(model, digits, Settings(lr=0.1, momentum=0.9, epochs=2, device="cpu"))
    result = last.final()
    for prefix, split in (("val", digits.validation), ("test", digits.test)):
        inputs, targets = split.tensors()
        outputs = model(inputs).detach()
        assert result[f"{prefix}_accuracy"] == (outputs.argmax(1) == targets).sum().item() / 300
        assert result[f"{prefix}_loss"] == pytest.approx(functional.cross_entropy(outputs, targets))
    assert (last.number, result["default"]) == (2, result["val_accuracy"])
    assert not [name for name in last.metrics if name.startswith("test")]


def test_a_seed_repeats_exactly_and_augmentation_changes_the_run(train):
    assert train(augment="shift")[1] == train(augment="shift")[1] != train()[1] != train(seed=1)[1]


def test_a_numeric_target_is_scored_by_squared_error(train):
    data = load("diabetes")
    network = {"_name": "mlp", "layers": 1, "features": 5}
    model, history = train(network, data, lr=0.001, momentum=0, batch_size=20, epochs=60)
    inputs, targets = data.validation.tensors()
    assert history[-1]["default"] == pytest.approx((model(inputs) - targets).square().mean().item())
    assert history[-1]["default"] < 0.7 * targets.var()


@pytest.mark.parametrize("dataset", ["digits", "diabetes"])
def test_a_diverged_run_stops_within_its_epoch(train, capsys, tmp_path, dataset):
    _, history = train(data=load(dataset), lr=1e6, epochs=3, batch_size=2, output=tmp_path)
    [metrics] = history
    assert all(map(math.isnan, metrics.values()))
    assert "diverged by step 50" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_max_steps_and_the_step_log(train, capsys):
    _, history = train(epochs=9, max_steps=25, log_every=10)
    assert len(history) == 2  # of 19 steps each
    lines = [
        line.split() for line in capsys.readouterr().err.splitlines() if line.startswith("step")
    ]
    assert [line[1] for line in lines] == ["10", "20"]
    assert {"loss", "top-1", "top-5", "steps/s"} <= set(lines[0])


def test_the_callers_arithmetic_keeps_its_denormals(train):
    train()
    assert torch.tensor(1e-30) * 1e-10 > 0


def test_convolutions_run_channels_last_unless_the_model_cannot(train):
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.linear = nn.Conv2d(1, 4, 3), nn.Linear(144, 10)

        def forward(self, images):
            return self.linear(self.convolution(images).view(len(images), -1))

    model, _ = train("cnn", epochs=1)
    assert model[0](torch.rand(2, 1, 8, 8)).is_contiguous(memory_format=torch.channels_last)
    assert train(Viewing)[1][-1]["default"] > 0.8


def test_batch_norm_survives_a_last_batch_of_one(train):
    def network():
        return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10))

    assert train(network, batch_size=52)[1][-1]["default"] > 0.8  # 1,197 = 23 * 52 + 1


@pytest.mark.parametrize(
    ("name", "message"),
    [("cuda:99", "not available; this process has .*cpu"), ("gpu", "auto, cpu")],
)
def test_a_missing_device_is_an_error(name, message):
    with pytest.raises(InputError, match=message):
        pick_device(name)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("cnn", 28), ("small_cnn", 32)])
def test_the_cnns_pass_085_on_fashion(name, size):
    data = load("fashion-mnist", size=size)
    torch.manual_seed(0)
    model = build(name, in_shape=data.shape, outputs=10)
    *_, last = fit(model, data, Settings(optimizer="adam", lr=0.003, epochs=2, device="cpu"))
    assert last.final()["test_accuracy"] > 0.85


@pytest.mark.slow
def test_se_resnext_learns_a_folder_of_real_images(tmp_path, monkeypatch, train):
    fashion = load("fashion-mnist")
    for split, source, count in (("train", fashion.train, 64), ("val", fashion.validation, 30)):
        for label in (0, 1, 9):
            folder = tmp_path / "photos" / split / str(label)
            folder.mkdir(parents=True)
            for number, pixels in enumerate(source.inputs[source.targets == label][:count]):
                Image.fromarray(pixels[0].numpy()).save(folder / f"{number}.png")
    monkeypatch.setenv("TRIALYARD_DATA", str(tmp_path / "cache"))
    data = load(tmp_path / "photos", size=32)
    changes = {"optimizer": "adam", "lr": 3e-4, "batch_size": 16, "epochs": 4}
    assert train("se_resnext50", data, **changes)[1][-1]["default"] > 0.75  # chance is a third


@pytest.mark.slow
def test_eager_and_compiled_training_agree():
    """In float64 and without dropout: in float32, rounding alone drives two runs apart."""
    from trialyard.models.architectures import SEResNeXt

    data = load("fashion-mnist", size=32)
    batches = list(data.train.batches(8, torch.arange(80)))
    runs = []
    for compiled in (False, True):
        torch.manual_seed(2020)
        # Both kinds of block, but not all sixteen: those take minutes to compile.
        model = SEResNeXt((1, 32, 32), 10, (1, 1), groups=32, dropout=0).double()
        prepare_model(model, torch.device("cpu"), batches[0][0])
        settings = Settings(momentum=0.9, weight_decay=1.2e-4, compile=compiled)
        stepper = choose_stepper(model.train(), data, settings)
        steps = []
        for inputs, targets in batches:
            loss, outputs = stepper(inputs, targets, 0.0125)
            steps.append([outputs, loss, top_k(outputs, targets, 1), top_k(outputs, targets, 5)])
        runs.append(steps)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    torch.testing.assert_close(*runs, rtol=0, atol=1e-8)


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [{"momentum": 0.9}, {"optimizer": "adam"}])
@pytest.mark.parametrize("network", [MLP, "cnn"])
@pytest.mark.usefixtures("cuda_graphs")
def test_a_cuda_graph_gives_the_losses_of_a_plain_loop(digits, network, changes):
    settings = Settings(lr=0.003, epochs=3, schedule="cosine", device="cuda", **changes)
    torch.manual_seed(0)
    model = build(network, in_shape=digits.shape, outputs=10)
    expected = plain_losses(copy.deepcopy(model), digits, settings)
    run = Run(model, digits, settings)
    assert our_losses(run) == pytest.approx(expected, abs=0.02)  # TF32 keeps ten bits
    assert isinstance(run.stepper, GraphStepper)
    assert run.stepper.captured_lr == run.learning_rate(2)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_cuda_run_resumes_on_either_device(train, tmp_path, precision):
    options = {"output": tmp_path, "precision": precision, "augment": "shift"}
    for epochs, device in ((2, "cuda"), (4, "cpu"), (8, "cuda")):
        _, history = train("cnn", epochs=epochs, device=device, **options)
    assert history[-1]["val_loss"] < history[1]["val_loss"]

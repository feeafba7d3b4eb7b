"""Which device a run takes and names, and when it may replay a CUDA graph."""

import copy

import pytest
import torch
from torch import nn

from trialyard.core.errors import InputError
from trialyard.core.gpus import Gpu
from trialyard.evaluators import Classification
from trialyard.models import build
from trialyard.training import Settings
from trialyard.training.device import pick_device
from trialyard.training.run import Run
from trialyard.training.steps import AutogradStepper, GraphStepper, can_replay, make_optimizer

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)"


def pretend(monkeypatch, capabilities=(), cuda="13.0"):
    """One or more GPUs, of which torch sees those in `capabilities`."""

    def init():
        raise RuntimeError(f"{OLD_DRIVER}. Please update your GPU driver.")

    monkeypatch.setattr("trialyard.training.device.visible_gpus", lambda: [Gpu(0, "0")])
    monkeypatch.setattr(torch.version, "cuda", cuda)
    for name, function in {
        "init": init,
        "is_available": lambda: bool(capabilities),
        "device_count": lambda: len(capabilities) or int(bool(cuda)),  # it asks NVML
        "get_device_capability": lambda index: capabilities[index],
        "get_device_name": lambda index: "Tesla P100",
        "get_arch_list": lambda: ["sm_75", "sm_86", "sm_90a", "sm_120", "compute_120"],
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)


def evaluate(**changes):
    settings = Settings(dataset="digits", epochs=1, **changes)
    model = build("mlp", in_shape=(1, 8, 8), outputs=10, features=8)
    return Classification.from_settings(settings).evaluate(model)


def device_lines(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if "training on" in line]


@pytest.mark.parametrize(
    ("machine", "why"),
    [
        ({"cuda": None}, "built without CUDA"),
        ({}, f"{OLD_DRIVER}; this torch needs a driver for CUDA 13.0"),
        ({"capabilities": [(6, 0)]}, "no code for the Tesla P100 (compute capability 6.0)"),
    ],
)
def test_auto_falls_back_and_says_why_once(monkeypatch, capsys, train, machine, why):
    pretend(monkeypatch, **machine)
    train(device="auto")
    [line] = device_lines(capsys)
    assert line.startswith("training on cpu, since")
    assert why in line
    with pytest.raises(InputError) as refusal:
        pick_device("cuda")
    assert why in str(refusal.value)
    train(device="cpu")
    assert device_lines(capsys) == ["training on cpu"]


@pytest.mark.filterwarnings("ignore:GPU available but not used")
def test_an_evaluator_falls_back_too(monkeypatch, capsys):
    pretend(monkeypatch)
    evaluate()
    [line] = device_lines(capsys)
    assert line.startswith(f"training on cpu, since a GPU cannot be used: {OLD_DRIVER}")


@pytest.mark.parametrize(
    ("capabilities", "device"),
    [([(8, 9)], "cuda:0"), ([(13, 0)], "cuda:0"), ([(8, 0)], "cpu"), ([(7, 0), (9, 0)], "cuda:1")],
)
def test_auto_takes_the_first_card_that_torch_has_code_for(monkeypatch, capabilities, device):
    pretend(monkeypatch, capabilities)
    assert pick_device("auto") == torch.device(device)


def network(*layers):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), *layers, nn.ReLU(), nn.Linear(32, 10))


class Own(nn.Identity):
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.append(Own()),
        lambda model: model.append(nn.BatchNorm1d(10, momentum=None)),
        lambda model: model.append(nn.TransformerEncoderLayer(10, 1, activation=lambda x: x)),
        lambda model: setattr(model[2], "forward", lambda x: x),
        lambda model: model[1].register_forward_hook(lambda *_: None),
        lambda model: model[1].register_full_backward_hook(lambda *_: None),
        lambda model: model[1].weight.register_hook(lambda _: None),
        lambda model: model[1].weight.register_post_accumulate_grad_hook(lambda _: None),
        lambda model: nn.utils.parametrizations.orthogonal(model[1]),
    ],
)
def test_a_model_that_runs_python_of_its_own_is_not_replayed(change):
    model = network(nn.BatchNorm1d(32), nn.Dropout())
    assert can_replay(model)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not can_replay(model)
    change(model)
    assert not can_replay(model)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.usefixtures("cuda_graphs")
def test_replay_equals_eager_steps_while_a_script_changes_the_model(digits, optimizer, dropout):
    settings = Settings(lr=0.01, momentum=0.9, optimizer=optimizer, epochs=5, device="cuda")
    torch.manual_seed(0)
    start = network(nn.LayerNorm(32), nn.Dropout(dropout))

    def losses(replayed):
        torch.manual_seed(1)
        run = Run(model := copy.deepcopy(start), digits, settings)
        assert isinstance(run.stepper, GraphStepper)
        if not replayed:
            run.stepper = AutogradStepper(model, make_optimizer(model, settings))
        found = []
        for change in (
            lambda: model[1].requires_grad_(False),
            lambda: model[1].requires_grad_(True),
            lambda: None,
            lambda: setattr(model[3], "p", 2 * dropout),
            lambda: model[1].register_forward_hook(lambda _, __, out: out * (len(found) % 2)),
        ):
            change()
            run.run_epoch([lambda step, loss, *_: found.append(loss.item())])
        assert hasattr(run.stepper, "graph") == replayed
        return found

    assert losses(True) == pytest.approx(losses(False), abs=1e-4)


@pytest.mark.gpu
@pytest.mark.usefixtures("cuda_graphs")
def test_replay_keeps_the_statistics_of_batch_norm(digits):
    settings = Settings(lr=0.01, epochs=2, device="cuda")
    start = network(nn.BatchNorm1d(32))
    replayed, eager = (Run(copy.deepcopy(start), digits, settings) for _ in range(2))
    eager.stepper = AutogradStepper(eager.model, make_optimizer(eager.model, settings))
    for run in (replayed, eager) * 2:
        run.run_epoch([])
    assert replayed.stepper.captured_lr == 0.01
    states = replayed.model.state_dict(), eager.model.state_dict()
    torch.testing.assert_close(*states, rtol=0, atol=1e-4)


@pytest.mark.gpu
def test_fit_and_an_evaluator_take_the_real_gpu_and_name_it(capsys, train):
    train(device="auto")
    evaluate()
    assert device_lines(capsys) == [f"training on cuda:0 ({torch.cuda.get_device_name(0)})"] * 2


@pytest.mark.gpu
def test_a_searchs_own_process_leaves_the_gpu_idle(lab):
    """With useActiveGpu: false, its trials would wait for it for ever."""
    script = """
import torch
from trialyard.evaluators import Classification
from trialyard.training import Settings

Classification.from_settings(Settings(dataset="digits", device="cuda"))
Classification.from_settings(Settings(dataset="digits"))
print(torch._C._cuda_hasPrimaryContext(0))
"""
    assert lab.run("python", "-c", script).stdout == "False\n"

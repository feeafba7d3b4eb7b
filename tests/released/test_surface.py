"""Every name, argument, flag and variable that the release offered is still there."""

import importlib
import json
import pkgutil
from pathlib import Path

import pytest
import torch
from torch import nn

import trialyard
from harness import ROOT, free_port
from released.programs import run_module, run_script, run_trialyard
from released.surface import breaks, parameters_in_help, parameters_of
from trialyard.data import load
from trialyard.models import build
from trialyard.training import Settings, fit, resolve
from trialyard.trial import Trial

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "surface.json").read_text())


@pytest.mark.parametrize("name", RELEASED["names"])
def test_public_names(name):
    module = importlib.import_module(name)
    offered = {one for one in module.__all__ if callable(getattr(module, one))}
    assert offered >= set(RELEASED["names"][name])


@pytest.mark.parametrize("path", RELEASED["signatures"])
def test_signatures(path):
    today = parameters_of(pkgutil.resolve_name(path))
    assert list(breaks(RELEASED["signatures"][path], today)) == []


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_the_flags_of_commands(command):
    today = parameters_in_help(run_trialyard(command, "--help"))
    assert list(breaks(RELEASED["commands"][command], today)) == []


@pytest.mark.parametrize("script", RELEASED["scripts"])
def test_the_flags_of_scripts(script):
    run = run_script if script.endswith(".py") else run_module
    today = parameters_in_help(run(script, "--help"))
    assert list(breaks(RELEASED["scripts"][script], today)) == []


@pytest.mark.parametrize(
    ("today", "count"),
    [
        (lambda a, b=1, new=0, *, c=2, more=0: None, 0),
        (lambda a=0, b=1, c=2: None, 0),
        (lambda a, b=1: None, 1),
        (lambda a, new=0, b=1, *, c=2: None, 1),
        (lambda a, *, b=1, c=2: None, 1),
        (lambda renamed, b=1, *, c=2: None, 2),  # one is gone, and one is new and required
        (lambda a, b, *, c=3: None, 2),
        (lambda a, b=1, *, c=2, new: None, 1),
    ],
)
def test_what_counts_as_a_break(today, count):
    released = parameters_of(lambda a, b=1, *, c=2: None)
    assert len(list(breaks(released, parameters_of(today)))) == count


def test_the_workspace_has_its_files():
    assert [path for path in RELEASED["workspace"] if not (ROOT / path).is_file()] == []


def test_networks_have_their_default_sizes():
    with torch.device("meta"):
        built = {
            name: build(name, in_shape=(3, 32, 32), outputs=10) for name in RELEASED["weights"]
        }
    sizes = {name: sum(map(torch.numel, network.parameters())) for name, network in built.items()}
    assert sizes == RELEASED["weights"]


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "augment": ["none", "shift", "shift_flip"],
        "dataset": ["fashion-mnist", "mnist", "cifar-10", "flowers-102", "digits", "diabetes"],
        "optimizer": ["sgd", "adam", "adamw"],
        "precision": ["fp32", "bf16"],
        "schedule": ["constant", "cosine"],
    }.items(),
)
def test_the_values_of_settings(name, values):
    assert [getattr(resolve(Settings, {name: one}, []), name) for one in values] == values


def test_the_attributes_and_fields_of_a_training(tmp_path, capsys):
    data = load("digits", size=4)
    assert (data.name, data.shape, data.outputs) == ("digits", (1, 4, 4), 10)
    assert data.classes == tuple("0123456789")
    assert [len(split) for split in (data.train, data.validation, data.test)] == [1197, 300, 300]
    assert [part.shape for part in data.validation.tensors()] == [(300, 1, 4, 4), (300,)]
    assert [len(targets) for _, targets in data.train.batches(1000)] == [1000, 197]

    network = nn.Sequential(nn.Flatten(), nn.Linear(16, 10))
    with Trial() as trial:
        [epoch] = fit(network, data, resolve(Settings, argv=["--epochs", "1", "--batch_size=600"]))
        assert (trial.checkpoints, trial.tensorboard.parts[0]) == (None, "runs")
        trial.finish(epoch.final())
        trial.finish({"default": float("nan")})
    finished, diverged = map(json.loads, capsys.readouterr().out.splitlines())
    assert epoch.number == 1
    assert set(epoch.metrics) >= {"default", "train_loss", "val_loss", "val_accuracy", "val_top5"}
    assert set(finished) >= {*epoch.metrics, "test_loss", "test_accuracy", "test_top5"}
    assert diverged.items() >= {"default": None, "diverged": True}.items()

    folder = trialyard.save_model(network, tmp_path / "model", data=data)
    written = json.loads((folder / "manifest.json").read_text())
    released = json.loads((HERE / "stored/bundles/network/manifest.json").read_text())
    assert set(written) >= set(released)
    for field in ("preprocessing", "scores", "versions", "files"):
        assert set(written[field]) >= set(released[field])


def test_trialyard_exec_stands_for_python(lab):
    lab.write("echo.py", "import sys; print(sys.stdout.write_through, sys.argv[1:])")
    lab.env.pop("PYTHONUNBUFFERED", None)
    assert lab.run("trialyard-exec", "echo.py", "--a", 1).stdout == "False ['--a', '1']\n"
    assert lab.run("trialyard-exec", "-u", "-m", "echo", "b").stdout == "True ['b']\n"


@pytest.mark.parametrize("wrong", ["--ray", "--cpus", "--gpus"])
def test_trialyard_exec_reads_the_flags_of_a_cluster(lab, wrong):
    flags = {"--ray": f"127.0.0.1:{free_port()}", "--cpus": 1, "--gpus": 0, wrong: -1}
    words = [word for pair in flags.items() for word in pair]
    run = lab.run("trialyard-exec", *words, lab.write("empty.py", ""), check=False)
    assert run.returncode == 2
    assert [flag for flag in flags if flag in run.stderr] == [wrong]


def test_trialyard_data_moves_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIALYARD_DATA", str(tmp_path))
    run_trialyard("data", "digits")
    assert list(tmp_path.rglob("digits*"))


def test_trialyard_parameters_reach_a_script_unless_trialyard_patches_is_0(lab):
    script = "import nni; print(nni.get_next_parameter())"
    lab.env["TRIALYARD_PARAMETERS"] = '{"lr": 3}'
    assert lab.run("python", "-c", script).stdout == "{'lr': 3}\n"
    lab.env["TRIALYARD_PATCHES"] = "0"
    assert lab.run("python", "-c", script).stdout == "{}\n"


def test_trialyard_host_asks_for_trialyard_token(lab):
    lab.env |= {"TRIALYARD_HOST": "127.0.0.1", "TRIALYARD_TOKEN": "chosen-token"}
    experiment = lab.create()
    assert experiment.request("GET", "check-status").status_code == 401
    experiment.headers = {"Authorization": "token chosen-token"}
    assert experiment.get("experiment")["id"] == experiment.id

"""The trial scripts, run as a user runs them."""

import json
import re
import runpy
import sys

import pytest
import torch

import trialyard.data
import trialyard.models
import trialyard.training
import trialyard.trial
from harness import ROOT, wait_for
from trialyard.trial import Trial

SCRIPTS = sorted((ROOT / "trials").glob("*.py"))
PUBLIC = {
    trialyard.data: ["Data", "load"],
    trialyard.models: ["build", "register"],
    trialyard.training: ["Epoch", "Settings", "fit", "resolve"],
    trialyard.trial: ["Trial"],
}


def last_line(stdout):
    return json.loads(stdout.splitlines()[-1], parse_constant=pytest.fail)


@pytest.fixture
def script(monkeypatch, tmp_path, capsys):
    """Run a script in this process, which spares importing torch again."""
    monkeypatch.chdir(tmp_path)

    def run(name, flags):
        monkeypatch.setattr(sys, "argv", [name, "--device", "cpu", *flags.split()])
        try:
            runpy.run_path(str(ROOT / "trials" / name), run_name="__main__")
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run


def test_the_public_names():
    for module, names in PUBLIC.items():
        assert module.__all__ == names
        assert all(callable(getattr(module, name)) for name in names)


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.name)
def test_scripts_import_public_names_only(path):
    imports = re.findall(r"^from (trialyard\S*) import (.+)$", path.read_text(), re.MULTILINE)
    assert imports
    for module, names in imports:
        assert set(names.split(", ")) <= set(PUBLIC[sys.modules[module]])


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("fashion.py", "--features 64.0 --lr 1e-1 --momentum 0.9 --batch-size 32"),
        ("mnist_cnn.py", "--batch-size 16 --lr 0.01 --epochs 2"),
        ("small_cnn.py", "--batch-size 16 --epochs 2"),
        ("networks.py", '--network {"_name":"mlp","layers":1}'),
    ],
)
def test_a_script_learns_and_ends_with_its_result(script, tmp_path, name, flags):
    code, out, err = script(name, f"--dataset digits {flags}")
    result = last_line(out)
    assert code == 0
    assert result["default"] == result["val_accuracy"] > 0.8
    assert result["test_accuracy"] > 0.8
    assert "epoch 1/" in err
    assert bool(list(tmp_path.glob("runs/*/events.*"))) == (name == "mnist_cnn.py")


def test_se_resnext_logs_its_steps(script):
    flags = "--dataset digits --size 16 --max-steps 2 --log-every 1"
    code, out, err = script("se_resnext.py", flags)
    assert (code, len(re.findall(r"step \d  loss .* top-1 .* top-5 .* steps/s", err))) == (0, 2)
    assert 0 <= last_line(out)["default"] <= last_line(out)["val_top5"] <= 1


def test_a_diverged_run_says_so_in_strict_json(script):
    code, out, err = script("fashion.py", "--dataset digits --lr 1000")
    assert (code, last_line(out)["default"], last_line(out)["diverged"]) == (0, None, True)
    assert "diverged" in err


def test_running_out_of_memory_fails_with_a_hint(script):
    code, _, err = script("fashion.py", f"--dataset digits --features {10**15}")
    assert code == 1
    assert err.startswith("error: out of memory; try a smaller batch_size")


def test_batch_norm_on_one_value_is_one_line(script):
    code, _, err = script("se_resnext.py", "--dataset digits --size 32 --batch-size 1")
    device, line = err.splitlines()
    assert code == 2
    assert device.startswith("training on ")
    assert line.startswith("error: batch norm cannot train on a batch of one")


@pytest.mark.slow
def test_compiling_without_a_compiler_is_one_line(lab, tmp_path):
    env = {**lab.env, "CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    flags = ["--dataset", "digits", "--device", "cpu", "--precision", "fp32", "--compile"]
    output = lab.run("python", ROOT / "trials/fashion.py", *flags, check=False, env=env)
    device, line = output.stderr.splitlines()
    assert (output.returncode, device) == (1, "training on cpu")
    assert line.startswith("error: compile needs a C++ compiler")


def test_only_a_folder_that_the_trial_made_is_marked_and_pruned(monkeypatch, tmp_path):
    own = tmp_path / "trials/a/checkpoints"
    own.mkdir(parents=True)
    monkeypatch.setenv("NNI_OUTPUT_DIR", str(own.parent))
    Trial().finish({"default": float("nan")})
    assert list(own.iterdir()) == []

    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path / "trials/b"))
    folder = Trial().checkpoints
    assert list(folder.iterdir()) == [tmp_path / "trials/b/checkpoints/.trialyard"]
    Trial().finish({"default": float("nan")})
    assert not folder.exists()


def test_a_bug_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="shapes"), Trial():
        torch.ones(2, 3) @ torch.ones(2, 3)


def test_bad_input_is_one_line_and_exit_code_2(lab):
    flags = ["--dataset", "digits", "--device", "cuda:99"]
    output = lab.run("python", ROOT / "trials/fashion.py", *flags, check=False)
    [line] = output.stderr.splitlines()
    assert (output.returncode, output.stdout) == (2, "")
    assert line.startswith("error: device cuda:99 is not available")


def test_a_killed_run_resumes_to_the_unbroken_result(lab, script, tmp_path):
    flags = "--dataset digits --size 16 --epochs 12 --augment shift"
    path = ROOT / "trials/small_cnn.py"
    killed = lab.spawn("python", path, *flags.split(), "--device", "cpu", "--output", "killed")
    wait_for((tmp_path / "killed/0002.pt").exists)
    killed.kill()
    killed.communicate()
    assert not (tmp_path / "killed/0012.pt").exists()

    _, resumed, err = script("small_cnn.py", f"{flags} --output killed")
    assert re.search(r"resuming from killed/\d{4}\.pt", err)
    assert last_line(resumed) == last_line(script("small_cnn.py", f"{flags} --output whole")[1])
    for name in ("0012.pt", "best.pt"):
        weights = [torch.load(tmp_path / run / name)["model"] for run in ("killed", "whole")]
        torch.testing.assert_close(*weights, rtol=0, atol=0)

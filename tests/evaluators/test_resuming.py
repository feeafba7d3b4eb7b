"""An evaluator's `checkpoints`."""

import functools
import json
import math
import resource
import runpy
import shutil
import signal
import sys

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from harness import ROOT
from trialyard.core.errors import InputError, TrialyardError
from trialyard.evaluators import Classification
from trialyard.training import Settings

PLATEAU = functools.partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.9)
ONE_CYCLE = functools.partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.5)


class Killed(Exception):
    pass


def kill_in_epoch(number):
    def kill(trainer, *_):
        if trainer.current_epoch + 1 == number:
            raise Killed

    return [pl.callbacks.LambdaCallback(on_train_batch_end=kill)]


def fit(folder, features=16, overrides=None, **changes):
    """Seed, build and fit as a script does. Returns the evaluator and its result."""
    flags = {"dataset": "digits", "epochs": 2, "batch_size": 300, "lr": 0.1, "momentum": 0.9}
    settings = Settings(**{**flags, "device": "cpu", "output": folder, **changes})
    evaluator = Classification.from_settings(settings, **overrides or {})
    torch.manual_seed(0)
    layers = nn.Flatten(), nn.Linear(64, features), nn.Dropout(), nn.Linear(features, 10)
    return evaluator, evaluator.fit(nn.Sequential(*layers))


@pytest.mark.parametrize(
    ("changes", "overrides"),
    [
        ({"schedule": "cosine", "augment": "shift"}, {}),
        ({"optimizer": "adam", "max_steps": 18}, {}),
        ({}, {"lr_scheduler": PLATEAU}),
        ({}, {"lr_scheduler": functools.partial(PLATEAU, mode="max"), "metric": "f1"}),
        ({}, {"lr_scheduler": PLATEAU, "check_val_every_n_epoch": 2}),
        ({}, {"lr_scheduler": ONE_CYCLE}),
        ({}, {"check_val_every_n_epoch": 2, "limit_train_batches": 0.5}),
        ({}, None),
    ],
)
def test_a_resumed_run_equals_the_unbroken_one_exactly(digits, reports, changes, overrides):
    if overrides is None:  # torch's own loader, which draws its order at another moment
        overrides = {"train_dataloaders": digits[0], "batch_size": 300}
    unbroken, expected = fit(None, overrides=overrides, epochs=5, **changes)
    curve, progress = reports.curve.copy(), reports.progress.copy()
    for epoch in (2, 4):
        with pytest.raises(Killed):
            fit("run", 16, {**overrides, "callbacks": kill_in_epoch(epoch)}, epochs=5, **changes)
    for _ in ("goes on", "has nothing left to do"):
        reports.curve.clear()
        resumed, result = fit("run", overrides=overrides, epochs=5, **changes)
        assert (result, reports.curve) == (expected, curve)
        assert reports.progress[-len(curve) :] == progress
        weights = resumed.module.state_dict(), unbroken.module.state_dict()
        torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_new_settings_apply_from_the_next_epoch(tmp_path, capsys):
    seen = []

    def note(trainer, _):
        [group] = trainer.optimizers[0].param_groups
        seen.append((group["lr"], group["weight_decay"]))

    fit("run", schedule="cosine")
    callbacks = {"callbacks": [pl.callbacks.LambdaCallback(on_train_epoch_start=note)]}
    fit("run", overrides=callbacks, schedule="cosine", epochs=4, lr=0.2, weight_decay=0.01)
    rates = [0.1 * (1 + math.cos(math.pi * done / 4)) for done in (2, 3)]
    assert seen == [(pytest.approx(rate), 0.01) for rate in rates]
    assert "lr was 0.1 and is now 0.2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": 8}, r"1.weight was \[16, 64\] and is \[8, 64\]"),
        ({"optimizer": "adam"}, "the optimizer was SGD and is Adam"),
        ({"dataset": "fashion-mnist", "size": 8}, "was digits at 1x8x8 and is fashion-mnist"),
        ({"epochs": 1}, "from epoch 2, and this run ends with epoch 1"),
        ({"max_steps": 3}, "from step 8, and this run ends with step 3"),
    ],
)
def test_another_kind_of_run_is_refused(tmp_path, capsys, changes, message):
    fit("run")
    before = (tmp_path / "run/last.ckpt").read_bytes()
    capsys.readouterr()
    with pytest.raises(InputError, match=message):
        fit("run", **changes)
    assert (tmp_path / "run/last.ckpt").read_bytes() == before
    assert capsys.readouterr().err == ""


def test_a_cycle_resumes_exactly_with_torchs_own_loader(digits):
    overrides = {"train_dataloaders": digits[0], "batch_size": 300, "lr_scheduler": ONE_CYCLE}
    _, expected = fit(None, overrides=overrides, epochs=3)
    with pytest.raises(Killed):
        fit("run", overrides={**overrides, "callbacks": kill_in_epoch(2)}, epochs=3)
    assert fit("run", overrides=overrides, epochs=3)[1] == expected


def test_another_fold_or_metric_is_refused(digits):
    def fit_fold(start, data=digits[0], **options):
        rows = torch.arange(600).roll(start)
        folds = Subset(data, rows[:300]), Subset(data, rows[300:].tolist())
        options |= {"train_dataloaders": folds[0], "val_dataloaders": folds[1], "max_epochs": 1}
        return Classification(**options, checkpoints="run").fit(nn.Linear(64, 10))

    assert fit_fold(0) == fit_fold(0)
    inputs, labels = digits[0].tensors
    for arguments in ([300], [0, TensorDataset(inputs / 2, labels)]):
        with pytest.raises(InputError, match="the data was TensorDataset"):
            fit_fold(*arguments)
    with pytest.raises(InputError, match="the metric was accuracy and is loss"):
        fit_fold(0, metric="loss")


def test_torn_and_foreign_files_are_skipped_with_a_warning(tmp_path, capsys):
    _, expected = fit("run")
    last = tmp_path / "run/last.ckpt"
    last.write_bytes(last.read_bytes()[:5000])
    assert fit("run")[1] == expected
    torch.save({"epoch": 1}, last)
    assert fit("run")[1] == expected
    assert capsys.readouterr().err.count("warning: skipping") == 2
    with pytest.raises(InputError, match="cannot keep checkpoints in"):
        fit(last)


def test_a_diverged_epoch_is_not_saved(tmp_path):
    assert math.isnan(fit("run", lr=1e6, batch_size=50)[1]["default"])
    assert not list((tmp_path / "run").iterdir())


def test_a_write_that_fails_midway_keeps_the_epoch_before(tmp_path):
    fit("run")
    before = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))  # as a full disk would
    try:
        with pytest.raises(TrialyardError, match="earlier checkpoints are intact"):
            fit("run", epochs=3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {path: path.read_bytes() for path in (tmp_path / "run").iterdir()} == before


@pytest.mark.parametrize("name", ["classification.py", "diabetes.py", "functional.py"])
def test_a_script_that_nni_starts_again_goes_on(name, reports, monkeypatch, tmp_path, capsys):
    def run(epochs):
        data = [] if name == "diabetes.py" else ["--dataset", "digits"]
        monkeypatch.setattr(sys, "argv", [name, *data, "--epochs", epochs, "--device", "cpu"])
        reports.curve.clear()
        runpy.run_path(str(ROOT / "evaluators" / name), run_name="__main__")
        out, err = capsys.readouterr()
        return json.loads(out.splitlines()[-1]), reports.curve.copy(), err

    *unbroken, _ = run("3")
    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path / "trials/a"))
    run("2")
    *resumed, err = run("3")
    assert resumed == unbroken
    assert reports.progress == [1 / 3, 2 / 3, 1, 1 / 2, 1, 1 / 3, 2 / 3, 1]
    assert [line[:9] for line in err.splitlines() if line.startswith("epoch ")] == ["epoch 3/3"]


def test_a_checkpoint_of_version_1_resumes(tmp_path, request, reports):
    stored = request.path.with_name("last-v1.ckpt")  # `fit(folder, features=2, epochs=1)`
    shutil.copy(stored, tmp_path / "last.ckpt")
    saved = torch.load(stored, weights_only=True)
    evaluator, _ = fit(tmp_path, features=2, epochs=1, lr=1e-9)
    torch.testing.assert_close(evaluator.module.state_dict(), saved["state_dict"], rtol=0, atol=0)
    reports.curve.clear()
    fit(tmp_path, features=2, epochs=2)
    assert (len(reports.curve), reports.curve[0]) == (2, saved["curve"][0][1])

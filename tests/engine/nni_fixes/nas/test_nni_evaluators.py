"""NNI's own Lightning evaluators, used with no edit."""

import signal

import nni
import pytest
import pytorch_lightning as pl
import torch
from nni.nas.evaluator.pytorch import Classification, DataLoader, Regression
from torch import nn

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def net():
    return nn.Linear(64, 10)


def make(kind, data, **options):
    train, val = (DataLoader(one, batch_size=64) for one in data)
    defaults = {"train_dataloaders": train, "val_dataloaders": val, "max_epochs": 2, **QUIET}
    return kind(**{"learning_rate": 0.03, **defaults, **options})


def classifier(digits, **options):
    return make(Classification, digits, **{"num_classes": 10, **options})


@torch.no_grad()
def accuracy(model, data):
    inputs, labels = data.tensors
    return pytest.approx((model(inputs).argmax(1) == labels).float().mean().item())


def test_it_reports_without_a_call_for_parameters(digits, reports):
    classifier(digits).evaluate(model := net())
    assert reports.finals == [accuracy(model, digits[1])]
    assert len(reports.curve) == 2


@pytest.mark.parametrize("method", ["fit", "_execute"])
def test_it_takes_a_function_that_builds_the_model(digits, method):
    evaluator = classifier(digits)
    getattr(evaluator, method)(net)
    assert evaluator.trainer.callback_metrics["val_acc"] > 0.8


def test_it_needs_no_number_of_classes(digits):
    evaluator = classifier(digits, num_classes=None)
    evaluator.evaluate(model := net())
    assert evaluator.trainer.callback_metrics["val_acc"].item() == accuracy(model, digits[1])


def test_it_takes_trainer_arguments_of_lightning_1(digits):
    old = {"gpus": 0, "progress_bar_refresh_rate": 20, "checkpoint_callback": True}
    trainer = classifier(digits, weights_summary=None, auto_select_gpus=False, **old).trainer
    assert trainer.progress_bar_callback
    assert trainer.checkpoint_callback
    assert trainer.strategy.root_device.type == "cpu"


def test_a_missing_onnx_package_is_a_warning(digits, monkeypatch):
    monkeypatch.setattr(pl.core.module, "_ONNX_AVAILABLE", False)
    with pytest.warns(UserWarning, match="ONNX conversion failed"):
        classifier(digits, export_onnx=True, max_epochs=1).evaluate(net())


def test_each_use_starts_fresh(digits, reports):
    nni.get_next_parameter()
    # With the first model's best score in mind, it would stop the second after one epoch.
    patient = pl.callbacks.EarlyStopping("val_loss", patience=1)
    evaluator = classifier(digits, callbacks=[patient], max_epochs=3)
    models = [net(), net()]
    for model in models:
        evaluator.evaluate(model)
    assert reports.finals == [accuracy(model, digits[1]) for model in models]
    assert len(reports.curve) == 6


@pytest.mark.parametrize("options", [{"max_steps": 5}, {"max_steps": 25}])
def test_a_run_that_ends_between_validations_scores_its_last_weights(digits, reports, options):
    nni.get_next_parameter()
    classifier(digits, **options).evaluate(model := net())
    assert reports.finals == [accuracy(model, digits[1])]


def test_a_run_without_validation_reports_its_training_score(digits, reports):
    evaluator = classifier(digits, limit_val_batches=0)
    evaluator.evaluate(net())
    assert reports.finals == [evaluator.trainer.callback_metrics["train_acc"].item()]


def test_a_column_of_outputs_is_not_broadcast(diabetes):
    evaluator = make(Regression, diabetes, learning_rate=5.0)
    evaluator.evaluate(model := nn.Linear(10, 1))
    inputs, targets = diabetes[1].tensors
    mse = pytest.approx(nn.functional.mse_loss(model(inputs)[:, 0], targets).item())
    logged = evaluator.trainer.callback_metrics
    assert [logged["val_loss"].item(), logged["val_mse"].item()] == [mse, mse]


def test_the_first_of_two_validation_loaders_is_the_score(digits, reports):
    nni.get_next_parameter()
    loaders = [DataLoader(data, batch_size=64) for data in digits[::-1]]
    classifier(digits, val_dataloaders=loaders).evaluate(model := net())
    assert reports.finals == [accuracy(model, digits[1])]


def test_a_checkpoint_loads(digits, tmp_path):
    first = classifier(digits)
    first.evaluate(trained := net())
    first.trainer.save_checkpoint(tmp_path / "model.ckpt")
    assert torch.load(tmp_path / "model.ckpt")["hyper_parameters"]["learning_rate"] == 0.03
    second = classifier(digits)
    second.fit_kwargs["ckpt_path"] = tmp_path / "model.ckpt"
    second.evaluate(loaded := net())
    assert loaded.weight.equal(trained.weight)


def test_ctrl_c_stays_an_interrupt(digits):
    def interrupt(*_):
        raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    callback = pl.callbacks.LambdaCallback(on_train_batch_end=interrupt)
    with pytest.raises((KeyboardInterrupt, SystemExit)) as caught:
        classifier(digits, callbacks=[callback]).evaluate(net())
    assert signal.signal(signal.SIGINT, handler) == handler
    assert caught.type is KeyboardInterrupt

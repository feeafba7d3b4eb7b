"""Objects of the package `lightning`, where NNI knows only `pytorch_lightning`."""

import pickle

import lightning.pytorch as lp
import nni
import pytest
import torch
from nni.nas.evaluator import pytorch as stock
from nni.nas.experiment import NasExperiment
from nni.nas.nn.pytorch import LayerChoice, ModelSpace
from nni.nas.strategy import DARTS
from torch import nn
from torch.utils.data import DataLoader

from trialyard.core.errors import InputError
from trialyard.evaluators import Classification, Lightning, Report

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class Digits(lp.LightningDataModule):
    def __init__(self, train, validation):
        super().__init__()
        self.train, self.validation = train, validation

    def train_dataloader(self):
        return DataLoader(self.train, 256)

    def val_dataloader(self):
        return DataLoader(self.validation, 256)


class Plain(lp.LightningModule):
    def __init__(self, lr=0.03):
        super().__init__()
        self.save_hyperparameters()

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("acc", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


class Space(ModelSpace):
    def __init__(self):
        super().__init__()
        self.layer = LayerChoice([nn.Linear(64, 10), nn.Linear(64, 10, bias=False)], label="layer")

    def forward(self, inputs):
        return self.layer(inputs)


def accuracy(model, data):
    inputs, labels = data.tensors
    return pytest.approx((model(inputs).argmax(1) == labels).float().mean().item())


@pytest.mark.parametrize("kind", [Classification, stock.Classification])
def test_an_evaluator_takes_its_data_module_callbacks_logger_and_strategy(kind, digits, tmp_path):
    best = lp.callbacks.ModelCheckpoint(tmp_path / "best", monitor="val_acc", mode="max")
    patient = lp.callbacks.EarlyStopping("val_acc", min_delta=1, patience=1, mode="max")
    evaluator = kind(
        datamodule=Digits(*digits),
        callbacks=[best, patient],
        logger=lp.loggers.CSVLogger(tmp_path, "logs"),
        strategy=lp.strategies.SingleDeviceStrategy(accelerator=lp.accelerators.CPUAccelerator()),
        max_epochs=9,
    )
    evaluator.fit(model := nn.Linear(64, 10))
    assert evaluator.trainer.callback_metrics["val_acc"].item() == accuracy(model, digits[1])
    assert evaluator.trainer.current_epoch == 2
    assert evaluator.trainer.checkpoint_callbacks == [best]
    assert isinstance(best, lp.callbacks.ModelCheckpoint)
    assert best.best_model_path == str(*(tmp_path / "best").iterdir())
    assert "val_acc" in (tmp_path / "logs/version_0/metrics.csv").read_text()


def test_a_data_module_without_validation_is_still_noticed():
    with pytest.raises(InputError, match="give the datamodule a val_dataloader"):
        Classification(datamodule=lp.LightningDataModule()).fit(nn.Linear(64, 10))


def own_evaluator(digits, module):
    report = Report("acc", optimize_mode="maximize")
    timer = nni.trace(lp.callbacks.Timer)()
    trainer = nni.trace(lp.Trainer)(max_epochs=1, callbacks=[report, timer], **QUIET)
    return Lightning(module, trainer, datamodule=Digits(*digits))


@pytest.mark.parametrize("kind", [Plain, nni.trace(Plain)])
def test_its_module_and_trainer_train_here_and_as_sent_to_a_trial(kind, digits, reports):
    evaluator = own_evaluator(digits, kind(lr=0.02))
    sent = nni.load(nni.dump(evaluator, pickle_size_limit=-1))
    assert isinstance(pickle.loads(pickle.dumps(evaluator.module)), stock.LightningModule)
    for one in (evaluator, evaluator, sent):
        one.evaluate(model := nn.Linear(64, 10))
        assert reports.finals.pop()["default"] == accuracy(model, digits[1])
        assert one.trainer.optimizers[0].defaults["lr"] == 0.02


def test_a_one_shot_search_takes_them(digits, home):
    strategy, space = DARTS(), Space()
    experiment = NasExperiment(space, own_evaluator(digits, Plain()), strategy)
    assert experiment.run()
    assert strategy.oneshot_module.trainer.global_step > 0
    assert experiment.export_top_models(formatter="dict") in ([{"layer": 0}], [{"layer": 1}])
    experiment.stop()


def test_a_trainer_that_cannot_be_built_anew_is_refused():
    with pytest.raises(InputError, match=r"nni\.trace\(Trainer\)"):
        Lightning(Plain(), lp.Trainer(**QUIET))


def test_report_works_in_its_own_trainer(digits, reports):
    module = Plain()
    module.model = nn.Linear(64, 10)
    lp.Trainer(max_epochs=2, callbacks=[Report("acc")], **QUIET).fit(module, Digits(*digits))
    assert [final["default"] for final in reports.finals] == [accuracy(module.model, digits[1])]
    assert len(reports.curve) == 2

"""With ModelCheckpoint or EarlyStopping, the best validation's weights are scored and kept."""

import pytest
import pytorch_lightning as pl
import torch
from nni.nas.evaluator import pytorch as stock
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trialyard import load_model
from trialyard.core.errors import InputError
from trialyard.evaluators import Regression, Report

# Each epoch takes the weight halfway to 8: to 4, 6, 7 and 7.5. Validation wants 6.
TRAIN, VALIDATION = (TensorDataset(torch.ones(2, 1), torch.full((2, 1), y)) for y in (8.0, 6.0))
ERRORS = [4, 0, 1, 2.25]


def network():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def regressor(callbacks, **options):
    data = {"train_dataloaders": TRAIN, "val_dataloaders": VALIDATION, "max_epochs": 4}
    options = {"optimizer": torch.optim.SGD, "learning_rate": 0.25, **data, **options}
    return Regression(callbacks=callbacks, **options)


def scores(results):
    return [result["default"] for result in results]


@pytest.mark.parametrize(
    ("callbacks", "weight"),
    [
        (lambda: [EarlyStopping("val_loss", patience=2)], 6),
        (lambda: [ModelCheckpoint(monitor="val_mae")], 6),
        (lambda: [EarlyStopping("val_loss"), ModelCheckpoint(monitor="val_mae", mode="max")], 4),
        (lambda: [ModelCheckpoint()], 7.5),
        (lambda: [ModelCheckpoint(monitor="step", mode="max", save_top_k=2)], 7.5),
        (list, 7.5),
    ],
)
def test_the_score_the_test_and_the_bundle_are_of_the_same_weights(
    reports, monkeypatch, tmp_path, callbacks, weight
):
    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path))
    result = regressor(callbacks(), test_dataloaders=TRAIN).fit(model := network())
    assert model.weight.item() == weight
    assert (result["default"], result["test_mse"]) == ((weight - 6) ** 2, (weight - 8) ** 2)
    assert (scores(reports.curve), reports.finals) == (ERRORS, [result])
    bundle = load_model("trialyard-model")
    assert bundle.predict(torch.ones(1, 1)) == [weight]
    assert bundle.manifest["scores"]["validation"]["mse"] == result["default"]


def test_a_second_model_does_not_get_the_first_ones_weights():
    evaluator = regressor([EarlyStopping("val_loss")])
    evaluator.fit(network())
    nn.init.constant_((model := network()).weight, 6)
    assert evaluator.fit(model)["default"] == 1


def test_weights_after_the_last_regular_validation_may_be_the_best():
    options = {"learning_rate": 0.125, "max_epochs": 5, "check_val_every_n_epoch": 2}
    regressor([EarlyStopping("val_loss")], **options).fit(model := network())
    assert model.weight.item() == 8 * (1 - 0.75**5)


@pytest.mark.parametrize("epochs", [1, 2, 3, 4])
def test_a_resumed_run_knows_the_best_weights(epochs):
    regressor([EarlyStopping("val_loss")], checkpoints="run", max_epochs=epochs).fit(network())
    result = regressor([EarlyStopping("val_loss")], checkpoints="run").fit(model := network())
    assert (result["default"], model.weight.item()) == (0, 6)


def test_a_run_that_diverges_late_keeps_its_best():
    def spoil(trainer, module):
        if trainer.current_epoch == 2:
            nn.init.constant_(module.model.weight, torch.nan)

    callbacks = [EarlyStopping("val_loss"), LambdaCallback(on_train_epoch_start=spoil)]
    assert regressor(callbacks).fit(network())["default"] == 0


class Own(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("error", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.25)


def test_report_gives_the_best_result_and_puts_its_weights_back(reports):
    def fit(epochs, **options):
        best = ModelCheckpoint("best", monitor="error")
        callbacks = [Report("error"), best, ModelCheckpoint("last", "last")]
        quiet = {"logger": False, "enable_progress_bar": False}
        trainer = pl.Trainer(max_epochs=epochs, callbacks=callbacks, **quiet)
        trainer.fit(module := Own(), DataLoader(TRAIN, 2), DataLoader(VALIDATION, 2), **options)
        saved = torch.load(best.best_model_path)["state_dict"]
        assert module.net.weight.item() == saved["net.weight"].item() == 6

    fit(3)
    fit(4, ckpt_path="last/last.ckpt")
    assert (scores(reports.curve), scores(reports.finals)) == (ERRORS, [0, 0])


def of_nni(callbacks, **options):
    data = {"train_dataloaders": TRAIN, "val_dataloaders": VALIDATION}
    loaders = {name: stock.DataLoader(rows, batch_size=2) for name, rows in data.items()}
    options = {"max_epochs": 4, "logger": False, "enable_progress_bar": False, **loaders, **options}
    return stock.Regression(
        optimizer=torch.optim.SGD, learning_rate=0.25, callbacks=callbacks, **options
    )


@pytest.mark.parametrize(
    ("callbacks", "weight"),
    [
        (lambda: [EarlyStopping("val_loss", patience=2)], 6),
        (lambda: [ModelCheckpoint(monitor="val_mse", mode="max")], 4),
        (list, 7.5),
    ],
)
def test_nnis_own_evaluator_scores_and_keeps_the_best(
    reports, monkeypatch, tmp_path, callbacks, weight
):
    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path))
    (evaluator := of_nni(callbacks())).evaluate(model := network())
    assert model.weight.item() == weight
    assert (reports.curve, reports.finals) == (ERRORS, [(weight - 6) ** 2])
    assert load_model("trialyard-model").predict(torch.ones(1, 1)) == [weight]

    nn.init.constant_((model := network()).weight, 8)
    evaluator.evaluate(model)
    assert (model.weight.item(), reports.finals[1:]) == (8, [4])


def test_nnis_own_evaluator_keeps_the_best_if_it_ends_between_validations(reports):
    evaluator = of_nni([EarlyStopping("val_loss")], max_epochs=5, check_val_every_n_epoch=2)
    evaluator.evaluate(model := network())
    assert (model.weight.item(), reports.finals) == (6, [0])


def test_nnis_own_evaluators_refuse_a_module_with_its_own_steps(reports):
    for evaluator in (of_nni([]), stock.Classification(num_classes=2, logger=False)):
        with pytest.raises(InputError, match=r"Own has its own training_step.*Report"):
            evaluator.evaluate(Own())
    assert not reports.finals

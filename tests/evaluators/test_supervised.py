"""trialyard's evaluators, called directly."""

import functools
import math
from types import SimpleNamespace

import lightning.pytorch
import nni
import pytest
import pytorch_lightning as pl
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional
from torch.utils.data import Subset, TensorDataset

from models.bundles.checks import check_scores
from trialyard import evaluators, load_model
from trialyard.core.errors import InputError
from trialyard.data import load
from trialyard.evaluators import Classification, DataLoader, FunctionalEvaluator, Regression, Report
from trialyard.models.bundles.diagnostics import read_diagnostics
from trialyard.training import Settings, fit


class Net(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)


def classifier(digits, **options):
    defaults = {"train_dataloaders": digits[0], "val_dataloaders": digits[1], "max_epochs": 2}
    return Classification(**{"learning_rate": 0.03, **defaults, **options})


def regressor(diabetes, **options):
    defaults = {"train_dataloaders": diabetes[0], "val_dataloaders": diabetes[1], "max_epochs": 2}
    return Regression(**{**defaults, **options})


@torch.no_grad()
def accuracy(model, data):
    inputs, labels = data.tensors
    return pytest.approx(metrics.accuracy_score(labels, model(inputs).argmax(1)))


def test_public_names():
    assert evaluators.__all__ == [
        *("Classification", "DataLoader", "FunctionalEvaluator", "Lightning"),
        *("LightningModule", "Regression", "Report", "Trainer"),
    ]
    assert all(hasattr(evaluators, name) for name in evaluators.__all__)


def test_one_evaluator_fits_a_class_a_function_and_an_instance(digits, reports, tmp_path, capsys):
    evaluator, instance = classifier(digits), Net()
    results = [evaluator.fit(model) for model in (Net, lambda: Net(), instance)]
    assert all(result["default"] > 0.8 for result in results)
    assert results[-1]["accuracy"] == accuracy(instance, digits[1])
    assert reports.finals == results == reports.curve[1::2]  # two epochs each, no sanity check
    assert len(reports.curve) == 6
    assert not list(tmp_path.iterdir())
    assert capsys.readouterr().out == ""


def test_an_nni_2_script_runs(digits, reports):
    train, val = (nni.trace(Subset)(data, range(len(data))) for data in digits)
    evaluator = Classification(
        train_dataloader=DataLoader(train, batch_size=20),
        val_dataloaders=DataLoader(val, batch_size=100),
        optimizer=torch.optim.SGD,
        learning_rate=0.5,
        max_epochs=2,
        limit_train_batches=0.5,
        progress_bar_refresh_rate=0,
        gpus=0,
        export_onnx=False,
    )
    evaluator._execute(Net)
    assert evaluator.trainer.global_step == 60
    assert reports.finals[0]["default"] > 0.7


@pytest.mark.parametrize("flat_outputs", [False, True])
@pytest.mark.parametrize("target_shape", [(-1,), (-1, 1)])
def test_regression_scores_equal_scikit_learns(diabetes, flat_outputs, target_shape):
    data = [
        TensorDataset(x, y.double().reshape(target_shape)) for x, y in (d.tensors for d in diabetes)
    ]
    model = nn.Sequential(nn.Linear(10, 1), nn.Flatten(0) if flat_outputs else nn.Identity())
    result = regressor(data, learning_rate=5.0).fit(model)
    inputs, targets = diabetes[1].tensors
    pair = targets.numpy(), model(inputs).detach().flatten().numpy()
    mse = metrics.mean_squared_error(*pair)
    expected = {"mae": metrics.mean_absolute_error(*pair), "r2": metrics.r2_score(*pair)}
    assert result == pytest.approx({"default": mse, "mse": mse, "loss": mse, **expected}, rel=1e-4)


def test_the_first_of_several_loaders_is_the_score(digits):
    model = Net()
    loaders = {"val_dataloaders": digits[::-1], "test_dataloaders": digits[0]}
    result = classifier(digits, **loaders).fit(model)
    assert result["default"] == accuracy(model, digits[1])
    assert result["accuracy_1"] == accuracy(model, digits[0])
    assert result["test_accuracy"] == accuracy(model, digits[0])


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 5},
        {"max_epochs": 3, "check_val_every_n_epoch": 2},
        {"train_dataloaders": None},
    ],
)
def test_the_final_result_scores_the_final_weights(digits, reports, options):
    model = Net()
    classifier(digits, **options).fit(model)
    [final] = reports.finals
    assert final["default"] == accuracy(model, digits[1])
    assert final == reports.curve[-1]


def test_own_loss_optimiser_and_schedule(digits):
    evaluator = classifier(
        digits,
        criterion=nn.CrossEntropyLoss(label_smoothing=0.1),
        optimizer=functools.partial(torch.optim.SGD, lr=0.4, momentum=0.9),
        lr_scheduler=functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5),
    )
    assert evaluator.fit(Net)["default"] > 0.8
    [group] = evaluator.trainer.optimizers[0].param_groups
    assert (group["lr"], group["momentum"]) == (0.1, 0.9)


@pytest.fixture
def is_zero(digits):
    return [TensorDataset(x, (y == 0).long()) for x, y in (data.tensors for data in digits)]


def test_one_output_serves_two_classes(is_zero):
    evaluator = classifier(is_zero, criterion=nn.BCEWithLogitsLoss, max_epochs=4)
    assert evaluator.fit(nn.Linear(64, 1))["default"] > 0.97


@pytest.mark.parametrize(
    ("criterion", "last_layer"),
    [
        (nn.BCEWithLogitsLoss(pos_weight=torch.tensor(9.0)), nn.Identity()),
        (functional.binary_cross_entropy_with_logits, nn.Identity()),
        (lambda *pair: functional.binary_cross_entropy_with_logits(*pair), nn.Identity()),
        (nn.BCELoss, nn.Sigmoid()),
        (functional.binary_cross_entropy, nn.Sigmoid()),
    ],
)
def test_logits_are_cut_at_zero_and_probabilities_at_a_half(criterion, last_layer):
    data = TensorDataset(torch.tensor([[-2.0], [-0.2], [0.2], [2.0]]), torch.tensor([0, 0, 1, 1]))
    assert Classification(criterion, val_dataloaders=data).fit(last_layer)["default"] == 1


@pytest.mark.parametrize(
    "criterion",
    [
        nn.CrossEntropyLoss,
        functional.nll_loss,
        functools.partial(functional.cross_entropy, label_smoothing=0.1),
    ],
)
def test_a_loss_that_needs_a_column_a_class_refuses_one_output(is_zero, criterion):
    with pytest.raises(InputError, match="1 outputs, but the data has 2 classes"):
        classifier(is_zero, criterion=criterion).fit(nn.Linear(64, 1))


@pytest.mark.parametrize("kind", ["ten logits", "ten probabilities", "two logits", "one logit"])
@pytest.mark.parametrize(
    "metric", ["balanced-accuracy", "f1", "mcc", "roc-auc", "average-precision", "log-loss"]
)
def test_a_chosen_metric_is_that_of_all_rows(digits, is_zero, kind, metric):
    outputs = {"ten": 10, "two": 2, "one": 1}[kind.split()[0]]
    model, data = nn.Linear(64, outputs), (digits if outputs == 10 else is_zero)[1]
    inputs, labels = data.tensors
    logits = model(inputs).detach().double()
    shares = functional.pad(logits, (int(outputs == 1), 0)).softmax(1)
    chosen = shares.argmax(1)
    truth = (functional.one_hot(labels), shares) if outputs == 10 else (labels, shares[:, 1])
    average = "macro" if outputs == 10 else "binary"
    expected = {
        "balanced-accuracy": metrics.balanced_accuracy_score(labels, chosen),
        "f1": metrics.f1_score(labels, chosen, average=average),
        "mcc": metrics.matthews_corrcoef(labels, chosen),
        "roc-auc": metrics.roc_auc_score(*truth),
        "average-precision": metrics.average_precision_score(*truth),
        "log-loss": metrics.log_loss(labels, shares),
    }[metric]

    criterion = nn.BCEWithLogitsLoss if outputs == 1 else nn.CrossEntropyLoss
    data = {"val_dataloaders": data, "test_dataloaders": data}
    evaluator = Classification(criterion, metric=metric, **data)
    result = evaluator.fit(nn.Sequential(model, nn.Softmax(1)) if "prob" in kind else model)
    key = metric.replace("-", "_")
    assert result["default"] == result[key] == result[f"test_{key}"]
    assert result["default"] == pytest.approx(expected, abs=1e-4)
    assert evaluator.optimize_mode == ("minimize" if metric == "log-loss" else "maximize")


def test_the_chosen_metric_is_the_score_and_sets_the_direction(digits, diabetes):
    for metric, mode in (("mae", "minimize"), ("r2", "maximize"), ("rmse", "minimize")):
        evaluator = nni.load(nni.dump(regressor(diabetes, metric=metric), pickle_size_limit=-1))
        result = evaluator.fit(nn.Linear(10, 1))
        assert (result["default"], evaluator.optimize_mode) == (result[metric], mode)
    assert result["rmse"] == pytest.approx(result["mse"] ** 0.5)
    evaluator = classifier(digits, metric="loss")
    result = evaluator.fit(Net)
    assert (result["default"], evaluator.optimize_mode) == (result["loss"], "minimize")
    report = Report("val_loss", optimize_mode="minimize")  # whose final result comes first
    assert classifier(digits, callbacks=[report]).optimize_mode == "minimize"


def test_ignored_labels_carry_no_weight():
    data = TensorDataset(torch.eye(2)[[0, 0, 0, 0]], torch.tensor([0, -100, 1, 1]))
    result = Classification(val_dataloaders=data, batch_size=2).fit(nn.Identity())
    assert result["accuracy"] == pytest.approx(1 / 3)


def test_tf32_is_off_while_an_evaluator_scores(digits):
    seen, model = set(), Net()
    cudnn = torch.backends.cudnn
    model.register_forward_hook(lambda module, *_: seen.add((module.training, cudnn.allow_tf32)))
    classifier(digits, test_dataloaders=digits[1], max_epochs=1).fit(model)
    assert seen == {(True, True), (False, False)}


def test_a_data_module_serves_as_the_data(digits):
    module = pl.LightningDataModule.from_datasets(*digits, batch_size=64)
    result = Classification(datamodule=module, learning_rate=0.03, max_steps=30).fit(Net)
    assert result["default"] > 0.7


@pytest.mark.parametrize(
    ("outputs", "criterion"), [(2, nn.CrossEntropyLoss), (1, nn.BCEWithLogitsLoss)]
)
def test_a_diverged_model_scores_nan(is_zero, outputs, criterion):
    model = nn.Linear(64, outputs)
    nn.init.constant_(model.weight, math.nan)
    assert math.isnan(classifier(is_zero, criterion=criterion, max_epochs=1).fit(model)["default"])


@pytest.mark.parametrize(
    ("make", "outputs", "options", "message"),
    [
        (classifier, 7, {}, "7 outputs, but the data has 10 classes"),
        (classifier, 12, {}, "12 outputs, but the data has 10 classes; pass num_classes=12"),
        (classifier, 7, {"num_classes": 7}, "7 outputs, but the data has label"),
        (classifier, 7, {"num_sanity_val_steps": 0}, "7 outputs"),
        (classifier, 10, {"val_dataloaders": None}, "no validation data: pass val_dataloaders"),
        (classifier, 10, {"val_dataloaders": TensorDataset(torch.empty(0))}, "data is empty"),
        (classifier, 10, {"limit_val_batches": 0}, "limit_val_batches is 0"),
        (classifier, 10, {"max_epoch": 1}, "did you mean 'max_epochs'"),
        (classifier, 10, {"optimizer": torch.optim.SGD(Net().parameters())}, "must be a class"),
        (classifier, 10, {"metric": "acuracy"}, "did you mean 'accuracy'"),
        (regressor, 1, {"metric": "f1"}, "metric 'f1' is not known"),
        (regressor, 3, {}, r"outputs have shape \(64, 3\), but the targets have shape \(64,\)"),
    ],
)
def test_errors_come_before_training(digits, reports, make, outputs, options, message):
    model = nn.Linear(64, outputs)
    before = model.weight.clone()
    with pytest.raises(InputError, match=message):
        make(digits, **options).fit(model)
    assert model.weight.equal(before)
    assert reports.curve == reports.finals == []


def test_checkpoints_resume(digits, tmp_path, capsys):
    first = classifier(digits, checkpoints=tmp_path / "run").fit(Net)
    assert classifier(digits, checkpoints=tmp_path / "run").fit(Net) == first
    capsys.readouterr()
    classifier(digits, checkpoints=tmp_path / "run", max_epochs=3).fit(Net)
    resuming, _device, epoch = capsys.readouterr().err.splitlines()
    assert resuming.startswith("resuming from")
    assert epoch.startswith("epoch 3/3")
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["last.ckpt"]


def test_settings_reach_the_training(capsys):
    flags = {"optimizer": "sgd", "lr": 0.2, "momentum": 0.5, "weight_decay": 0.01}
    flags |= {"schedule": "cosine", "epochs": 2, "max_steps": 15, "batch_size": 100, "log_every": 5}
    flags |= {"size": 12, "augment": "shift", "precision": "bf16", "device": "cpu"}
    evaluator = Classification.from_settings(Settings(dataset="digits", **flags))
    result = evaluator.fit(nn.Sequential(nn.Flatten(), nn.Linear(144, 10)))
    assert set(result) == {"default", "accuracy", "loss", "test_accuracy", "test_loss"}
    assert (evaluator.trainer.global_step, evaluator.trainer.precision) == (15, "bf16-mixed")
    [group] = evaluator.trainer.optimizers[0].param_groups
    assert (group["momentum"], group["weight_decay"], group["initial_lr"]) == (0.5, 0.01, 0.2)
    assert group["lr"] < 0.2
    assert "step 10  loss" in capsys.readouterr().err
    with pytest.raises(InputError, match="use Regression"):
        Classification.from_settings(Settings(dataset="diabetes"))


@pytest.mark.parametrize("model", [Net, Net()])
def test_a_function_gets_the_very_object(model):
    evaluator = FunctionalEvaluator(lambda given, extra: (given, extra), extra=3)
    for given, extra in (evaluator.fit(model), evaluator._execute(model)):
        assert given is model
        assert extra == 3


class Own(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log_dict({"val_loss": self.training_step(batch), "size": 1.0})

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)


@pytest.mark.parametrize("package", [pl, lightning.pytorch])
def test_a_modules_own_training_is_never_ignored(digits, reports, package):
    class Network(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def forward(self, inputs):
            return self.net(inputs)

    assert classifier(digits).fit(Network())["default"] > 0.8
    for hook in ("training_step", "configure_optimizers"):
        kind = type("Mine", (Network,), {hook: getattr(Own, hook)})
        for model in (kind, kind()):
            with pytest.raises(InputError, match=f"Mine has its own {hook}, .*Report"):
                classifier(digits).fit(model)
    assert len(reports.finals) == 1


def own_trainer(report):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return pl.Trainer(max_epochs=2, callbacks=[report], **quiet)


def test_report_serves_any_lightning_module(digits, reports):
    train, val = (DataLoader(data, batch_size=100) for data in digits)
    trainer, module = own_trainer(Report("val_loss", "size")), Own()
    trainer.fit(module, train, val)
    [scores] = trainer.validate(module, val, verbose=False)  # makes no second final result
    assert reports.finals == [{"default": scores["val_loss"], **scores}] == reports.curve[1:]


@pytest.mark.parametrize("trains", [False, True])
def test_a_validation_is_final_only_if_no_training_follows(digits, reports, monkeypatch, trains):
    train, val = (DataLoader(data, batch_size=100) for data in digits)
    trainer, module, at_exit = own_trainer(Report("val_loss")), Own(), []
    monkeypatch.setattr(evaluators.report, "atexit", SimpleNamespace(register=at_exit.append))
    trainer.validate(module, val, verbose=False)
    if trains:
        trainer.fit(module, train, val)
    for function in at_exit:
        function()
    assert len(reports.curve) == (3 if trains else 1)
    assert reports.finals == reports.curve[-1:]


def test_an_evaluator_that_only_validates_reports_at_once(digits, reports):
    class Sampled(Own, evaluators.LightningModule):
        pass

    trainer = evaluators.Trainer(
        callbacks=[Report("val_loss")], logger=False, enable_checkpointing=False
    )
    evaluators.Lightning(Sampled(), trainer, None, DataLoader(digits[1], batch_size=100)).fit(Net)
    assert len(reports.finals) == 1
    assert reports.finals == reports.curve


def test_report_refuses_before_training(digits):
    train, val = (DataLoader(data, batch_size=100) for data in digits)
    for loaders, message in (
        ((train, val), "did you mean 'val_loss'"),
        ((train,), "no validation"),
    ):
        trainer = own_trainer(Report("val_los"))
        with pytest.raises(InputError, match=message):
            trainer.fit(Own(), *loaders)
        assert trainer.global_step == 0


def test_a_trial_keeps_a_model_of_the_users_own_data(digits, monkeypatch, tmp_path):
    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path))
    train, validation = digits
    validation.classes = list("abcdefghij")
    loaders = {"train_dataloaders": train, "val_dataloaders": validation, "test_dataloaders": train}
    result = Classification(**loaders, learning_rate=0.03, max_epochs=1).fit(Net)

    model = load_model("trialyard-model", onnx=True)
    for split, data in (("validation", validation), ("test", train)):
        inputs, targets = data.tensors
        accuracy = metrics.accuracy_score(
            [model.classes[i] for i in targets], model.predict(inputs)
        )
        assert model.manifest["scores"][split]["accuracy"] == pytest.approx(accuracy)
    confusion = read_diagnostics(tmp_path)
    assert confusion.classes == validation.classes
    assert torch.tensor(confusion.counts).trace() / 300 == pytest.approx(result["default"])


def test_a_function_that_never_asks_for_the_final_result_keeps_its_model(monkeypatch, tmp_path):
    def train(model):
        [epoch] = fit(model, load("diabetes"), Settings(epochs=1, device="cpu"))
        return epoch.metrics["default"]

    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path))
    score = FunctionalEvaluator(train).fit(nn.Linear(10, 1))
    assert check_scores("trialyard-model", "diabetes")["validation"] == pytest.approx(score)

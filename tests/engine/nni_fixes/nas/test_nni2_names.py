"""Code written for NNI 2, with its imports unchanged."""

import json

import nni
import nni.retiarii.evaluator.pytorch.lightning as pl
import nni.retiarii.nn.pytorch as nn
import pytest
import torch
from nni.retiarii import basic_unit, fixed_arch, model_wrapper, serialize, serialize_cls, strategy
from nni.retiarii.evaluator import FunctionalEvaluator
from nni.retiarii.experiment.pytorch import RetiariiExeConfig, RetiariiExperiment
from nni.runtime import trial_command_channel as channels
from torch.utils.data import TensorDataset

from trialyard.core.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def outside_an_experiment(monkeypatch):
    monkeypatch.setattr(channels, "_channel", None)
    monkeypatch.setattr(nni.trial, "_intermediate_seq", 0)
    monkeypatch.setattr(nni.trial, "_params", {"parameter_id": 7})  # such tests omit "parameters"
    monkeypatch.setattr(nni.runtime.platform.test, "_last_metric", None)
    monkeypatch.setattr(nni.runtime.platform.test, "_params", None)


def last_value():
    return float(json.loads(nni.runtime.platform.test._last_metric)["value"])


def loaders(train, validation):
    return {
        "train_dataloader": pl.DataLoader(train, batch_size=128),
        "val_dataloaders": pl.DataLoader(validation, batch_size=128),
    }


class Rows(TensorDataset):
    def __init__(self, inputs, targets):
        super().__init__(inputs, targets)


@basic_unit
class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, inputs):
        return inputs * self.factor


@model_wrapper
class Net(nn.Module):
    def __init__(self):
        super(Net, self).__init__()  # noqa: UP008
        width = nn.ValueChoice([4, 8], label="width")
        self.first = nn.Sequential(nn.Linear(64, width), Scale(nn.ValueChoice([2, 3])))
        self.middle = nn.Repeat(nn.LayerChoice([nn.ReLU(), nn.Tanh()]), (1, 2), label="depth")
        self.skip = nn.InputChoice(2, label="skip")
        self.last = nn.Linear(width, 10)

    def forward(self, inputs):
        hidden = self.first(inputs)
        return self.last(self.skip([hidden, self.middle(hidden)]))


ARCHITECTURE = {"width": 8, "model_1": 3, "model_2": 1, "depth": 2, "skip": [1]}


@pytest.mark.usefixtures("outside_an_experiment")
def test_a_classifier_leaves_its_accuracy(digits):
    made = []

    def model_cls():
        made.append(torch.nn.Linear(64, 10))
        return made[0]

    data = (serialize(Rows, *one.tensors) for one in digits)
    evaluator = pl.Classification(**loaders(*data), max_epochs=2, progress_bar_refresh_rate=0)
    evaluator._execute(model_cls)
    inputs, labels = digits[1].tensors
    hits = made[0](inputs).argmax(1) == labels
    assert last_value() == pytest.approx(hits.float().mean().item())
    assert nni.runtime.platform.test.get_last_metric()["type"] == "FINAL"
    assert nni.trial._intermediate_seq == 2


@pytest.mark.usefixtures("outside_an_experiment")
def test_a_regressor_leaves_its_error(diabetes):
    data = (serialize_cls(Rows)(*one.tensors) for one in diabetes)
    evaluator = pl.Regression(optimizer=torch.optim.SGD, **loaders(*data), max_epochs=1, gpus=0)
    evaluator._execute(model := torch.nn.Linear(10, 1))
    inputs, targets = diabetes[1].tensors
    assert last_value() == pytest.approx((model(inputs)[:, 0] - targets).square().mean().item())


@pytest.mark.usefixtures("outside_an_experiment")
def test_the_test_platform_gives_parameters_and_keeps_a_dict():
    import nni.runtime.platform.test as platform

    platform.init_params({"parameter_id": 3, "parameters": {"lr": 0.1}})
    assert nni.get_next_parameter() == {"lr": 0.1}
    nni.report_intermediate_result({"default": 1, "loss": 2})
    metric = platform.get_last_metric()
    assert (metric["parameter_id"], metric["value"]) == (3, {"default": 1, "loss": 2})


def test_a_function_gets_what_builds_the_model():
    evaluator = FunctionalEvaluator(lambda model_cls, extra: (model_cls, extra), extra=1)
    assert evaluator._execute(Net) == (Net, 1)
    model_cls, _ = evaluator.evaluate(model := torch.nn.Linear(1, 1))
    assert model_cls() is not model_cls()
    assert model_cls().weight.equal(model.weight)


def test_a_space_has_nni_2s_labels_and_builds_a_fixed_architecture(tmp_path):
    assert set(Net().simplify()) == set(ARCHITECTURE)
    (path := tmp_path / "best.json").write_text(json.dumps(ARCHITECTURE))
    for given in (ARCHITECTURE, path):
        with fixed_arch(given):
            model = Net()
        assert (model.last.in_features, model.first[1].factor) == (8, 3)
        assert [type(layer) for layer in model.middle] == 2 * [torch.nn.Tanh]
        assert model(torch.ones(5, 64)).shape == (5, 10)


def test_what_is_not_offered_says_so():
    with pytest.raises(ImportError, match=r"nni\.retiarii\.Mutator is not .*/training\.md"):
        from nni.retiarii import Mutator  # noqa: F401
    with pytest.raises(ImportError, match=r"nni\.retiarii\.oneshot is not"):
        import nni.retiarii.oneshot.pytorch  # noqa: F401
    with pytest.raises(AttributeError, match=r"pytorch\.AutoActivation is not"):
        nn.AutoActivation()
    experiment = RetiariiExperiment(Net(), FunctionalEvaluator(print), [], strategy.Random())
    with pytest.raises(InputError, match="'cgo' is not offered"):
        experiment.run(RetiariiExeConfig("local", "cgo"))

"""Architecture search on the sequential engine, which needs no manager."""

import itertools
import json
import math
import os
import shutil
from pathlib import Path

import nni
import pytest
import pytorch_lightning as pl
import torch
from nni.nas import strategy
from nni.nas.evaluator import FunctionalEvaluator as NniFunctionalEvaluator
from nni.nas.evaluator.pytorch import Classification as NniClassification
from nni.nas.evaluator.pytorch import DataLoader, Lightning, LightningModule, Trainer
from nni.nas.evaluator.pytorch import Regression as NniRegression
from nni.nas.experiment import NasExperiment, NasExperimentConfig
from nni.nas.nn.pytorch import LayerChoice, ModelSpace, MutableLinear
from nni.nas.space import model_context
from nni.nas.strategy.middleware import Chain, Filter
from nni.nas.utils import serializer
from nni.tools.nnictl.config_utils import Experiments
from torch import nn

from trialyard import load_model, save_model
from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import holder
from trialyard.evaluators import Classification, FunctionalEvaluator, Regression, Report
from trialyard.report.model import manifest_of
from trialyard.report.page import seeds_of
from trialyard.results.experiment import open_experiment
from trialyard.results.provenance import read_starts
from trialyard.serving.export import export

pytestmark = pytest.mark.usefixtures("home")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
STRATEGIES = {
    "grid": lambda: strategy.GridSearch(seed=0),
    "random": lambda: strategy.Random(seed=0),
    "evolution": lambda: strategy.RegularizedEvolution(
        population_size=4, sample_size=3, mutation_prob=0.5, seed=0
    ),
    "tpe": lambda: strategy.TPE(seed=0, tpe_args={"n_startup_jobs": 6}),
    "chain": lambda: Chain(strategy.Random(seed=0), Filter(lambda model: True)),
}


class Widths(ModelSpace):
    def __init__(self, count=8):
        super().__init__()
        self.layer = MutableLinear(1, nni.choice("width", list(range(1, count + 1))))


class Point(ModelSpace):
    """Ten numbers to choose, so that a strategy has a slope to follow."""

    def __init__(self):
        super().__init__()
        for index in range(10):
            self.add_mutable(nni.choice(f"x{index}", [0, 1]))
        # Without these, TPE would soon repeat itself, and then it turns to a grid.
        for index in range(3):  # not one long choice, which NNI checks in quadratic time
            self.add_mutable(nni.choice(f"jitter{index}", [step * 1e-9 for step in range(200)]))


class Mute(nn.Module):
    def forward(self, inputs):
        return inputs * 0


class Gate(ModelSpace):
    """Of its two paths, only one lets the input through."""

    def __init__(self, inputs, outputs):
        super().__init__()
        width = nni.choice("width", [16, 32])
        self.layers = nn.Sequential(
            MutableLinear(inputs, width),
            LayerChoice({"mute": Mute(), "relu": nn.ReLU()}, label="path"),
            MutableLinear(width, outputs),
        )

    def forward(self, inputs):
        return self.layers(inputs)


@pytest.fixture
def search():
    experiments = []

    def make(space, evaluator, explore, trials=None, id=None, raw=False, **engine):
        config = NasExperimentConfig("sequential", "raw" if raw else "simplified")
        config.max_trial_number = trials
        vars(config.execution_engine).update(engine)
        experiments.append(NasExperiment(space, evaluator, explore, config, id=id))
        return experiments[-1]

    yield make
    for experiment in experiments:
        experiment.stop()


def report_width(model):
    nni.report_final_result(model.layer.out_features)


def widths(models):
    return [model.sample["width"] for model in models]


@pytest.mark.parametrize("kind", [Regression, NniRegression])
def test_a_regression_search_picks_the_lowest_error(search, diabetes, kind, tmp_path):
    train, val = (DataLoader(data, batch_size=40) for data in diabetes)
    loaders = {"train_dataloaders": train, "val_dataloaders": val}
    evaluator = kind(learning_rate=0.3, max_epochs=6, **loaders, **QUIET)
    experiment = search(Gate(10, 1), evaluator, strategy.GridSearch(seed=0))
    assert experiment.run()
    ranked = experiment.export_top_models(4)
    errors = [model.metric for model in ranked]
    assert errors == sorted(set(errors))
    assert [model.sample["path"] for model in ranked] == ["relu", "relu", "mute", "mute"]
    assert all(len(model.metrics.intermediates) == 6 for model in ranked)

    stored = open_experiment(experiment.id)
    assert export(stored, tmp_path / "model").parameters == ranked[0].sample
    inputs, targets = diabetes[1].tensors
    error = (load_model(tmp_path / "model").predict(inputs) - targets.numpy()) ** 2
    assert error.mean() == pytest.approx(errors[0], rel=1e-4)
    assert list((stored.folder / "trials").iterdir()) == [stored.best().folder]


def test_a_lightning_module_keeps_the_model_of_its_first_final_result(
    digits, tmp_path, monkeypatch
):
    class Own(LightningModule):
        reports = False

        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def on_fit_end(self):
            if self.reports:
                nni.report_final_result(0.5)

    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path))
    loader = DataLoader(digits[0], batch_size=600)
    evaluator = Lightning(Own(), Trainer(max_epochs=1, **QUIET), loader)
    unscored, scored, too_late = (nn.Linear(64, 10) for _ in range(3))
    for model in (unscored, scored, too_late):
        evaluator.fit(model)
        Own.reports = True

    kept = load_model(tmp_path / "trialyard-model")
    assert kept.module.weight.equal(scored.weight)
    assert kept.classes == list(range(10))


@pytest.mark.parametrize(
    ("explore", "seed"),
    [
        (lambda: strategy.Random(seed=7), "7"),
        (lambda: strategy.TPE(seed=8), "8"),
        (lambda: Chain(strategy.GridSearch(seed=0), Filter(lambda model: True)), "0"),
        (strategy.Random, "none recorded"),
    ],
)
def test_a_report_knows_the_seeds_and_versions(search, explore, seed):
    def score(model):
        torch.manual_seed(41)
        save_model(model.layer)
        report_width(model)

    experiment = search(Widths(), NniFunctionalEvaluator(score), explore(), trials=1)
    assert experiment.run()

    stored = open_experiment(experiment.id)
    seeds = seeds_of(stored, stored.best(), manifest_of(stored.best()))
    assert seeds == {"Tuner's seed": seed, "Best trial's torch seed": "41"}
    assert read_starts(stored.folder)[0]["versions"]["nni"] == "3.0"


def test_an_evaluators_own_arguments_are_searched_too(search, digits):
    evaluator = Classification(
        learning_rate=nni.choice("lr", [1e-6, 0.03]),
        train_dataloaders=digits[0],
        val_dataloaders=digits[1],
        max_epochs=1,
    )
    experiment = search(Gate(64, 10), evaluator, strategy.GridSearch(seed=0))
    experiment.run()
    [best] = experiment.export_top_models(formatter="dict")
    assert (best["lr"], best["path"]) == (0.03, "relu")


@pytest.mark.parametrize(("mode", "order"), [("minimize", [1, 3, 5]), ("maximize", [5, 3, 1])])
def test_diverged_models_rank_last(search, mode, order):
    def score(model):
        width = model.layer.out_features
        value = {2: math.nan, 4: math.inf, 6: -math.inf}.get(width, width)
        nni.report_final_result({"default": value, "note": 1})
        nni.report_final_result(100)  # only the first counts

    experiment = search(Widths(6), NniFunctionalEvaluator(score), strategy.GridSearch(seed=1))
    experiment.run()
    assert widths(experiment.export_top_models(3, optimize_mode=mode)) == order


@pytest.mark.parametrize("name", ["evolution", "tpe"])
@pytest.mark.parametrize(("mode", "sign"), [("minimize", -1), ("maximize", 1)])
def test_strategies_move_in_the_evaluators_direction(search, name, mode, sign):
    scores = []

    def score(model):
        sample = nni.get_current_parameter().sample
        scores.append(sum(sample.values()))
        nni.report_final_result(math.nan if len(scores) % 10 == 1 else scores[-1])

    evaluator = NniFunctionalEvaluator(score)
    evaluator.optimize_mode = mode
    explore = {
        "evolution": strategy.RegularizedEvolution(
            population_size=10, sample_size=5, mutation_prob=0.2, seed=0, dedup=False
        ),
        "tpe": STRATEGIES["tpe"](),
    }[name]
    search(Point(), evaluator, explore, trials=80).run()
    assert sign * (sum(scores[-30:]) / 30 - 5) > 0.8  # chance gives 0 ± 0.3


def test_unclear_directions_are_refused(search, digits):
    minimised = FunctionalEvaluator(report_width, optimize_mode="minimize")
    misspelt = FunctionalEvaluator(report_width, optimize_mode="minimise")
    reporting = NniClassification(num_classes=10, callbacks=[Report("val_loss")])
    reporting.module.metrics.clear()
    for evaluator, explore, message in [
        (minimised, strategy.TPE("maximize"), "the evaluator's is 'minimize'"),
        (misspelt, strategy.Random(), "did you mean 'minimize'"),
        (reporting, strategy.Random(), "give Report optimize_mode"),
    ]:
        with pytest.raises(InputError, match=message):
            search(Widths(), evaluator, explore).run()


def test_without_any_direction_a_function_is_maximised(search):
    experiment = search(Widths(), FunctionalEvaluator(report_width), strategy.GridSearch())
    experiment.run()
    assert widths(experiment.export_top_models()) == [8]


def test_evolution_takes_a_direction(search):
    explore = strategy.RegularizedEvolution(optimize_mode="minimize", seed=0)
    experiment = search(Widths(), NniFunctionalEvaluator(report_width), explore)
    experiment.run()
    assert widths(experiment.export_top_models()) == [1]


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_stopped_search_resumes(search, name):
    calls, finished = itertools.count(1), []

    def score(model):
        if next(calls) == 6:
            raise KeyboardInterrupt
        finished.append(model.layer.out_features)
        report_width(model)

    def start():
        evaluator = NniFunctionalEvaluator(score)
        return search(Widths(), evaluator, STRATEGIES[name](), trials=8, id="stopped")

    assert start().run() is None
    assert len(finished) == 5
    resumed = start()
    assert resumed.run_or_resume()
    assert sorted(finished) == [1, 2, 3, 4, 5, 6, 7, 8]
    assert widths(resumed.export_top_models(8)) == [8, 7, 6, 5, 4, 3, 2, 1]
    if name == "tpe":
        assert len(resumed.strategy.tuner._history["width",]) == 8
    if name == "evolution":
        assert [one.y for one in resumed.strategy._population] == finished[-4:]


@pytest.mark.parametrize("kind", [serializer.TorchSerializer, serializer.JsonSerializer])
def test_a_checkpoint_is_never_rewritten_in_place(search, home, monkeypatch, kind):
    def start(trials):
        evaluator = NniFunctionalEvaluator(report_width)
        return search(Widths(), evaluator, strategy.GridSearch(seed=0), trials, id="saved")

    monkeypatch.setattr(serializer, "_default_serializer", kind())
    start(trials=1).run()
    files = [
        home / "saved/checkpoint" / name for name in ("config.json", f"state.ckpt{kind.suffix}")
    ]
    before = [file.read_bytes() for file in files]
    with files[0].open("rb") as config, files[1].open("rb") as state:
        resumed = start(trials=3)
        resumed.resume()
        assert [config.read(), state.read()] == before
    assert nni.load(files[0].read_text())["maxTrialNumber"] == 3
    assert len(resumed.export_top_models(8)) == 3


def test_a_second_search_with_the_same_id_is_refused_and_changes_nothing(search, home):
    def try_to_join(model):
        def stored():
            files = [*(home / "nni-experiments/one").rglob("*"), Experiments().experiment_file]
            return {file: Path(file).read_bytes() for file in files if Path(file).is_file()}

        second = search(Widths(), FunctionalEvaluator(try_to_join), strategy.Random(), 5, id="one")
        before = stored()
        with pytest.raises(InputError, match=f"in use by process {os.getpid()}"):
            second.run()
        second.stop()
        nni.report_final_result(int(stored() == before))

    first = search(Widths(), FunctionalEvaluator(try_to_join), strategy.Random(), 1, id="one")
    assert first.run()
    assert [model.metric for model in first.export_top_models()] == [1]
    assert holder(home / "nni-experiments/one") is None


def test_a_stored_history_is_read(search, home):
    def start(trials):
        evaluator = FunctionalEvaluator(report_width, optimize_mode="minimize")
        return search(Widths(4), evaluator, strategy.GridSearch(seed=0), trials, id="stored")

    start(trials=1).run()
    history = home / "stored/checkpoint/history.json"
    shutil.copy(Path(__file__).with_name("history-v1.json"), history)
    resumed = start(trials=10)
    resumed.resume()
    ranked = resumed.export_top_models(3)
    assert widths(ranked) == [3, 1, 2]  # 4 has failed, and 99 is outside the space
    assert ranked[0].metrics.intermediates == [0.75, 0.5]

    history.write_text('{"version": 2}')
    with pytest.raises(TrialyardError, match="upgrade trialyard"):
        start(trials=10).resume()


def test_a_resume_refuses_scores_of_another_kind(search, digits, home):
    def functional(mode="maximize", dataset="digits"):
        return FunctionalEvaluator(
            lambda model, dataset: report_width(model), mode, dataset=dataset
        )

    def classifier(data, **options):
        return Classification(val_dataloaders=data, **{"max_epochs": 1, **options})

    def start(id, evaluator):
        space = Widths() if id == "function" else Gate(64, 10)
        return search(space, evaluator, strategy.Random(seed=0), trials=1, id=id).run_or_resume()

    assert start("function", functional())
    version_1 = Path(__file__).with_name("evaluator-v1.json")
    shutil.copy(version_1, home / "function/checkpoint/evaluator.json")
    assert start("lightning", classifier(digits[1]))
    for id, evaluator, message in [
        ("function", functional(mode="minimize"), "direction was maximize and is minimize"),
        ("function", functional(dataset="mnist"), "data was digits and is mnist"),
        (
            "function",
            classifier(digits[1]),
            "evaluator was FunctionalEvaluator.* is Classification",
        ),
        ("lightning", classifier(digits[0]), "of 300 and is TensorDataset of 1197"),
        ("lightning", classifier(digits[1], max_epochs=2), "max_epochs was 1 and is 2"),
        ("lightning", classifier(digits[1], metric="f1"), "metric was not given and is f1"),
    ]:
        with pytest.raises(InputError, match=message):
            start(id, evaluator)
    assert start("lightning", classifier(digits[1], accelerator="cpu"))
    for content, message in [('{"version": 2}', "upgrade trialyard"), ("{", "is damaged")]:
        (home / "function/checkpoint/evaluator.json").write_text(content)
        with pytest.raises(InputError, match=message):
            start("function", functional())


def test_a_search_that_records_no_precision_resumes_in_fp32(search, digits, home, monkeypatch):
    def start(trials, **options):
        evaluator = Classification(val_dataloaders=digits[1], max_epochs=1, **options)
        space, sampler = Gate(64, 10), strategy.Random(seed=0)
        return search(space, evaluator, sampler, trials=trials, id="old").run_or_resume()

    monkeypatch.setenv("TRIALYARD_PRECISION", "")
    assert start(1, precision="32-true")  # which `from_settings` once passed by default
    with pytest.raises(InputError, match="precision was 32-true and is not given"):
        start(2)
    stored = json.loads((path := home / "old/versions.json").read_text())
    del stored["precision"]
    path.write_text(json.dumps(stored))
    assert start(2)
    assert os.environ["TRIALYARD_PRECISION"] == "fp32"


def test_a_search_that_only_fails_gives_up(search):
    calls = []

    def fail(model):
        calls.append(model)
        raise OSError("no disk")

    explore = STRATEGIES["evolution"]()  # which has no one to breed from
    evaluator = NniFunctionalEvaluator(fail)
    assert search(Widths(50), evaluator, explore, continue_on_failure=True).run() is False
    assert len(calls) == 10


def test_the_experiments_time_limit_holds():
    config = NasExperimentConfig("sequential", "simplified", max_experiment_duration="2m")
    assert config.canonical_copy().execution_engine.max_duration == 120


def test_a_search_refuses_one_checkpoint_for_all_models(search, digits):
    evaluator = Classification(val_dataloaders=digits[1], checkpoints="shared")
    with pytest.raises(InputError, match="same `checkpoints`"):
        search(Gate(64, 10), evaluator, strategy.Random()).run()


def test_the_default_one_shot_config_draws_no_warning(caplog):
    NasExperimentConfig.default(Widths(), None, strategy.DARTS()).canonical_copy()
    assert "will be ignored" not in caplog.text


@pytest.mark.parametrize("kind", [Classification, NniClassification])
def test_darts_finds_the_open_path_and_the_evaluator_then_trains_it(search, digits, reports, kind):
    data = pl.LightningDataModule.from_datasets(*digits, batch_size=100)
    evaluator = kind(datamodule=data, learning_rate=0.03, max_epochs=3, num_classes=10, **QUIET)
    experiment = search(Gate(64, 10), evaluator, strategy.DARTS(arc_learning_rate=0.03), raw=True)
    assert experiment.run()
    with model_context(experiment.export_top_models(formatter="dict")[0]):
        model = Gate(64, 10)
    assert [type(layer) for layer in model.layers] == [nn.Linear, nn.ReLU, nn.Linear]
    evaluator.evaluate(model)
    assert len(reports.curve) == 3
    assert evaluator.trainer.callback_metrics["val_acc"] > 0.85


@pytest.mark.parametrize("explore", [strategy.GumbelDARTS, strategy.RandomOneShot])
def test_other_one_shot_strategies_run(search, diabetes, explore):
    evaluator = Regression(train_dataloaders=diabetes[0], val_dataloaders=diabetes[1], max_epochs=2)
    experiment = search(Gate(10, 1), evaluator, explore(), raw=True)
    assert experiment.run()
    assert set(experiment.export_top_models(formatter="dict")[0]) == {"width", "path"}


def test_darts_resumes_as_if_never_stopped(search, digits):
    def run(id, stop_at=None):
        epochs = []

        def note(trainer, _):
            if trainer.current_epoch == stop_at:
                raise KeyboardInterrupt
            epochs.append(trainer.current_epoch)

        torch.manual_seed(0)
        train, val = (DataLoader(data, batch_size=300) for data in digits)
        callbacks = [pl.callbacks.LambdaCallback(on_train_epoch_start=note)]
        evaluator = Classification(
            train_dataloaders=train, val_dataloaders=val, max_epochs=4, callbacks=callbacks
        )
        experiment = search(Gate(64, 10), evaluator, strategy.DARTS(), id=id, raw=True)
        experiment.run_or_resume()
        return epochs, experiment.strategy.supernet.state_dict()

    assert run("stopped", stop_at=2)[0] == [0, 1]
    epochs, weights = run("stopped")
    assert epochs == [2, 3]
    torch.testing.assert_close(weights, run("whole")[1], rtol=0, atol=0)


def test_darts_keeps_its_weights_in_a_fixed_order():
    from nni.nas.oneshot.pytorch.differentiable import DartsLightningModule

    class Many(ModelSpace):
        def __init__(self):
            super().__init__()
            choices = (LayerChoice([Mute(), nn.ReLU()], label=f"c{i}") for i in range(12))
            self.layers = nn.Sequential(*choices)

    module = DartsLightningModule(NniRegression().module)
    module.set_model(strategy.DARTS().mutate_model(Many()))
    assert list(map(id, module.arch_parameters())) == list(map(id, module.parameters()))


@pytest.mark.parametrize("name", ["ENAS", "PolicyBasedRL"])
def test_strategies_that_cannot_run_say_what_to_use(name):
    with pytest.raises(InputError, match=r"tianshou 0\.5.* Use "):
        getattr(strategy, name)()


def test_a_loader_that_cannot_reach_a_trial_is_named(digits):
    loaders = [DataLoader(data) for data in digits]
    evaluator = NniClassification(num_classes=10, val_dataloaders=loaders)
    experiment = NasExperiment(Gate(64, 10), evaluator, strategy.Random())
    with pytest.raises(InputError, match=r"evaluator.val_dataloaders\[0\].dataset \(TensorDataset"):
        experiment.start(port=-1)  # no manager could start there

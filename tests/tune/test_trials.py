"""Training on images, and the choice among its trials."""

import shutil
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn import metrics

import trialyard
from harness import ROOT
from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.process import current_progress
from trialyard.core.status import Status
from trialyard.data import load
from trialyard.models.bundles.manifest import WEIGHTS, read_manifest
from trialyard.models.bundles.networks.scoring import search_scores
from trialyard.results.experiment import Experiment
from trialyard.results.records import TrialRecord, result_fields
from trialyard.training import resolve
from trialyard.training.images.recipe import Recipe
from trialyard.training.images.training import build_network, one_cycle, train_and_score
from trialyard.trial import DEADLINE_VARIABLE
from trialyard.tune.images import export_network
from trialyard.tune.tuner import StagedTuner

DIGITS = {"dataset": "digits", "seconds": 3600, "width": 8, "batch_size": 32, "device": "cpu"}


def test_the_rate_rises_once_and_falls_to_nothing():
    rates = [one_cycle(progress) for progress in (0, 0.05, 0.1, 0.55, 1)]
    assert rates == pytest.approx([0.1, 0.55, 1, 0.5, 0])


def test_a_trial_with_time_for_its_epochs_learns_and_repeats_exactly():
    curve, recipe = [], Recipe(**DIGITS, epochs=3, shift=0.125, lr=0.1)
    result = train_and_score(recipe, curve.append)
    assert result["default"] > 0.9
    assert (len(curve), curve[-1]["default"]) == (10, result["default"])
    shares = []
    assert train_and_score(recipe, lambda _: shares.append(current_progress())) == result
    assert shares == pytest.approx([tenth / 10 for tenth in range(1, 11)], abs=0.04)


def test_the_deadline_ends_a_trial_that_asks_for_more(monkeypatch):
    monkeypatch.setenv(DEADLINE_VARIABLE, str(time.time()))
    result = train_and_score(Recipe(**DIGITS, epochs=10**6), lambda _: None)
    assert result["train_epochs"] < 1000
    assert "test_accuracy" in result


def test_each_member_of_an_ensemble_learns_and_the_bundle_has_the_reported_score(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path))
    settings = {"network": "residual_convnet", "members": 2, "epochs": 3, "lr": 0.1}
    recipe = Recipe(**DIGITS, **settings, shift=0.125, erase=0.25, tta=True)
    result = train_and_score(recipe, lambda _: None)
    assert result["train_epochs"] == pytest.approx(3, abs=0.05)

    images, labels = load("digits").validation.tensors()
    predicted = trialyard.load_model(tmp_path / "trialyard-model").predict(images.numpy())
    assert np.mean(np.asarray(predicted, int) == labels.numpy()) == result["default"]
    network = build_network(recipe, images.shape[1:], 10).eval()
    network.load_state_dict(load_file(tmp_path / "trialyard-model" / WEIGHTS))
    first, second = (member(images) for member in network.members)
    assert not torch.allclose(first, second, atol=0.1)
    assert min((one.argmax(1) == labels).float().mean() for one in (first, second)) > 0.85


def test_only_the_residual_network_has_members():
    with pytest.raises(InputError, match="only residual_convnet can have several members"):
        resolve(Recipe, argv=["--members=2"])


def test_a_newer_recipe_is_refused():
    with pytest.raises(InputError, match="version 2 is from a newer trialyard"):
        resolve(Recipe, argv=["--recipe=2"])


def test_scores_agree_with_scikit_learn():
    generator = torch.Generator().manual_seed(0)
    logits, actual = torch.randn(50, 3, generator=generator), torch.tensor([0] * 40 + [1, 2] * 5)
    predicted = logits.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(actual, predicted),
        "balanced-accuracy": metrics.balanced_accuracy_score(actual, predicted),
        "f1": metrics.f1_score(actual, predicted, average="macro"),
        "log-loss": metrics.log_loss(actual, logits.double().softmax(1)),
    }
    found = {name: search_scores((logits, actual), name)[name] for name in expected}
    assert found == pytest.approx(expected)
    assert np.isnan(search_scores((logits * torch.nan, actual), "accuracy")["accuracy"])


def test_a_resumed_staged_search_remembers_its_best_short_trial():
    tuner = StagedTuner(short_trials=3, short={"width": 8}, long={"width": 32})
    tuner.update_search_space({"lr": {"_type": "uniform", "_value": [0, 1]}})
    results = {0.1: 0.5, 0.2: 0.9, 0.3: float("nan")}
    tuner.import_data(
        [{"parameter": {"lr": lr, "width": 8}, "value": score} for lr, score in results.items()]
    )
    assert tuner.generate_multiple_parameters([3, 4]) == [{"lr": 0.2, "width": 32}]


@pytest.mark.parametrize(
    ("mode", "scores", "chosen"),
    [
        ("maximize", [0.9, 0.904, 0.8], 0),
        ("maximize", [0.9, 0.908, 0.91], 1),
        ("minimize", [2.08, 2.0], 0),
        ("minimize", [2.2, 2.0], 1),
    ],
)
def test_a_later_short_trial_must_win_by_the_margin(mode, scores, chosen):
    tuner = StagedTuner(len(scores), short={}, long={}, margin=0.05, optimize_mode=mode)
    tuner.update_search_space({"x": {"_type": "uniform", "_value": [0, 3]}})
    tuner.import_data([{"parameter": {"x": x}, "value": one} for x, one in enumerate(scores)])
    assert tuner.generate_parameters(len(scores)) == {"x": chosen}


@pytest.mark.parametrize(
    ("mode", "chance", "scores", "chosen"),
    [
        ("minimize", 22.9, [22.86, 20.57, 20.19], 1),  # angles, which a mirror negates
        ("maximize", 0.5, [0.5, 0.58, 0.56], 1),  # left and right
        ("maximize", 0.1, [0.375, 0.421, 0.45], 0),  # photographs, which only learn more slowly
    ],
)
def test_the_margin_does_not_favour_a_trial_that_learnt_nothing(mode, chance, scores, chosen):
    tuner = StagedTuner(3, short={}, long={}, margin=0.2, chance=chance, optimize_mode=mode)
    tuner.update_search_space({"x": {"_type": "uniform", "_value": [0, 3]}})
    tuner.import_data([{"parameter": {"x": x}, "value": one} for x, one in enumerate(scores)])
    assert tuner.generate_parameters(3) == {"x": chosen}


@pytest.mark.parametrize(
    ("trials", "exported"),
    [
        ([(0.9, 2, 0.1), (0.9, 2, 0.3), (0.9, 50, 0.2)], 2),
        ([(0.9, 2, 0.3), (0.9, 2, 0.1), (0.8, 50, 0.0)], 1),
    ],
)
def test_a_tie_goes_to_the_long_trial_and_then_to_the_lower_loss(tmp_path, trials, exported):
    records = []
    for number, (score, seconds, loss) in enumerate(trials):
        folder = tmp_path / str(number)
        shutil.copytree(ROOT / "tests/released/stored/bundles/image", folder / "trialyard-model")
        result = result_fields(Status.SUCCEEDED, {"default": score, "val_loss": loss})
        rest = {"parameters": {"seconds": seconds}, "curve": [], "seconds": seconds}
        records.append(TrialRecord(str(number), number, folder=folder, **result, **rest))
    export_network(Experiment("tied", tmp_path, {}, records), tmp_path / "model")
    assert read_manifest(tmp_path / "model").trial.number == exported


@pytest.mark.usefixtures("cache")
def test_a_pretrained_network_is_adapted_and_loads_without_a_download(
    photos, new_photos, tmp_path, monkeypatch
):
    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path))
    recipe = Recipe(
        dataset=str(photos),
        pretrained="timm/resnet18.a1_in1k",
        **{"size": 64, "seconds": 3600, "epochs": 1, "unfrozen": 0.25, "lr": 1e-4},
    )
    try:
        assert train_and_score(recipe, lambda _: None)["default"] == 1
    except TrialyardError as error:
        if "cannot get the weights" not in str(error):
            raise
        pytest.skip(str(error))
    monkeypatch.delattr("timm.models._builder.load_pretrained")
    files = sorted(new_photos.glob("*/*"))
    predicted = trialyard.load_model(tmp_path / "trialyard-model").predict(files)
    assert list(predicted) == [file.parent.name for file in files]

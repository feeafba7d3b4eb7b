"""The shipped experiments, cut short, through the real nnictl."""

import json
import math

import pytest
import yaml

from harness import ROOT, choice, wait_for
from models.bundles.checks import check_export, check_export_from_checkpoint

pytestmark = pytest.mark.slow


def command(name, flags=""):
    return f"trialyard-exec trials/{name}.py --dataset digits --device cpu {flags}"


def seeded_tuner(name, seed):
    tuner = yaml.safe_load((ROOT / f"experiments/{name}.yml").read_text())["tuner"]
    return {**tuner, "classArgs": {**tuner["classArgs"], "seed": seed}}


def test_the_digits_search_reports_every_epoch_and_keeps_few_checkpoints(lab):
    tuner = seeded_tuner("digits", 0)
    experiment = lab.start_shipped("digits", tuner=tuner, assessor=None, maxTrialNumber=9)
    trials = experiment.wait()
    assert [trial.status for trial in trials] == ["SUCCEEDED"] * 9
    trials = [trial for trial in trials if not math.isnan(trial.final["default"])]
    for trial in trials:
        assert len(trial.curve) == 20
        assert trial.final["default"] == trial.curve[-1]["val_accuracy"]
        assert "test_accuracy" in trial.final.keys() - trial.curve[-1].keys()
    best = max(trials, key=lambda trial: (trial.final["default"], -trial.number))
    kept = [path for trial in trials for path in trial.folder.glob("checkpoints/*.pt")]
    assert len(kept) <= 6
    assert best.folder / "checkpoints/0020.pt" in kept
    check_export(experiment.folder, lab.folder / "bundle", "digits")


def test_a_failing_or_diverging_trial_ends_alone(lab):
    space = {"features": choice(16, 10**15, 0), "lr": choice(0.1, 1000)}
    grid = {"name": "GridSearch", "classArgs": {"optimize_mode": "maximize"}}
    trials = lab.start_shipped("digits", searchSpace=space, tuner=grid, assessor=None).wait()
    by_values = {(trial.parameters["features"], trial.parameters["lr"]): trial for trial in trials}
    assert by_values[16, 0.1].final["default"] > 0.7
    assert math.isnan(by_values[16, 1000].final["default"])
    for features, message in ((10**15, "out of memory; try"), (0, "features must be")):
        assert by_values[features, 0.1].status == "FAILED"
        assert message in (by_values[features, 0.1].folder / "trial.stderr").read_text()


def test_a_resumed_trial_goes_on_and_reports_each_epoch_once(lab):
    space = {"features": choice(32), "lr": choice(0.01), "batch_size": choice(2)}
    flags = command("fashion", "--epochs 40")
    experiment = lab.start_shipped(
        "digits", searchSpace=space, trialCommand=flags, maxTrialNumber=1
    )
    wait_for(lambda: any(len(trial.curve) >= 2 for trial in experiment.trials()))
    experiment.manager.kill()
    wait_for(lambda: not lab.processes())
    [before] = experiment.trials()
    assert not before.finals
    experiment.resume()
    [trial] = experiment.wait()
    assert (trial.id, trial.status, len(trial.curve)) == (before.id, "SUCCEEDED", 40)
    assert trial.curve[: len(before.curve)] == before.curve
    assert len({metrics["train_loss"] for metrics in trial.curve}) == 40
    assert "resuming from" in (trial.folder / "trial.stderr").read_text()
    check_export(experiment.folder, lab.folder / "bundle", "digits")


def test_the_network_search_builds_what_each_nested_choice_says(lab):
    import torch

    space = json.loads((ROOT / "search_spaces/networks.json").read_text())
    for network in space["network"]["_value"]:
        for name in network.keys() - {"_name"}:
            network[name]["_value"] = network[name]["_value"][:1]
    experiment = lab.start_shipped(
        "networks",
        searchSpace={**space, "lr": choice(0.003)},
        trialCommand=command("networks", "--size 16"),
        tuner={"name": "GridSearch", "classArgs": {"optimize_mode": "maximize"}},
        assessor=None,
    )
    first_weights = {}
    for trial in experiment.wait():
        weights = torch.load(trial.folder / "checkpoints/0002.pt")["model"]
        first_weights[trial.parameters["network"]["_name"]] = next(iter(weights.values())).shape
    assert first_weights == {"mlp": (128, 256), "cnn": (8, 1, 3, 3), "small_cnn": (8, 1, 5, 5)}
    check_export(experiment.folder, lab.folder / "bundle", "digits", size=16)
    check_export_from_checkpoint(experiment.folder, lab.folder / "bundle")


def test_the_cnn_search_writes_where_the_tensorboard_button_looks(lab):
    experiment = lab.start_shipped("mnist_cnn", trialCommand=command("mnist_cnn"), maxTrialNumber=1)
    [trial] = experiment.wait()
    assert trial.status == "SUCCEEDED"
    assert list(trial.folder.glob("tensorboard/events.out.tfevents.*"))
    check_export(experiment.folder, lab.folder / "bundle", "digits")
    check_export_from_checkpoint(experiment.folder, lab.folder / "bundle")


@pytest.mark.parametrize("name", ["fashion", "small_cnn", "se_resnext"])
def test_a_search_space_fits_its_script(lab, name):
    flags = command(name, "--size 16 --max-steps 1")
    tuner = seeded_tuner(name, 38)
    if name == "se_resnext":  # one large step makes it diverge
        space = json.loads((ROOT / "search_spaces/se_resnext.json").read_text())
        tuner["classArgs"]["initial_points"] = [{"depth": 50, "lr": space["lr"]["_value"][0]}]
    experiment = lab.start_shipped(name, trialCommand=flags, tuner=tuner, maxTrialNumber=1)
    [trial] = experiment.wait()
    assert trial.status == "SUCCEEDED"
    assert trial.final["default"] == trial.curve[0]["default"]
    assert (trial.folder / "tensorboard/curves/events.out.tfevents").stat().st_size
    check_export(experiment.folder, lab.folder / "bundle", "digits", size=16)

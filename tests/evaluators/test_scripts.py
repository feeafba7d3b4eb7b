"""The scripts in `evaluators/`, and their experiments."""

import json
import runpy
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import ROOT, choice
from models.bundles.checks import check_export, check_export_from_checkpoint, check_scores


@pytest.fixture
def script(monkeypatch, capsys):
    """Runs a script in this process, to import Lightning only once. Returns its last line."""

    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
        runpy.run_path(str(ROOT / "evaluators" / name), run_name="__main__")
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    return run


def test_classification_reaches_its_threshold(script, reports, tmp_path):
    result = script("classification.py")
    assert result["default"] > 0.7
    assert result["test_accuracy"] > 0.7
    assert (len(reports.curve), reports.finals) == (2, [result])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "dataset", "metric"),
    [("diabetes.py", "diabetes", "mse"), ("functional.py", "digits", "val_accuracy")],
)
def test_a_trial_writes_its_curve_to_tensorboard(
    script, reports, tmp_path, monkeypatch, name, dataset, metric
):
    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path))
    script(name, "--dataset", dataset, "--epochs", 2)
    points = EventAccumulator(str(tmp_path / "tensorboard/curves")).Reload().Scalars(metric)
    assert [point.step for point in points] == [1, 2]
    assert [point.value for point in points] == pytest.approx([x[metric] for x in reports.curve])


def test_diabetes_reaches_its_threshold(script):
    untuned = script("diabetes.py")
    assert untuned["default"] == untuned["mse"] < 3400


@pytest.mark.slow
def test_tuning_beats_the_diabetes_recipe(script, lab):
    untuned = script("diabetes.py")
    experiment = lab.start_shipped("diabetes", assessor=None, maxTrialNumber=4)
    trials = experiment.wait()
    assert [len(trial.curve) for trial in trials] == 4 * [100]
    assert all({"mse", "mae", "r2"} < set(trial.final) for trial in trials)
    assert min(trial.final["default"] for trial in trials) < untuned["default"]
    check_export(experiment.folder, lab.folder / "bundle", "diabetes")
    check_export_from_checkpoint(experiment.folder, lab.folder / "bundle")


def test_classification_under_a_tuner(lab):
    space = json.loads((ROOT / "search_spaces/classification.json").read_text())
    space["dataset"] = choice("digits")
    experiment = lab.start_shipped(
        "classification", searchSpace=space, maxTrialNumber=2, assessor=None
    )
    trials = experiment.wait()
    assert [trial.status for trial in trials] == 2 * ["SUCCEEDED"]
    for trial in trials:
        assert len(trial.curve) == 2
        assert trial.final["default"] == trial.curve[-1]["accuracy"]
    check_export(experiment.folder, lab.folder / "bundle", "digits")
    check_export_from_checkpoint(experiment.folder, lab.folder / "bundle")


def test_the_functional_script_learns(script, reports, monkeypatch, tmp_path):
    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path))
    result = script("functional.py", "--dataset", "digits", "--lr", 0.01)
    assert result["default"] > 0.8
    assert reports.finals == [result]
    assert check_scores("trialyard-model", "digits")["validation"] == result["default"]


@pytest.mark.usefixtures("home")
def test_the_shipped_search_runs_darts(script, tmp_path):
    result = script("nas.py", "--strategy", "darts", "--dataset", "digits", "--lr", 0.01)
    assert set(result["architecture"]) == {"width", "activation", "second"}
    assert result["default"] > 0.5  # the architecture, trained anew
    manifest = check_export(None, tmp_path / "bundle", "digits")
    assert manifest.parameters == result["architecture"]
    assert manifest.scores["validation"]["accuracy"] == pytest.approx(result["default"])


@pytest.mark.usefixtures("home")
@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("classification.py", ["--dataset", "diabetes"], "use Regression"),
        ("classification.py", ["--dataset", "digits", "--fraction", "0.01"], "0.01 * 12 < 1"),
        ("diabetes.py", ["--featurs", "3"], "did you mean '--features'"),
        ("nas.py", ["--strategy", "enas"], "darts"),
        ("nas.py", ["--strategy", "darts", "--evaluator", "functional"], "Lightning evaluator"),
        ("nas.py", ["--id", "my search"], "id"),
    ],
)
def test_bad_input_is_one_line(script, capsys, name, flags, message):
    with pytest.raises(SystemExit) as caught:
        script(name, *flags)
    [line] = capsys.readouterr().err.splitlines()
    assert caught.value.code == 2
    assert message in line

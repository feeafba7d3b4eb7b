"""`trialyard tune` and the configs that it writes, through real searches."""

import contextlib
import csv
import json
import re
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
from sklearn.datasets import load_diabetes
from sklearn.metrics import r2_score

import trialyard
from harness import ROOT, Experiment, Lab, free_port, until_the_first_trial, wait_for
from models.bundles.checks import contents
from trialyard.cli.tune import tune
from trialyard.core.errors import InputError
from trialyard.models.bundles.folder import find_exported
from trialyard.models.bundles.manifest import GUIDE
from trialyard.results.experiment import open_experiment
from trialyard.tune.output import OWN_NAMES, WORK

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, photos):
    """A search that Ctrl-C ends after its first trial, so that no test depends on a clock."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("tune"))) as lab:
        lab.env["TRIALYARD_DATA"] = str(lab.folder / "cache")
        lab.env["HF_HUB_OFFLINE"] = "1"
        port = free_port()
        flags = ["--budget", "1h", "-o", "the model", "--port", port]
        process = lab.spawn("trialyard", "tune", photos, *flags)
        said = until_the_first_trial(process)
        experiment = Experiment(lab, port)
        web_ui = requests.get(experiment.url, timeout=60)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=240)
        yield SimpleNamespace(
            lab=lab,
            folder=lab.folder / "the model",
            experiment=experiment,
            web_ui=web_ui,
            out=said + out,
            err=err,
            code=process.returncode,
            left=lab.processes(),
        )


def test_it_says_what_it_understood_and_serves_the_web_ui(tuned):
    assert "40 images, as 64x64 pixels in colour" in tuned.out
    assert tuned.out.count("Device: ") == 1
    assert "2 classes: lying, standing up" in tuned.out
    assert "Ignored 1 other file: lying/notes\\x1b[31m.txt" in tuned.out
    assert tuned.err.count("lying/broken.jpg: ") == 1
    assert "scores are rough" in tuned.err
    assert tuned.experiment.url in tuned.out
    assert tuned.web_ui.ok


def test_offline_it_says_so_and_trains_from_scratch(tuned):
    assert "cannot get the pretrained network" in tuned.err
    assert "from scratch, since no pretrained one could be downloaded" in tuned.out


def test_ctrl_c_exports_what_has_finished(tuned):
    assert (tuned.code, tuned.left) == (130, [])
    assert "Traceback" not in tuned.err
    names = {path.name for path in tuned.folder.iterdir()}
    assert names >= {"manifest.json", "report.html", "config.yml", "search_space.json"}
    assert names >= {"model.onnx", *GUIDE}
    assert not any(name.startswith(".") for name in names)
    manifest = json.loads((tuned.folder / "manifest.json").read_text())
    experiment = open_experiment(tuned.experiment.folder)
    best = experiment.trials[manifest["trial"]["number"]]
    assert best.score == experiment.best().score
    assert manifest["parameters"] == best.parameters
    assert find_exported(experiment.id, experiment.config).folder == tuned.folder.resolve()
    assert 'id="members"' in (tuned.folder / "report.html").read_text()
    assert manifest["scores"]["validation"]["accuracy"] == best.score
    assert manifest["scores"]["test"]["loss"] == pytest.approx(best.metrics["test_loss"])


def test_the_model_tells_new_photos_apart(tuned, new_photos):
    files = sorted(new_photos.glob("*/*"))
    out = tuned.lab.run("trialyard", "predict", tuned.folder, new_photos).stdout
    predictions = [row["prediction"] for row in csv.DictReader(out.splitlines())]
    assert predictions == [file.parent.name for file in files]


def test_the_bundle_knows_how_rough_its_scores_are_and_what_it_trained_on(tuned, photos):
    manifest = json.loads((tuned.folder / "manifest.json").read_text())
    low, high = manifest["intervals"]["validation"]["accuracy"]
    assert high - low >= 3 / manifest["examples"]["validation"] - 1e-9
    assert "the 95% interval of accuracy is" in tuned.out
    report = (tuned.folder / "report.html").read_text()
    assert ("scores are rough" in report, "Constant guess" in report) == (True, True)
    printed = tuned.lab.run("trialyard", "evaluate", tuned.folder, photos).stdout
    assert "of the 40 examples were in the model's training data" in printed
    assert re.search("At training: with .* scores are rough", printed)


def test_the_config_runs_again_after_a_move_and_an_edit(tuned, tmp_path):
    folder = shutil.copytree(tuned.folder, tmp_path / "moved")
    space = json.loads((folder / "search_space.json").read_text())
    space["epochs"]["_value"] = [2]
    (folder / "search_space.json").write_text(json.dumps(space))
    with (folder / "config.yml").open("a") as config:
        config.write("maxTrialNumber: 1\n")
    port = free_port()
    tuned.lab.run("trialyard", "run", folder / "config.yml", "--port", port)
    [id_] = set(tuned.lab.listed()) - {tuned.experiment.id}
    [trial] = open_experiment(tuned.experiment.folder.with_name(id_)).trials
    assert (trial.status, trial.metrics["train_epochs"]) == ("SUCCEEDED", 2)


def test_a_second_run_does_not_overwrite_the_first(tuned, photos):
    before = {path: path.read_bytes() for path in tuned.folder.iterdir()}
    result = tuned.lab.run("trialyard", "tune", photos, "-o", tuned.folder, check=False)
    assert result.returncode == 2
    assert "already exists" in result.stderr
    assert {path: path.read_bytes() for path in tuned.folder.iterdir()} == before


PATIENTS, OUTCOMES = load_diabetes(return_X_y=True, as_frame=True, scaled=False)


def refusal(lab, **flags):
    """Return the error of a second `tune` into the same folder."""
    with contextlib.chdir(lab.folder), pytest.raises(InputError) as caught:
        tune("train.csv", target="outcome", output=Path("model"), **flags)
    return str(caught.value)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """A table's search that is killed, resumed, and then ended by a hang-up."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("resumed"))) as lab:
        folder = shutil.copytree(ROOT / "tests/tables/stored/bundle", lab.folder / "model")
        lab.write("model/mine.txt", "kept")
        text = PATIENTS.assign(Outcome=OUTCOMES).to_csv(sep=";", decimal=",", index=False)
        (lab.folder / "train.csv").write_text(f"Patients\n\n{text}", encoding="utf-16")
        command = ["trialyard", "tune", "train.csv", "--target", "outcome", "--budget", "1h"]
        command += ["-o", "model"]
        run = SimpleNamespace(lab=lab, folder=folder, command=command, earlier=contents(folder))
        run.killed = lab.spawn(*command, "--force")
        run.said = until_the_first_trial(run.killed)
        run.while_running = refusal(lab, force=True)
        run.killed.kill()
        run.killed.communicate()
        run.after_the_kill, run.while_unfinished = contents(folder), refusal(lab)
        [run.id] = lab.listed()
        run.place = place = lab.home / "nni-experiments" / run.id
        run.finished = {x.id: x.score for x in open_experiment(place).trials if x.succeeded}
        process = lab.spawn(*command, "--resume")

        def has_gone_on():
            """Trials end in any order, and the tests need a boosted one."""
            done = [x.parameters["model"] for x in open_experiment(place).trials if x.succeeded]
            return len(done) > len(run.finished) and "boosted" in {one["_name"] for one in done}

        wait_for(has_gone_on)
        process.send_signal(signal.SIGHUP)
        run.out, run.err = process.communicate(timeout=240)
        run.code, run.listed = process.returncode, list(lab.listed())
        yield run


def test_a_running_search_keeps_a_second_one_out_of_its_folder(resumed):
    assert f"model is in use by process {resumed.killed.pid}" in resumed.while_running


def test_a_killed_search_leaves_the_earlier_model_and_says_how_to_go_on(resumed):
    assert resumed.after_the_kill.items() >= resumed.earlier.items()
    advice = f"go on with:\n  {' '.join(resumed.command)} --resume"
    assert resumed.while_unfinished.endswith(advice)


def test_a_resumed_search_keeps_its_experiment_and_its_finished_trials(resumed):
    assert (resumed.code, resumed.listed) == (128 + signal.SIGHUP, [resumed.id]), resumed.err
    scores = {one.id: one.score for one in open_experiment(resumed.place).trials}
    assert scores.items() >= resumed.finished.items()


def test_a_finished_search_can_be_resumed_from_its_output_folder(resumed):
    config = open_experiment(resumed.place).config
    assert config["trialCodeDirectory"] == str(resumed.folder)
    assert WORK not in json.dumps(config)
    assert WORK not in (resumed.folder / "report.html").read_text()
    before = len(open_experiment(resumed.place).trials)
    resumed.lab.run("trialyard", "resume", resumed.id, "--budget", "15s")
    after = open_experiment(resumed.place)
    assert "failed" not in after.status_counts()
    assert len(after.trials) > before


def test_a_tables_search_names_its_target_and_compares_its_models(resumed):
    assert "Target 'Outcome': regression" in resumed.said
    for name in ("constant guess", "linear", "boosted", "ensemble"):
        assert f"\n{name} " in resumed.out, resumed.err


def test_the_new_model_replaces_only_the_earlier_one_and_has_no_rows_beside_it(resumed):
    bundle = json.loads((resumed.folder / "manifest.json").read_text())["files"]
    beside = {*OWN_NAMES, *GUIDE, "manifest.json", "mine.txt"} - {"prepared_table"}
    assert (resumed.place / "prepared_table/plan.json").exists()
    assert {path.name for path in resumed.folder.iterdir()} == {*bundle, *beside}


@pytest.fixture
def moved(resumed):
    folder = resumed.folder.rename(resumed.lab.folder / "moved")
    yield folder
    folder.rename(resumed.folder)


def test_a_moved_model_predicts_from_a_workbook_with_other_names(resumed, moved):
    new = PATIENTS.iloc[:, ::-1].rename(columns=str.upper)
    new.to_excel(resumed.lab.folder / "new.xlsx", index=False)
    out = resumed.lab.run("trialyard", "predict", moved, "new.xlsx").stdout
    assert r2_score(OUTCOMES, [float(cell) for cell in out.split()[1:]]) > 0.4


def test_a_moved_models_config_searches_again(resumed, moved):
    with (moved / "config.yml").open("a") as config:
        config.write("maxTrialNumber: 1\n")
    resumed.lab.run("trialyard", "run", moved / "config.yml")
    resumed.lab.run("trialyard", "export", "-o", "again")
    again = trialyard.load_model(resumed.lab.folder / "again")
    assert r2_score(OUTCOMES, again.predict(PATIENTS)) > 0.4


def test_a_table_gives_a_model_though_no_trial_finishes(lab):
    script = """
        from dataclasses import replace
        from pathlib import Path
        from sys import modules

        from trialyard.tune.command import tune_model
        from trialyard.tune.tables import TableTask
        from trialyard.tune.task import Budget, Request

        prepare = TableTask.prepare
        TableTask.prepare = lambda *given: replace(prepare(*given), command=["endless"])
        tune_model(Request("iris", Path("model"), Budget(8)), port=None, force=False)
        assert "torch" not in modules
    """
    lab.write("endless.py", "import signal; signal.pause()")
    lab.env["PYTHONPATH"] = str(lab.folder)
    assert "a quick fit" in lab.run("python", lab.write("short.py", script)).stdout
    assert (lab.folder / "model/report.html").exists()
    assert list(trialyard.load_model(lab.folder / "model").predict([[5, 3.5, 1.4, 0.2]])) == [
        "setosa"
    ]


def test_a_stored_staged_config_trains_its_best_short_trial_at_length(lab):
    lab.run("trialyard", "run", Path(__file__).with_name("staged-v1") / "config.yml")
    [id_] = lab.listed()
    experiment = open_experiment(lab.home / "nni-experiments" / id_)
    *short, long = experiment.trials
    assert [trial.parameters["width"] for trial in short] == [8, 8, 8]
    best = min(short, key=lambda trial: trial.score)
    assert long.parameters == best.parameters | {"width": 16, "share": 1, "epochs": 4}
    assert experiment.best() is long
    assert long.metrics["test_accuracy"] > 0.9

"""`trialyard export --mlflow`, on real searches and a real local store."""

import contextlib
import io
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from harness import Lab, free_port
from released.test_stored import EXPERIMENT, restore
from tables.samples import orders
from tests.serving.bundles import INPUTS
from trialyard.results.experiment import open_experiment
from trialyard.serving.mlflow_export import _with_valid_keys

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mlflow():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        yield mlflow


@pytest.fixture(scope="module")
def store(tmp_path_factory, mlflow):
    """One store for all searches, since MLflow takes seconds to make one."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("mlflow"))) as lab:
        uri = f"sqlite:///{lab.folder}/mlflow.db"
        mlflow.set_tracking_uri(uri)

        def export(*flags, check=True):
            return lab.run("trialyard", "export", *flags, "--mlflow", uri, check=check)

        def runs(name):
            """Return a search's parent run, and its children by their trials' numbers."""
            client = mlflow.MlflowClient(uri)
            found = client.search_runs([client.get_experiment_by_name(name).experiment_id])
            [parent] = [run for run in found if "mlflow.parentRunId" not in run.data.tags]
            children = [run for run in found if run is not parent]
            assert {run.data.tags["mlflow.parentRunId"] for run in children} == {parent.info.run_id}
            return parent, sorted(children, key=lambda run: int(run.data.tags["trialyard.trial"]))

        yield SimpleNamespace(lab=lab, uri=uri, export=export, runs=runs)
        mlflow.set_tracking_uri(None)


@pytest.fixture(scope="module")
def networks(store):
    """A stored search in which trials succeeded, failed and were stopped."""
    restore(store.lab, "experiment")
    search = open_experiment(store.lab.home / "nni-experiments" / EXPERIMENT)
    return SimpleNamespace(search=search, out=store.export(EXPERIMENT, "-o", "best").stdout)


def model_in(mlflow, out):
    return mlflow.pyfunc.load_model(re.search(r"load_model\('(models:.*)'\)", out)[1])


def test_each_trial_is_a_child_run_with_its_status_score_and_curve(mlflow, store, networks):
    _, children = store.runs(networks.search.name)
    statuses = {"SUCCEEDED": "FINISHED", "FAILED": "FAILED", "DIVERGED": "FAILED"}
    for trial, run in zip(networks.search.trials, children, strict=True):
        assert run.info.status == statuses.get(trial.status, "KILLED")
        assert run.data.params == {name: str(value) for name, value in trial.parameters.items()}
        assert run.data.metrics.get("score") == trial.score
        assert run.info.end_time == round(1000 * trial.ended)
        curve = mlflow.MlflowClient().get_metric_history(run.info.run_id, "trialyard.curve")
        values = [point.value for point in sorted(curve, key=lambda point: point.step)]
        assert values == [score for score in trial.curve if np.isfinite(score)]
    assert {run.info.status for run in children} == {"FINISHED", "FAILED", "KILLED"}


def test_the_parent_run_describes_the_best_trial(store, networks):
    parent, children = store.runs(networks.search.name)
    best = networks.search.best()
    assert (parent.info.status, parent.data.metrics["score"]) == ("FINISHED", best.score)
    assert parent.data.params == children[best.number].data.params


def test_a_networks_model_predicts_as_its_bundle_does(mlflow, store, networks):
    written = store.lab.run("trialyard", "predict", "best", INPUTS / "pixels.npy").stdout
    found = model_in(mlflow, networks.out).predict(np.load(INPUTS / "pixels.npy"))
    expected = pd.read_csv(io.StringIO(written), dtype={"prediction": str})
    assert list(found) == list(expected)
    assert found["prediction"].astype(str).tolist() == expected["prediction"].tolist()
    np.testing.assert_allclose(found.iloc[:, 1:], expected.iloc[:, 1:], atol=1e-6)


@pytest.mark.parametrize("wrap", [str, lambda path: [str(path)]])
def test_a_model_reads_no_file(mlflow, networks, wrap):
    with pytest.raises(ValueError, match="no file"):
        model_in(mlflow, networks.out).predict(wrap(INPUTS / "pixels.npy"))


def test_a_second_export_needs_force_and_then_replaces_the_first(store, networks):
    first, _ = store.runs(networks.search.name)
    refused = store.export(EXPERIMENT, check=False)
    assert (refused.returncode, "--force" in refused.stderr) == (2, True)
    store.export(EXPERIMENT, "--force")
    second, children = store.runs(networks.search.name)
    assert second.info.run_id != first.info.run_id
    assert len(children) == len(networks.search.trials)


def test_a_tables_ensemble_is_the_model_and_runs_on_the_code_that_it_carries(store):
    lab, new = store.lab, orders(20, seed=5).drop(columns="Rating")
    orders(200).to_csv(lab.folder / "orders.csv", index=False)
    new.to_csv(lab.folder / "new.csv", index=False)
    lab.run("trialyard", "tune", "orders.csv", "--target", "Rating", "--budget", "15s", "-o", "m")
    expected = pd.read_csv(io.StringIO(lab.run("trialyard", "predict", "m", "new.csv").stdout))
    store.export()
    shutil.rmtree(lab.folder / "m")
    parent, _ = store.runs("tune orders.csv")
    script = f"""
        import mlflow, pandas
        mlflow.set_tracking_uri({store.uri!r})
        model = mlflow.pyfunc.load_model("runs:/{parent.info.run_id}/model")
        import trialyard
        assert "/code/trialyard/" in trialyard.__file__, trialyard.__file__
        model.predict(pandas.read_csv("new.csv")).to_csv("found.csv", index=False)
    """
    lab.env["MLFLOW_DISABLE_TELEMETRY"] = "true"
    lab.run("python", lab.write("use.py", script))
    pd.testing.assert_frame_equal(pd.read_csv(lab.folder / "found.csv"), expected, atol=1e-6)


def test_a_sweeps_files_are_logged_and_its_secrets_are_not(mlflow, store):
    script = """
        import pathlib, sys
        pathlib.Path(sys.argv[-1], "weights.txt").write_text(sys.argv[2])
        print("loss:", sys.argv[2])
    """
    command = ["python", store.lab.write("train.py", script), "--x", "uniform(0,1)"]
    command += ["--api-key", "choice(hunter2hunter2,swordfish99)", "--out", "{trial_dir}"]
    flags = ["--minimize", "loss", "--trials", 3, "--name", "files"]
    store.lab.run("trialyard", "sweep", *flags, "--", *command)
    address = re.search(r"runs:/\S+", store.export("files").stdout)[0]
    parent, children = store.runs("files")
    assert mlflow.artifacts.load_text(f"{address}/weights.txt") == parent.data.params["x"]
    assert not re.search("hunter2|swordfish", str([run.data for run in (parent, *children)]))


@pytest.mark.parametrize("uri", ["", "gopher://store", "http://me:hunter2@127.0.0.1:{port}"])
def test_a_store_that_cannot_be_opened_gets_one_message(store, networks, uri):
    store.lab.env["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    command = ("trialyard", "export", EXPERIMENT, "--mlflow", uri.format(port=free_port()))
    result = store.lab.run(*command, check=False)
    [line] = result.stderr.splitlines()
    assert (result.returncode, "--mlflow" in line, "hunter2" in line) == (2, True, False)


def test_keys_that_mlflow_refuses_are_rewritten_and_stay_apart(mlflow):
    from mlflow.utils.validation import _validate_metric_name

    names = ["val/loss", "acc@1", "acc#1", "acc_1", "../x", "a//b", "/", "", "é" * 300, "a/."]
    valid = _with_valid_keys({name: name for name in names})
    assert (list(valid.values()), valid["val/loss"], valid["acc_1"]) == (names, "val/loss", "acc_1")
    for key in valid:
        _validate_metric_name(key)

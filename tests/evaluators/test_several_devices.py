"""Evaluators under DDP: each row counts once, and one process reports."""

import contextlib
import json
import runpy
from pathlib import Path

import pytest
import torch
from sklearn.metrics import r2_score, roc_auc_score
from torch.nn import functional

from harness import Lab
from trialyard.data import load

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("on_two_processes.py")
CASES = ["classification", "regression", "batches", "stock_classification", "stock_regression"]
CASES += ["report", "lone_validation", "best_weights", "stock_best_weights"]
script = runpy.run_path(str(SCRIPT))


def run(lab, first, cases, script=SCRIPT):
    """A function that gives what the processes logged for a case under a key."""
    lab.run("python", script, first, *cases, env={**lab.env, "OMP_NUM_THREADS": "1"})
    log = [json.loads(line) for line in (lab.folder / "log.jsonl").read_text().splitlines()]
    return lambda case, key: [one[key] for one in log if one["case"] == case and key in one]


def class_scores(rows, pattern="{}"):
    inputs, labels = script["labelled"](rows).tensors
    scores = {"accuracy": (rows + 1) // 2 / rows, "loss": functional.cross_entropy(inputs, labels)}
    return {pattern.format(name): float(value) for name, value in scores.items()}


def errors(inputs, targets, pattern="{}"):
    outputs, targets = inputs[:, 0], targets.flatten()
    mse, mae = functional.mse_loss(outputs, targets), functional.l1_loss(outputs, targets)
    scores = {"mse": mse, "mae": mae, "r2": r2_score(targets, outputs), "loss": mse}
    return {pattern.format(name): float(value) for name, value in scores.items()}


def close(value):
    return pytest.approx(value, rel=1e-5)


def check_classification(logged, scripts):
    truth = {"default": 51 / 101, **class_scores(101), **class_scores(1, "{}_1")}
    truth |= class_scores(101, "{}_2") | class_scores(101, "{}_3")
    assert logged("classification", "PERIODICAL") == 2 * [close(truth)]
    truth |= class_scores(7, "test_{}")
    assert logged("classification", "progress") == [0.5, 1]
    assert logged("classification", "FINAL") == [close(truth)]
    assert logged("classification", "returned") == scripts * [close(truth)]
    assert logged("classification", "kept") == scripts * [{"validation": 101, "test": 7}]


def run_in_a_lab(tmp_path_factory, *arguments):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("lab"))) as lab:
        return run(lab, *arguments)


@pytest.fixture(scope="module", params=[pytest.param("ddp", marks=pytest.mark.slow), "ddp_fork"])
def strategy(request):
    return request.param


@pytest.fixture(scope="module")
def logged(tmp_path_factory, strategy):
    return run_in_a_lab(tmp_path_factory, strategy, CASES)


def test_each_row_counts_once_and_one_process_reports(logged, strategy):
    check_classification(logged, scripts=2 if strategy == "ddp" else 1)


def test_a_regressions_errors_are_those_of_all_rows(logged):
    truth = errors(*script["measured"](101).tensors)
    truth |= {"default": truth["mse"], **errors(*script["measured"](3).tensors, "{}_1")}
    assert logged("regression", "FINAL") == [close(truth)]
    assert logged("regression", "progress") == [2 / 3, 1]
    assert logged("regression", "sequence") == [0, 1, 0]


def test_nnis_own_evaluators_score_all_rows(logged):
    mse = errors(*script["measured"](101).tensors)["mse"]
    for case, score in (("stock_classification", 51 / 101), ("stock_regression", mse)):
        assert logged(case, "PERIODICAL") == logged(case, "FINAL") == [close(score)]


def test_the_callback_reports_once(logged):
    for case in ("report", "lone_validation"):
        assert logged(case, "PERIODICAL") == logged(case, "FINAL") == [{"default": 0.5, "acc": 0.5}]


def test_the_best_weights_come_back_from_the_workers(logged):
    first, *_, last = logged("best_weights", "PERIODICAL")
    assert logged("best_weights", "FINAL") == [close(first)]
    assert first["loss"] < last["loss"]
    labels = script["labelled"](101).tensors[1]
    for outputs in map(torch.tensor, logged("best_weights", "outputs")):
        assert first["loss"] == close(functional.cross_entropy(outputs, labels).item())
        assert first["default"] == close(roc_auc_score(labels, outputs.softmax(1)[:, 1]))


def test_nnis_own_evaluators_get_their_best_weights_too(logged):
    first, *_, last = logged("stock_best_weights", "PERIODICAL")
    assert first < last
    assert logged("stock_best_weights", "FINAL") == [close(first)]
    assert logged("stock_best_weights", "error")[-1] == close(first)


def test_a_named_data_set_is_sharded(logged):
    data = load("diabetes")
    truth = errors(*data.validation.tensors())
    assert logged("batches", "FINAL") == [close({"default": truth["mse"], **truth})]
    assert sum(logged("batches", "validated")) == len(data.validation)
    trained = torch.tensor([row for batch in logged("batches", "trained") for row in batch])
    assert len(trained) == len(data.train) + len(data.train) % 2
    sums = data.train.tensors()[0].flatten(1).sum(1)
    assert set(trained.tolist()) == set(sums.tolist())


def test_spawned_workers_report_through_their_parent(lab):
    check_classification(run(lab, "ddp_spawn", ["classification"]), scripts=1)


EXACT = {"even": 10, "odd": 9, "end_even": 10, "end_odd": 9, "gathered_even": 10}
REFUSED = {
    "own_sampler": ("mean", "repeats or drops rows"),
    "end_unforeseen": ("std", "only the rows of one of the 2 processes"),
    "gathered_odd": ("std", "some would count twice"),
}


@pytest.fixture(scope="module", params=["pytorch_lightning", "lightning.pytorch"])
def own(request, tmp_path_factory):
    """What a user's own module logged."""
    cases = [*EXACT, *REFUSED, "stream", "two_loaders"]
    path = SCRIPT.with_name("logging_on_two_processes.py")
    return run_in_a_lab(tmp_path_factory, request.param, cases, path)


def statistics(count):
    rows = torch.arange(count).square().double()
    found = {name: float(getattr(rows, name)()) for name in ("mean", "sum", "max", "std")}
    return found | {"synced_mean": found["mean"], "synced_sum": found["sum"]}


def validations(own, case):
    return [one for one in own(case, "message") if "train_mean" not in one["metrics"]][:2]


def test_what_an_own_module_logs_is_of_all_rows(own):
    for case, count in EXACT.items():
        truth = statistics(count)
        std = {"std": truth.pop("std")}
        truth = truth | {"total": truth["sum"]} if case in ("even", "odd") else std
        assert validations(own, case) == [
            {"type": "logged", "metrics": close(truth), "progress": share, "ranks": 2}
            for share in (0.5, 1)
        ]
        score = next(iter(truth.values()))
        assert [one["default"] for one in own(case, "FINAL")] == [close(score)]


def test_a_metric_that_cannot_be_combined_is_refused(own):
    for case, (name, cause) in REFUSED.items():
        for message in validations(own, case):
            assert name not in message["metrics"]
            assert cause in message["refused"][name]
        assert own(case, "error") == 4 * [message["refused"][name]]


def test_training_tests_and_the_scripts_own_logs_count_each_row_once(own):
    assert own("odd", "own_sum") == [statistics(9)["sum"]]
    *_, trained, tested = own("odd", "message")
    assert trained["metrics"] == {"train_mean": statistics(8)["mean"]}
    assert (tested["metrics"], tested["progress"]) == ({"test_mean": statistics(5)["mean"]}, 1)


def test_streams_and_several_loaders(own):
    stream, two = validations(own, "stream")[0], validations(own, "two_loaders")[0]["metrics"]
    assert stream["metrics"]["mean"] == stream["metrics"]["synced_mean"] == statistics(7)["mean"]
    assert set(stream["refused"]) == {"sum", "synced_sum"}
    for index, count in enumerate((10, 9)):
        for name in ("mean", "synced_sum"):
            assert two[f"{name}/dataloader_idx_{index}"] == close(statistics(count)[name])

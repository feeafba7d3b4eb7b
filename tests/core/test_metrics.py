import subprocess
import sys

import numpy as np
import pytest
from sklearn import metrics as sk

from trialyard.core import metrics


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("most_weight", [1, 9])
def test_metrics_of_classes_agree_with_scikit_learn(classes, most_weight):
    rng = np.random.default_rng(0)
    actual, outputs = rng.integers(classes, size=90), rng.dirichlet([1] * classes, 90)
    outputs[::3] = outputs[0]  # ties
    chosen, ranked = outputs.argmax(1), outputs[:, 1] if classes == 2 else outputs
    weighted = {"sample_weight": rng.integers(1, most_weight + 1, 90)}
    expected = {
        "accuracy": sk.accuracy_score(actual, chosen, **weighted),
        "balanced-accuracy": sk.balanced_accuracy_score(actual, chosen, **weighted),
        "f1": sk.f1_score(
            actual, chosen, average="binary" if classes == 2 else "macro", **weighted
        ),
        "mcc": sk.matthews_corrcoef(actual, chosen, **weighted),
        "roc-auc": sk.roc_auc_score(actual, ranked, multi_class="ovr", **weighted),
        "average-precision": sk.average_precision_score(actual, ranked, **weighted),
        "log-loss": sk.log_loss(actual, outputs, **weighted),
    }
    weights = weighted["sample_weight"]
    scores = {name: metrics.score(name, actual, outputs, 1, weights) for name in expected}
    assert scores == pytest.approx(expected)


@pytest.mark.parametrize(("spread", "noise"), [(3, 1), (0, 1), (0, 0)])
def test_metrics_of_numbers_agree_with_scikit_learn(spread, noise):
    rng = np.random.default_rng(0)
    actual = 2 + spread * rng.normal(size=90)
    outputs = (actual + noise * rng.normal(size=90))[:, None]
    measures = (sk.root_mean_squared_error, sk.mean_absolute_error, sk.r2_score)
    for weights in (None, rng.integers(1, 9, 90)):
        scores = [metrics.score(name, actual, outputs, 0, weights) for name in metrics.FOR_NUMBERS]
        expected = [measure(actual, outputs, sample_weight=weights) for measure in measures]
        assert scores == pytest.approx(expected)


@pytest.mark.parametrize("name", metrics.FOR_CLASSES + metrics.FOR_NUMBERS)
def test_a_perfect_model_lies_in_each_metrics_direction(name):
    actual = np.arange(12) % 3
    perfect = metrics.as_outputs(actual, 3 if name in metrics.FOR_CLASSES else 1)
    best, wrong = (metrics.score(name, actual, np.roll(perfect, by, 0), 0) for by in (0, 1))
    assert best != wrong
    assert metrics.direction_of(name) == ("maximize" if best > wrong else "minimize")
    assert np.isnan(metrics.score(name, actual, perfect * np.nan, 0))


def test_the_metrics_slow_no_trials_start():
    check = "import sys, trialyard.core.metrics; assert not {'sklearn', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("rows_a_cluster", [1, 10])
def test_intervals_cover_the_true_score_95_times_in_100(rows_a_cluster):
    rng, covered = np.random.default_rng(0), 0
    clusters = np.arange(150).repeat(rows_a_cluster)
    for _ in range(300):
        is_right = (rng.random(150) < 0.7)[clusters]
        low, high = metrics.interval("accuracy", lambda kept, x=is_right: x[kept].mean(), clusters)
        covered += low <= 0.7 <= high
    assert 0.91 <= covered / 300 <= 0.985


def test_no_wrong_row_does_not_promise_that_none_will_be():
    assert metrics.interval("accuracy", lambda _: 1.0, np.arange(30)) == pytest.approx((0.9, 1))
    _, high = metrics.interval("log-loss", lambda _: 0.001, np.arange(250))
    assert high > -np.log(0.02) / 86  # one confident mistake among 86 new rows


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("accuracy", 0.75),
        ("balanced-accuracy", 0.5),
        ("f1", 3 / 7),
        ("log-loss", -0.75 * np.log(0.75) - 0.25 * np.log(0.25)),
        ("rmse", 0.75**0.5 / 2),
        ("mae", 0.375),
        ("r2", 0),
    ],
)
def test_the_score_of_a_constant_guess(metric, expected):
    assert metrics.chance_score(metric, np.array([0, 0, 0, 1])) == pytest.approx(expected)

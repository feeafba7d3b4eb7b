import subprocess
import sys

import numpy as np
import pytest
from sklearn import metrics as sk

from trialyard import metrics


@pytest.mark.parametrize("classes", [2, 3])
def test_metrics_of_classes_agree_with_scikit_learn(classes):
    rng = np.random.default_rng(0)
    actual, outputs = rng.integers(classes, size=90), rng.dirichlet([1] * classes, 90)
    chosen, ranked = outputs.argmax(1), outputs[:, 1] if classes == 2 else outputs
    expected = {
        "accuracy": sk.accuracy_score(actual, chosen),
        "balanced-accuracy": sk.balanced_accuracy_score(actual, chosen),
        "f1": sk.f1_score(actual, chosen, average="binary" if classes == 2 else "macro"),
        "mcc": sk.matthews_corrcoef(actual, chosen),
        "roc-auc": sk.roc_auc_score(actual, ranked, multi_class="ovr"),
        "average-precision": sk.average_precision_score(actual, ranked),
        "log-loss": sk.log_loss(actual, outputs),
    }
    scores = {name: metrics.score(name, actual, outputs, 1) for name in metrics.FOR_CLASSES}
    assert scores == pytest.approx(expected)


@pytest.mark.parametrize(("spread", "noise"), [(3, 1), (0, 1), (0, 0)])
def test_metrics_of_numbers_agree_with_scikit_learn(spread, noise):
    rng = np.random.default_rng(0)
    actual = 2 + spread * rng.normal(size=90)
    outputs = (actual + noise * rng.normal(size=90))[:, None]
    measures = (sk.root_mean_squared_error, sk.mean_absolute_error, sk.r2_score)
    scores = [metrics.score(name, actual, outputs, 0) for name in metrics.FOR_NUMBERS]
    assert scores == pytest.approx([measure(actual, outputs) for measure in measures])


@pytest.mark.parametrize("name", metrics.FOR_CLASSES + metrics.FOR_NUMBERS)
def test_a_perfect_model_lies_in_each_metrics_direction(name):
    actual = np.arange(12) % 3
    perfect = metrics.as_outputs(actual, 3 if name in metrics.FOR_CLASSES else 1)
    best, wrong = (metrics.score(name, actual, np.roll(perfect, by, 0), 0) for by in (0, 1))
    assert best != wrong
    assert metrics.direction_of(name) == ("maximize" if best > wrong else "minimize")
    assert np.isnan(metrics.score(name, actual, perfect * np.nan, 0))


def test_the_metrics_slow_no_trials_start():
    check = "import sys, trialyard.metrics; assert not {'sklearn', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)

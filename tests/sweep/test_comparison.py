"""The statistics of `trialyard rerun`."""

import random
from types import SimpleNamespace

import pytest
from scipy import stats

from trialyard.core.objective import Objective
from trialyard.sweep.rerun import Rerun, comparison_lines, confidence_interval


def compared(*scores, direction="maximize"):
    trials = (SimpleNamespace(number=n, score=0, parameters={}) for n in range(len(scores)))
    reruns = [
        Rerun(trial, dict(enumerate(some))) for trial, some in zip(trials, scores, strict=True)
    ]
    return "\n".join(comparison_lines(reruns, Objective.to(direction)))


def test_the_interval_is_students():
    values = [0.91, 0.93, 0.9, 0.95]
    mean, margin = confidence_interval(values)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert (mean - margin, mean + margin) == pytest.approx(tuple(expected))


def test_equal_trials_seldom_get_a_winner_though_the_best_of_them_is_picked():
    draw = random.Random(0)
    searches = ([[draw.gauss() for _ in range(5)] for _ in range(3)] for _ in range(400))
    false_alarms = sum("more than luck" in compared(*scores) for scores in searches)
    assert 0 < false_alarms <= 400 * 0.06


def test_verdicts():
    low, high = [1, 1.2, 0.9], [2, 2.1, 2]
    assert "Trial 1's lead over trial 0 is more than luck" in compared(low, high)
    assert "Trial 0's lead over trial 1 is more" in compared(low, high, direction="minimize")
    assert "may be luck" in compared(low, [1.3, 1, 1])
    assert "the same score" in compared([1, 1], [2, 2])
    assert "cannot be judged" in compared(low, [None, None, 5])
    assert "leaves out the seeds on which it failed" in compared(low, [None, 5, 6])

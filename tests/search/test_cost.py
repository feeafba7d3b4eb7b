"""The tuner's regard for time, on a clock that only the simulated epochs advance."""

import statistics

import pytest

from harness import choice
from simulation import ManagedSearch
from trialyard.search import Tuner

SPACE = {"width": choice(1, 2, 4, 8, 16), "x": {"_type": "uniform", "_value": [0, 1]}}
EPOCHS = 3


def points(score, seconds, seed=0, workers=2):
    def train(point):
        return [score(point)] * EPOCHS

    settings = {"workers": workers, "trials": 24, "pace": seconds}
    return ManagedSearch(SPACE, train, Tuner(seed=seed), **settings).run().points


def by_x(point):
    return -abs(point["x"] - 0.3)


def wide_is_slow(point):
    return point["width"]


def wide_is_quick(point):
    return 16 / point["width"]


def test_of_equally_good_points_it_runs_the_quicker():
    def usual_width(seconds):
        late = [point for seed in range(4) for point in points(by_x, seconds, seed)[8:]]
        return statistics.median(point["width"] for point in late)

    assert usual_width(wide_is_slow) < 4 < usual_width(wide_is_quick)


@pytest.mark.parametrize("seed", range(3))
def test_a_slow_point_that_is_clearly_better_still_wins(seed):
    def score(point):
        return by_x(point) + point["width"] / 40

    best = max(points(score, wide_is_slow, seed), key=score)
    assert best["width"] == 16
    assert best["x"] == pytest.approx(0.3, abs=0.1)


def test_one_trial_at_a_time_repeats_whatever_the_clock_says():
    assert points(by_x, wide_is_slow, workers=1) == points(by_x, wide_is_quick, workers=1)

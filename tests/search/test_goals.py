"""Several goals, and limits on metrics."""

import math
import statistics
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nni.algorithms.hpo.random_tuner import RandomTuner

from simulation import Search
from trialyard.core.errors import InputError
from trialyard.core.objective import Objective, Requirement
from trialyard.core.status import Status
from trialyard.search import Assessor, Tuner

SPACE = dict.fromkeys(("size", "flaw", "other"), {"_type": "uniform", "_value": [0, 1]})  # noqa: RUF024
GOALS = {"maximize": "acc", "minimize": ["ms"]}


def report(point, epoch=math.inf):
    """A larger model is better and slower. A flaw makes it worse at no gain."""
    accuracy = point["size"] ** 0.5 - abs(point["flaw"] - 0.2) - 1 / epoch
    return {"default": accuracy, "acc": accuracy, "ms": 10 * point["size"]}


def curve(point):
    return [report(point, epoch) for epoch in range(1, 21)]


def front_of(reports, **arguments):
    trials = [
        SimpleNamespace(number=number, status=Status.SUCCEEDED, metrics=metrics)
        for number, metrics in enumerate(reports)
    ]
    return {trial.number for trial in Objective.of_arguments(arguments).front(trials)}


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), max_size=12, unique=True))
def test_the_front_is_what_nothing_within_the_limits_dominates(rows):
    allowed = [row for row in rows if row[2] < 4]
    expected = {
        rows.index((a, b, c))
        for a, b, c in allowed
        if not any(x >= a and y <= b and z <= c and (x, y, z) != (a, b, c) for x, y, z in allowed)
    }
    reports = [dict(zip("abc", row, strict=True)) for row in rows]
    assert front_of(reports, maximize="a", minimize=["b", "c"], require="c < 4") == expected


@given(st.sampled_from(["<", "<=", ">", ">="]), st.integers(-9, 9), st.integers(-9, 9))
def test_a_limit_holds_exactly_when_its_comparison_does(comparison, bound, value):
    limit = Requirement.parse(f"val/size in MB{comparison} {bound}")
    assert Requirement.parse(str(limit)) == limit == ("val/size in MB", comparison, bound)
    assert (limit.violation(value) == 0) == eval(f"{value} {comparison} {bound}")
    assert limit.violation(None) == limit.violation(math.nan) == math.inf


@pytest.mark.parametrize("text", ["ms = 5", "<= 5", "ms <= five", "1 < ms < 5", "ms <= 1e999", 5])
def test_anything_else_is_no_limit(text):
    with pytest.raises(InputError, match="is no limit"):
        Tuner(require=[text])


@pytest.mark.parametrize("workers", [1, 4])
def test_the_search_finds_the_whole_front(workers):
    tuner = Tuner(seed=0, **GOALS)
    points = Search(SPACE, lambda point: [report(point)], tuner, workers=workers).run(40).points
    sound = [point["size"] for point in points if abs(point["flaw"] - 0.2) < 0.05]
    assert len(sound) >= 15  # of 40 random points, 4
    assert {int(size * 3.999) for size in sound} == {0, 1, 2, 3}


def test_the_search_learns_where_a_limit_lies():
    tuner = Tuner(seed=0, maximize="acc", require="ms <= 2")
    points = Search(SPACE, lambda point: [report(point)], tuner).run(trials=35).points
    assert max(report(point)["acc"] for point in points if point["size"] <= 0.2) > 0.42  # of 0.447
    assert 0.1 < statistics.median(point["size"] for point in points[15:]) < 0.25


@pytest.mark.parametrize("arguments", [GOALS, {"maximize": "acc", "require": "ms <= 3"}], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_early_stopping_spares_every_trial_of_the_front(arguments, seed):
    search = Search(SPACE, curve, RandomTuner(seed=seed), Assessor(**arguments)).run(trials=60)
    front = front_of([trial.script[-1] for trial in search.trials], **arguments)
    assert {search.trials[number].event for number in front} == {"SUCCEEDED"}
    assert search.epochs < 0.85 * 60 * 20


def test_a_goal_that_only_the_result_holds_stops_nothing():
    def train(point):
        return [{"default": one["acc"], "acc": one["acc"]} for one in curve(point)] + [
            report(point)
        ]

    assert not Search(SPACE, train, RandomTuner(seed=0), Assessor(**GOALS)).run(trials=30).killed

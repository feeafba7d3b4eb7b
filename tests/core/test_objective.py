"""The one ranking, and the rule that the manager's JavaScript shares with it."""

import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialyard.core.objective import Direction, Objective, is_diverged
from trialyard.core.status import Status

reports = st.none() | st.floats() | st.integers(-3, 3) | st.just(10**400)
outcomes = st.lists(st.tuples(st.sampled_from(Status), reports), max_size=8)


def trials_of(pairs):
    return [SimpleNamespace(number=n, status=s, metrics=m) for n, (s, m) in enumerate(pairs)]


@given(outcomes, st.sampled_from(Direction), st.randoms())
def test_the_first_finished_trial_with_the_best_finite_score_wins(pairs, direction, random):
    trials = trials_of(pairs)
    ranked = Objective.to(direction).ranked(random.sample(trials, len(trials)))
    assert ranked == Objective.to(direction).ranked(trials)
    finished = [t for t in trials if t.status == "SUCCEEDED" and t.metrics not in (None, 10**400)]
    if finite := [trial for trial in finished if math.isfinite(trial.metrics)]:
        best = max if direction == "maximize" else min
        assert ranked[0] is best(finite, key=lambda trial: trial.metrics)


def test_a_further_goal_settles_only_ties():
    metrics = [{"default": 1}, {"default": 1, "loss": 5}, {"default": 1, "loss": 2}, 2]
    trials = trials_of((Status.SUCCEEDED, one) for one in metrics)
    objective = Objective.to("maximize").then_by("loss", Direction.MINIMIZE)
    assert [trial.number for trial in objective.ranked(trials)] == [3, 2, 1, 0]


@pytest.mark.parametrize(
    ("config", "direction"),
    [
        ({"tuner": {"name": "TPE"}}, "minimize"),
        ({"tuner": {"name": "TPE", "classArgs": {"optimize_mode": "maximize"}}}, "maximize"),
        ({"tuner": {}, "assessor": {"classArgs": {"optimize_mode": "minimize"}}}, "minimize"),
        ({"tuner": {"name": "Random", "classArgs": None}}, None),
    ],
)
def test_a_configs_direction(config, direction):
    assert Objective.of_config(config) == (direction and Objective.to(direction))


def test_what_has_diverged():
    diverged = [math.nan, math.inf, -math.inf, {"default": -math.inf}, {"default": math.nan}]
    sound = [0, -1.5, 1e308, "NaN", None, [math.nan], {"default": 1, "loss": math.nan}, {}]
    expected = [True] * len(diverged) + [False] * len(sound)
    assert list(map(is_diverged, diverged + sound)) == expected

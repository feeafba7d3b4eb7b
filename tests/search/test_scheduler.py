"""Pausing and planning, through the manager's own state machine on a simulated clock."""

import math
import random
import statistics

import pytest
from nni.algorithms.hpo.random_tuner import RandomTuner

from harness import choice
from simulation import ManagedSearch
from trialyard.search import Assessor, Tuner
from trialyard.search.constants import MOST_PAUSED

SPACE = dict.fromkeys("xyz", {"_type": "uniform", "_value": [0, 1]})  # noqa: RUF024
EPOCHS = 30


def quality(point):
    return 1 - math.dist([point[name] for name in "xyz"], [0.2, 0.9, 0.7])


def rising(point):
    epochs = point.get("epochs", EPOCHS)
    return [quality(point) * (1 - 0.5 / (1 + 9 * n / epochs)) for n in range(1, epochs + 1)]


def search(train=rising, space=SPACE, seed=0, tuner=None, assessor=None, **options):
    return ManagedSearch(space, train, tuner or Tuner(seed=seed), assessor or Assessor(), **options)


def best_score(played):
    return max(trial.final for trial in played.finished)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_time_limit_is_spent_on_many_trials_and_ends_with_the_leader_finished(workers):
    seconds = 6 * EPOCHS / workers
    played = search(seconds=seconds, workers=workers).run(until=seconds)
    assert len(played.trials) > 20
    assert any(trial.pauses for trial in played.finished)
    assert played.most_paused <= MOST_PAUSED + workers
    assert best_score(played) > max(trial.script[-1] for trial in played.trials) - 0.05
    assert best_score(played) > 0.8  # the first trial has 0.44, and one point in 90 has this


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("room", [0, 2, math.inf])
def test_a_trial_limit_ends_with_the_best_of_its_trials_finished(workers, room):
    played = search(trials=20, workers=workers, room=room).run()
    assert (played.machine.state, len(played.trials)) == ("DONE", 20)
    assert best_score(played) == max(trial.script[-1] for trial in played.trials)
    assert played.epochs < 0.6 * 20 * EPOCHS


def test_results_keep_coming_without_any_limit():
    played = search().run(until=8 * EPOCHS)
    assert len(played.finished) >= 3
    assert best_score(played) > 0.8


def test_the_startup_and_the_pace_of_trials_count_against_the_time():
    played = search(seconds=900, startup=20, pace=lambda point: 1 + 4 * point["y"]).run(until=900)
    assert best_score(played) > max(trial.script[-1] for trial in played.trials) - 0.05


def test_a_seed_repeats_one_job_with_a_trial_limit_whatever_the_clock_says():
    def course(pace):
        played = search(trials=15, pace=pace).run()
        return [(trial.point, len(trial.curve), trial.pauses) for trial in played.trials]

    assert course(lambda point: 1 + 9 * point["x"]) == course(lambda point: 10 - 9 * point["x"])


def test_no_trial_is_paused_within_its_grace_or_at_an_initial_point():
    starts = [{"x": 0.5}, {"x": 1, "y": 0, "z": 0}]
    tuner = Tuner(seed=0, initial_points=starts)
    played = search(tuner=tuner, assessor=Assessor(grace=0.3), seconds=300).run(until=300)
    assert played.finished[:2] == played.trials[:2]
    assert min(len(trial.curve) for trial in played.trials if trial.pauses) == 0.3 * EPOCHS


def test_trials_of_unknown_length_are_never_paused():
    def train(point):
        return rising(point | {"epochs": random.Random(point["x"]).randint(5, 30)})

    played = search(train, SPACE | {"preset": choice(*range(50))}, trials=12, tells=False).run()
    assert played.finished == played.trials


def test_a_result_that_is_the_best_report_is_not_lost_to_a_later_decline():
    def train(point):  # the further x is from 0, the higher the peak and the deeper the fall
        return [0.3 + point["x"] * (0.5 - 0.03 * abs(n - 4)) for n in range(EPOCHS)]

    played = search(train, trials=20, result=max).run()
    assert best_score(played) == max(max(trial.script) for trial in played.trials) > 0.78


def test_limits_and_several_goals_keep_their_front():
    def train(point):
        size = {"size": point["y"]}
        return [{"default": score, "acc": score} | size for score in rising(point)]

    goals = {"maximize": "acc", "require": "size <= 0.5"}
    played = search(train, tuner=Tuner(seed=0, **goals), trials=25).run()
    allowed = [trial for trial in played.trials if trial.point["y"] <= 0.5]
    assert max(allowed, key=lambda trial: trial.script[-1]["acc"]) in played.finished
    assert len(played.finished) < 20
    assert statistics.median(point["y"] for point in played.points[12:]) < 0.6


def test_only_our_own_pair_schedules():
    class Strict(Assessor):
        def assess_trial(self, trial_job_id, trial_history):
            return len(trial_history) < 2

    pairs = [(Tuner(), Assessor()), (RandomTuner(), Assessor()), (Tuner(), Strict())]
    played = [search(tuner=tuner, assessor=assessor, trials=2).run() for tuner, assessor in pairs]
    assert [one.machine.schedules for one in played] == [True, False, False]
    assert not played[2].finished


@pytest.mark.parametrize("seed", range(40))
def test_any_search_ends_with_every_trial_ended(seed):
    rng = random.Random(seed)
    nets = choice({"_name": "plain"}, {"_name": "deep", "depth": choice(1, 2)})
    space = rng.choice([SPACE, dict.fromkeys("xyz", choice(0, 0.9))]) | {"net": nets}
    space |= rng.choice([{}, {"epochs": choice(1, 2, 3, 9, 120)}])
    oddities = rng.choice([[], [None], [math.nan, math.inf], [{"other": 1}], [1e300, -1e300]])
    is_flat, rate = rng.random() < 0.15, rng.choice([0.01, 0.3, 1])

    def train(point):
        curve = [0.5 if is_flat else score + rng.gauss(0, 0.02) for score in rising(point)]
        return [rng.choice(oddities) if oddities and rng.random() < rate else x for x in curve]

    limits = rng.choice([{"trials": 14}, {"seconds": 150}, {"trials": 14, "seconds": 20}])
    options = {"workers": rng.choice([1, 2, 12]), "room": rng.choice([0, 1, math.inf])}
    options["pace"] = lambda _: options["workers"] * rng.uniform(0.5, 2)
    played = search(train, space, seed, tells=rng.random() < 0.7, **limits, **options).run()
    assert played.machine.state in ("DONE", "ERROR" if None in oddities else "DONE")
    assert all(trial.event for trial in played.trials)
    assert played.finished or None in oddities

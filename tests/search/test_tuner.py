"""The tuner behind a bare dispatcher: no manager, and no NNI_* variable."""

import json
import math
import random
import statistics
from unittest.mock import Mock

import pytest
from nni.algorithms.hpo.medianstop_assessor import MedianstopAssessor

from harness import ROOT, choice
from simulation import ManagedSearch, Search
from trialyard.search import Assessor, Tuner
from trialyard.search.history import best_first

LINE = {"_type": "uniform", "_value": [0, 1]}
SPACE = dict.fromkeys("xyz", LINE)


def miss(point):
    return math.dist([point[name] for name in "xyz"], [0.2, 0.9, 0.7])


def rising(point):
    return [1 - miss(point) - 1 / epoch for epoch in range(1, 13)]


def closest(points):
    return min(map(miss, points))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("mode", "sign"), [("maximize", -1), ("minimize", 1)])
def test_it_closes_in_on_the_optimum_in_either_direction(mode, sign, seed):
    def train(point):
        return [{"default": sign * math.exp(20 * miss(point)), "other": 0}]

    # Of 35 random points, one comes this close in one search of 50.
    assert closest(Search(SPACE, train, Tuner(mode, seed=seed)).run(trials=35).points) < 0.05


def test_a_seed_repeats_the_search_and_no_seed_does_not():
    def points(seed):
        return Search(SPACE, rising, Tuner(seed=seed), Assessor(), workers=2).run(trials=12).points

    assert points(3) == points(3) != points(4)
    assert points(None) != points(None)


class StopsAll(MedianstopAssessor):
    def assess_trial(self, trial_job_id, trial_history):
        return len(trial_history) < 3


class Extended(Tuner):
    """A user's subclass."""


def test_it_learns_from_trials_that_any_assessor_stopped():
    search = Search(SPACE, rising, Extended(seed=0), StopsAll()).run(trials=35)
    assert not search.finished
    assert closest(search.points) < 0.05


def test_it_gets_the_curves_of_stopped_trials_from_unrepaired_nni_too(lab):
    lab.env.update(TRIALYARD_PATCHES="0", PYTHONPATH=str(ROOT / "tests"))
    script = f"""
        import json, math
        from simulation import Search
        from trialyard.search import Assessor, Tuner

        def rising(point):
            miss = math.dist([point[name] for name in "xyz"], [0.2, 0.9, 0.7])
            return [1 - miss - 1 / epoch for epoch in range(1, 13)]

        search = Search({SPACE}, rising, tuner := Tuner(seed=0), Assessor()).run(trials=20)
        played = [[trial.event, trial.curve] for trial in search.trials]
        known = [[trial.status, trial.curves[0]] for trial in tuner._history.trials]
        print(json.dumps([type(search.dispatcher).__name__, played, known]))
    """
    last_line = lab.run("python", lab.write("bare.py", script)).stdout.splitlines()[-1]
    dispatcher, played, known = json.loads(last_line)
    assert {event for event, _ in played} == {"SUCCEEDED", "EARLY_STOPPED"}
    assert (dispatcher, known) == ("MsgDispatcher", played)


def test_a_plain_loop_drives_it_and_another_search_does_not_disturb_it():
    def points(bystander):
        tuner, tried = Tuner(seed=0), []
        tuner.update_search_space(SPACE)
        for number in range(8):
            tried.append(tuner.generate_parameters(number))
            tuner.receive_trial_result(number, tried[-1], -miss(tried[-1]))
            if bystander:
                bystander.assess_trial(str(number), [number] * (number + 1))
                bystander.trial_end(str(number), True)
            tuner.trial_end(number, True)
        return tried

    expected = Search(SPACE, lambda point: [-miss(point)], Tuner(seed=0)).run(trials=8).points
    assert points(None) == points(Assessor()) == expected


@pytest.mark.parametrize("broken", [None, [math.nan], [math.inf], [-math.inf]], ids=str)
def test_it_leaves_a_region_where_trials_fail_or_diverge(broken):
    def train(point):
        return broken if point["x"] > 0.5 else [-miss(point)]

    points = Search(SPACE, train, Tuner(seed=0)).run(trials=35).points
    assert sum(point["x"] > 0.5 for point in points[15:]) <= 2


@pytest.mark.parametrize("script", [None, [math.nan], [0.5]], ids=str)
def test_it_keeps_exploring_when_all_trials_are_alike(script):
    points = Search(SPACE, lambda _: script, Tuner(seed=0), Assessor()).run(trials=25).points
    assert statistics.stdev(point["x"] for point in points[10:]) > 0.2


def test_concurrent_trials_go_to_different_places():
    search = Search(SPACE, rising, Tuner(seed=0)).run(trials=8)
    search.dispatcher.handle_request_trial_jobs(6)
    rows = [list(point.values()) for point in search.points[8:]]
    assert min(math.dist(a, b) for index, a in enumerate(rows) for b in rows[:index]) > 0.03


def test_imported_results_guide_it_and_do_not_run_again():
    space = {"x": choice(*range(20)), "y": choice(*range(20))}
    known = [{"x": x, "y": y} for x in range(0, 20, 3) for y in range(0, 20, 3)]

    def score(point):
        return -math.dist(point.values(), [13, 4])

    search = Search(space, lambda point: [score(point)], Tuner(seed=0))
    junk = [{"parameter": {"x": 99, "y": 0}, "value": 9}, {"parameter": None, "value": 9}]
    results = [{"parameter": point, "value": json.dumps(score(point))} for point in known]
    search.dispatcher.handle_import_data(results + junk)
    points = search.run(trials=5).points
    assert {"x": 13, "y": 4} in points
    assert not any(point in known for point in points)


def test_after_an_edit_it_keeps_what_still_applies():
    search = Search(SPACE, rising, Tuner(seed=0), workers=2).run(trials=30)
    before = len(search.trials)
    search.dispatcher.handle_update_search_space(SPACE | {"x": {**LINE, "_value": [0.1, 0.5]}})
    points = search.run(trials=before + 6).points[before:]
    assert all(0.1 <= point["x"] <= 0.5 for point in points)
    assert closest(points) < 0.1  # a new search would still be spreading out

    search.dispatcher.handle_update_search_space(SPACE | {"new": choice("a", "b")})
    points = search.run(trials=before + 9).points[before + 6 :]
    assert all(point["new"] in "ab" for point in points)
    assert closest(points) < 0.1


def test_initial_points_run_first_once_and_to_the_end():
    starts = [{"x": 0.2, "y": 0.9, "z": 0.7}, {"x": 1 / 3}, {"x": 1, "y": 0, "z": 0}]
    tuner = Tuner(seed=0, initial_points=[*starts, starts[0]])
    search = Search(SPACE, rising, tuner, StopsAll()).run(trials=4)
    assert search.points[:3] == [starts[0], {"x": 1 / 3, "y": 0.5, "z": 0.5}, starts[2]]
    assert search.points[3] not in search.points[:3]
    assert search.finished == search.trials[:3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimize_mode": "maximise"}, "did you mean 'maximize'"),
        ({"seed": -1}, "seed: must be a whole number"),
        ({"initial_points": {"x": 1}}, "must be a list of points"),
        ({"initial_points": [{"x": 2}]}, r"initial_points\[0\]: x: 2 is outside the space"),
        ({"initial_points": [{"w": 0}]}, "no parameter 'w'"),
        ({"constraints": ["x < y"]}, "must be a list of rules"),
        ({"warm_start": "no such experiment"}, "unknown experiment"),
    ],
)
def test_a_wrong_argument_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Tuner(**arguments).update_search_space(SPACE)


@pytest.mark.parametrize("seed", range(12))
def test_a_warm_start_keeps_away_from_what_the_earlier_search_found_bad(monkeypatch, seed):
    """However the trials of the earlier search overlapped, which timing decides in a real one."""
    space, rng = {"x": choice(*range(12)), "kind": choice("a", "b")}, random.Random(seed)

    def train(point):
        return [-abs(point["x"] - 9) - (point["kind"] == "a") / 2 - 1 / n for n in range(1, 9)]

    tuner, pace = Tuner(seed=seed), lambda _: rng.uniform(0.01, 0.1)
    ManagedSearch(space, train, tuner, Assessor(), workers=2, tells=False, pace=pace).run()
    earlier = best_first(tuner._history.trials)
    monkeypatch.setattr("trialyard.search.tuner._earlier_trials", Mock(return_value=earlier))
    tuner = Tuner(seed=seed, warm_start="earlier")
    warm = ManagedSearch(space, train, tuner, Assessor(), trials=4, tells=False).run()
    assert warm.points[0] == {"x": 9, "kind": "b"}
    assert all(abs(point["x"] - 9) <= 2 for point in warm.points)


def test_an_empty_space_may_grow():
    search = Search({}, lambda point: [point.get("x", 0)], Tuner(seed=0)).run(trials=1)
    assert search.points == [{}]
    search.dispatcher.handle_update_search_space({"x": LINE})
    assert max(point["x"] for point in search.run(trials=10).points[1:]) > 0.95

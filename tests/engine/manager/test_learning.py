"""The space that is learnt from what objectives ask for."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.results.stored import Stored
from trialyard.core.space import choice, contains, is_active
from trialyard.engine.manager.learning import Asked, SpaceLearner
from trialyard.engine.manager.past import past_of
from trialyard.results.experiment import open_experiment
from trialyard.sweep.distributions import parse

UNIT = parse("uniform(0,1)").spec


def ask(rng):
    """Returns the point and the ranges of one run of an objective with conditions in conditions."""
    point, specs = {}, {}

    def pick(name, *options):
        point[name] = rng.choice(options) if options else rng.random()
        specs[name] = choice(*options) if options else UNIT
        return point[name]

    pick("batch", 16, 32, 64)
    if pick("family", "svm", "forest", "net") == "svm":
        if pick("kernel", "rbf", "poly") == "poly":
            pick("degree", 2, 3)
        pick("gamma")
    elif point["family"] == "net":
        for layer in range(pick("layers", 1, 2, 3)):
            pick(f"dropout_{layer}")
    if pick("x") > 0.5:
        pick("y")
    return point, specs


@pytest.mark.parametrize("seed", range(20))
def test_each_parameter_gets_the_condition_under_which_it_is_asked_for(seed):
    rng, learner, space = random.Random(seed), SpaceLearner({}), {}
    for number in range(150):
        point, specs = ask(rng)
        space = learner.learn(space, str(number), Asked(point, is_complete=True), specs)
        assert all(is_active(space, name, point) for name in point)
    assert {name: spec["_if"] for name, spec in space.items() if "_if" in spec} == {
        "kernel": {"family": ["svm"]},
        "degree": {"kernel": ["poly"]},
        "gamma": {"family": ["svm"]},
        "layers": {"family": ["net"]},
        "dropout_0": {"family": ["net"]},
        "dropout_1": {"layers": [2, 3]},
        "dropout_2": {"layers": [3]},
    }


def test_a_trial_that_crashed_halfway_makes_nothing_inactive():
    learner, specs = SpaceLearner({}), {"a": choice(1, 2), "b": UNIT}
    space = learner.learn({}, "whole", Asked({"a": 1, "b": 0.5}, True), specs)
    assert learner.learn(space, "crashed", Asked({"a": 2}, False), {"a": specs["a"]}) == specs


RANGES = [
    *("int(1,4)", "int(3,90)", "int(7,7)", "int(16,64,step=16)", "int(1,9,step=4)"),
    *("logint(2,99)", "uniform(-1,0.5)", "loguniform(1e-3,2)", "uniform(0.1,0.7,step=0.2)"),
]


@given(st.lists(st.sampled_from(RANGES), min_size=1, max_size=5))
def test_a_range_that_varies_by_trial_is_covered(texts):
    learner, space = SpaceLearner({}), {}
    for text in texts:
        space = learner.learn(space, text, Asked({"x": 0}, True), {"x": parse(text).spec})
    for text in texts:
        spec = parse(text).spec
        assert contains(space["x"], spec["_value"][0])
        assert contains(space["x"], spec["_value"][:2][-1] - (spec["_type"] == "randint"))
        assert learner.learn(space, text, Asked({"x": 0}, True), {"x": spec}) == space


@pytest.fixture
def version_1(request, tmp_path):
    """The rows of a real search, stopped when its last trial had asked for one of three values."""
    rows = json.loads(request.path.with_name("asked-v1.json").read_text())
    stored = Stored(tmp_path, "minimize")
    stored.events, stored.metrics = rows["TrialJobEvent"], rows["MetricData"]
    return stored.save()


def test_version_1_of_the_values_that_trials_asked_for_is_read(version_1):
    trials = open_experiment(version_1).trials
    assert [(trial.parameters, trial.score) for trial in trials] == [
        ({"x": 0.25, "opt": "sgd", "n": 2}, 2.25),
        ({"x": 0.5, "opt": "adam"}, 0.5),
        ({"x": 1.0, "opt": "adam"}, None),
        ({"x": 0.75}, None),
    ]
    assert trials[2].message == "Pruned by its objective: no good"
    asked = past_of(version_1, {}).asked.values()
    assert [one.is_complete for one in asked] == [True, True, False, False]


def test_an_interrupted_trial_resumes_with_the_values_that_it_had_yet_to_ask_for(version_1):
    [trial] = past_of(version_1, {}).cut_off
    assert trial.issued["parameters"] == {"x": 0.75, "opt": "sgd", "n": 700}

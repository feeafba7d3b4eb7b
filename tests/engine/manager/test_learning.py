"""The space that is learnt from what objectives ask for."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialyard.core.space import choice, contains, is_active
from trialyard.engine.manager.learning import Asked, SpaceLearner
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

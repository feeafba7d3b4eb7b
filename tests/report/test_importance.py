"""Parameter importance, on scores whose causes are known."""

from types import SimpleNamespace

import numpy as np
import pytest

from trialyard.core.objective import ASSUMED
from trialyard.core.status import Status
from trialyard.report.importance import importance_of


def importance(count, score):
    random = np.random.default_rng(count)
    trials = []
    for number in range(count):
        point = {name: random.random() for name in "abc"} | {"kind": "xyz"[random.integers(3)]}
        result = {"status": Status.SUCCEEDED, "metrics": {"default": score(**point)}}
        trials.append(
            SimpleNamespace(number=number, parameters=point, was_evaluated=True, **result)
        )
    return importance_of(trials, ASSUMED)


@pytest.mark.parametrize("count", [100, 3000])
def test_the_causes_come_in_their_order_and_the_rest_get_almost_nothing(count):
    found = importance(count, lambda a, b, c, kind: 4 * c + (kind == "y"))
    assert list(found.shares)[:2] == ["c", "kind"]
    assert found.shares["a"] + found.shares["b"] < 0.05
    assert found.explained > 0.85


def test_two_parameters_that_matter_only_together_are_found():
    found = importance(300, lambda a, b, c, kind: (a - 0.5) * (b - 0.5))
    assert min(found.shares["a"], found.shares["b"]) > 0.4


@pytest.mark.parametrize("count", [100, 3000])
def test_noise_is_not_explained(count):
    noise = np.random.default_rng(1)
    assert importance(count, lambda **_: noise.random()).explained < 0.1


def test_a_parameter_is_found_though_the_tuner_has_left_few_trials_at_its_bad_ends():
    shares = []
    for seed in range(5):
        random = np.random.default_rng(seed)
        trials = []
        for number, power in enumerate([-3, -2.6, 0.5, 1, 1.3, *random.uniform(-1.3, 0, 23)]):
            point = {"lr": 10**power} | {name: random.random() for name in "abc"}
            score = -2 if number < 5 else (point["a"] + random.random()) / 10
            result = {"status": Status.SUCCEEDED, "metrics": {"default": score}}
            trials.append(
                SimpleNamespace(number=number, parameters=point, was_evaluated=True, **result)
            )
        shares.append(importance_of(trials, ASSUMED).shares["lr"])
    assert min(shares) > 0.3


def branches(layout, count, score):
    """The importance in trials with a `kind`, where `layout` gives each its parameters."""
    random = np.random.default_rng(count)
    trials = []
    for number in range(count):
        kind, (lr, u, v) = "xyz"[random.integers(3)], random.random(3).tolist()
        result = {"status": Status.SUCCEEDED, "metrics": {"default": score(kind, lr, u)}}
        point = {"lr": lr} | layout(kind, u, int(3 * v))
        trials.append(
            SimpleNamespace(number=number, parameters=point, was_evaluated=True, **result)
        )
    return importance_of(trials, ASSUMED)


def nested(kind, u, v):
    return {"kind": {"_name": kind} | ({"u": u, "v": v} if kind == "y" else {})}


def conditional(kind, u, v):
    return {"kind": kind} | ({"kind.u": u, "kind.v": v} if kind == "y" else {})


def with_other_ranges(kind, u, v):
    return {"kind": {"_name": kind, "u": u + (kind == "y"), "v": v * (1 + (kind == "y"))}}


def without_names(kind, u, v):
    return {"kind": {"x": None, "y": {"u": u, "v": v}, "z": {"w": 1}}[kind]}


@pytest.mark.parametrize("layout", [nested, conditional, with_other_ranges, without_names])
def test_a_parameter_that_is_never_read_gets_nothing_of_its_parents_effect(layout):
    found = branches(layout, 40, lambda kind, lr, u: lr / 2 + (kind == "y"))
    assert found.shares["kind"] > 0.5
    assert found.shares["kind.u"] + found.shares["kind.v"] < 0.05


@pytest.mark.parametrize("layout", [nested, conditional])
def test_a_nested_parameter_that_matters_is_found_among_the_trials_that_have_it(layout):
    found = branches(layout, 150, lambda kind, lr, u: u if kind == "y" else 0.5)
    assert found.shares["kind.u"] > 0.3 > 0.03 > found.shares["kind.v"] + found.shares["lr"]
    assert set(found.among) == {"kind.u", "kind.v"}
    assert 35 < found.among["kind.u"] < 65

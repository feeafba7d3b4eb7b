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

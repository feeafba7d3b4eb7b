"""Every kind of search space, through NNI's dispatcher."""

import itertools
import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nni.algorithms.hpo.gp_tuner import GPTuner
from nni.algorithms.hpo.random_tuner import RandomTuner, suggest
from nni.algorithms.hpo.tpe_tuner import TpeTuner
from nni.common.hpo_utils import deformat_parameters, format_search_space
from scipy.stats import ks_2samp

from harness import choice
from simulation import Search
from trialyard.core.space import Normal, RandInt, Uniform, contains, parse, point_key, to_nni
from trialyard.search import Tuner
from trialyard.search.encoding import UnitCube


def spec(kind, *values):
    return {"_type": kind, "_value": list(values)}


RANGES = [
    spec("randint", -3, 4),
    spec("uniform", -1, 2),
    spec("quniform", 2.5, 10, 2),
    spec("quniform", 0, 1, 0.1),
    spec("loguniform", 1e-5, 0.1),
    spec("qloguniform", 1, 100, 8),
    spec("normal", 3, 2),
    spec("qnormal", 0, 3, 2),
    spec("lognormal", -2, 1),
    spec("qlognormal", 3, 0.5, 1),
]
FLAT = [
    *RANGES,
    spec("uniform", 1, 1),
    spec("normal", 1, 0),
    choice(8, 2, 4),
    choice("a", None, True, 1, [1, 2], {"k": 1}),
]
NAMES = st.sampled_from(["a", "b", "c.d", "é"])


def nest(groups):
    return choice(*({"_name": f"n{index}", **group} for index, group in enumerate(groups)))


PARAMETERS = st.recursive(
    st.sampled_from(FLAT),
    lambda inner: st.lists(st.dictionaries(NAMES, inner, max_size=2), min_size=1, max_size=3).map(
        nest
    ),
    max_leaves=5,
)


def by_text(point):
    return [sum(point_key(point).encode()) % 17]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.dictionaries(NAMES, PARAMETERS, min_size=1, max_size=3))
def test_points_lie_in_their_space_and_never_repeat(space):
    points = Search(space, by_text, Tuner(seed=0), workers=3).run(trials=11).points
    assert points
    assert all(contains(space, point) for point in points)
    assert len(set(map(point_key, points))) == len(points)


@pytest.mark.parametrize("parameter", RANGES, ids=str)
def test_a_range_has_the_distribution_that_nni_gives_it(parameter):
    rng, space = np.random.default_rng(0), {"x": parameter}
    formatted = format_search_space(space)
    theirs = [deformat_parameters(suggest(rng, formatted), formatted)["x"] for _ in range(2000)]
    ours = [point["x"] for point in UnitCube(space).points(rng.random((2000, 1)))]
    assert ks_2samp(np.round(ours, 9), np.round(theirs, 9)).pvalue > 0.001


@pytest.mark.parametrize("parameter", FLAT, ids=str)
def test_a_parameter_is_written_back_as_it_was_read(parameter):
    assert to_nni(parse(parameter)) == parameter


@pytest.mark.parametrize(
    ("parameter", "inside", "outside"),
    [
        (spec("quniform", 16, 64, 16), [16, 32.0, 20], [17.5, 80, True, "16", 10**400]),
        (spec("quniform", 17.5, 30, 5), [17.5, 20], [15]),  # 15 is clipped to the bound
        (spec("qnormal", 0, 3, 2), [-4, 0], [0.5, math.inf, math.nan]),
        (spec("qlognormal", 0, 1, 2), [0, 2], [-2]),
        (spec("lognormal", 0, 1), [1e-9], [0]),
        (spec("randint", 0.5, 4.5), [1, 4], [0, 2.5, 5]),
        (spec("loguniform", "1e-4", "1e-1"), [1e-4, 0.1], [0, 0.2]),
    ],
    ids=str,
)
def test_the_tuner_and_the_dispatcher_agree_on_what_lies_in_a_range(parameter, inside, outside):
    space = {"x": parameter}
    for value in inside + outside:
        expected = any(value is other for other in inside)
        assert contains(space, {"x": value}) == expected
        assert (UnitCube(space).row({"x": value}) is not None) == expected


def random_ranges(rng):
    """One of each numeric kind, with bounds that may lie between its steps."""
    for step, log in itertools.product([None, rng.choice([0.1, 1, 4])], [False, True]):
        low, width = rng.choice([0.25, 1, 2.5, 16]), rng.choice([1, 4.5, 48])
        yield Uniform(low, low + width, step=step, log=log)
        yield Normal(math.log(low), 1, step=step, log=log)
    yield RandInt(low, low + width)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("sampler", [Tuner, GPTuner, RandomTuner])
def test_every_sampler_issues_only_values_that_nni_defines(sampler, seed):
    ranges = {one.kind: one for one in random_ranges(random.Random(seed))}
    if sampler is GPTuner:
        ranges = {kind: one for kind, one in ranges.items() if not isinstance(one, Normal)}
        tuner = GPTuner(cold_start_num=7, selection_num_warm_up=20)
        tuner._random_state.seed(seed)  # it takes no seed
    else:
        tuner = sampler(seed=seed)
    space = {kind: to_nni(one) for kind, one in ranges.items()}
    points = Search(space, by_text, tuner).run(trials=8).points
    assert len(points) == 8
    for point, (kind, one) in itertools.product(points, ranges.items()):
        assert contains(space[kind], point[kind])
        assert type(point[kind]) is int or not one.is_whole
        if one.step and point[kind] not in one.bounds:
            assert point[kind] / one.step == pytest.approx(round(point[kind] / one.step))


def test_tpe_survives_the_import_of_a_zero_that_it_issued():
    space = {"x": spec("qlognormal", 0, 1, 2)}
    search = Search(space, by_text, TpeTuner(seed=0)).run(trials=6)
    assert {"x": 0} in search.points
    search.dispatcher.handle_update_search_space(space)  # which imports every result again
    assert len(search.run(trials=8).finished) == 8


def test_numbers_are_whole_and_tidy():
    space = {"n": spec("quniform", 16, 64, 16), "f": spec("quniform", 0.1, 0.3, 0.1)}
    points = Search(space, by_text, Tuner(seed=0)).run().points
    assert {repr(point["n"]) for point in points} == {"16", "32", "48", "64"}
    assert {point["f"] for point in points} == {0.1, 0.2, 0.3}


@pytest.mark.parametrize("workers", [1, 7])
def test_a_finite_space_is_tried_once_whole_and_then_ends(workers):
    net = choice({"_name": "none"}, {"_name": "mlp", "width": choice(1, 2, 2, 3)})
    search = Search(
        {"net": net, "n": spec("randint", 0, 5)}, by_text, Tuner(seed=1), workers=workers
    )
    nets = [{"_name": "none"}, *({"_name": "mlp", "width": width} for width in (1, 2, 3))]
    expected = [{"net": net, "n": n} for net, n in itertools.product(nets, range(5))]
    assert sorted(map(point_key, search.run().points)) == sorted(map(point_key, expected))


def test_the_best_branch_and_its_own_parameters_are_found():
    branches = [{"_name": name, "x": spec("uniform", 0, 1)} for name in "abcd"]
    space = {"model": choice(*branches), "lr": spec("loguniform", 1e-5, 1)}

    def train(point):
        model = point["model"]
        miss = abs(model["x"] - (0.8 if model["_name"] == "c" else 0.1))
        return [(model["_name"] == "c") - miss - abs(math.log10(point["lr"]) + 3) / 4]

    best = max(trial.final for trial in Search(space, train, Tuner(seed=0)).run(trials=50).trials)
    assert best > 0.93  # one random point in 300 scores this

"""Constraints between parameters."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import choice
from simulation import Search
from trialyard.core.errors import InputError
from trialyard.search import Tuner
from trialyard.search.arguments import COMPARISONS, read_rule
from trialyard.search.encoding import UnitCube

NETS = [{"_name": "plain"}, {"_name": "deep", "depth": 1}, {"_name": "deep", "depth": 2}]
SPACE = {
    "a": choice(1, 2, 4),
    "b": choice(2, 3),
    "net": choice({"_name": "plain"}, {"_name": "deep", "depth": choice(1, 2)}),
}


def points(*rules, space=SPACE):
    return Search(space, lambda _: [0], Tuner(seed=0, constraints=rules)).run().points


@pytest.mark.parametrize(
    ("rule", "holds"),
    [
        (["a", "<", "b"], lambda a, b, net: a < b),
        ([2, ">=", "a"], lambda a, b, net: a <= 2),
        (["a", "!=", "b"], lambda a, b, net: a != b),
        (["a", "multiple of", "b"], lambda a, b, net: a % b == 0),
        (["a", "not in", [1, 4]], lambda a, b, net: a == 2),
        ([{"sum": ["a", {"product": [-2, "b"]}]}, "==", 0], lambda a, b, net: a == 2 * b),
        (["net.depth", ">", "a"], lambda a, b, net: net.get("depth", 9) > a),
        (
            {"if": ["net", "==", "deep"], "then": ["b", "in", [3]]},
            lambda a, b, net: net["_name"] == "plain" or b == 3,
        ),
    ],
    ids=lambda value: "" if callable(value) else str(value),
)
def test_exactly_the_allowed_points_run(rule, holds):
    allowed = [values for values in itertools.product([1, 2, 4], [2, 3], NETS) if holds(*values)]
    ran = [(point["a"], point["b"], point["net"]) for point in points(rule)]
    assert sorted(ran, key=str) == sorted(allowed, key=str)


def test_the_optimum_on_a_constraints_edge_is_found_from_inside():
    space = {name: {"_type": "uniform", "_value": [0, 1]} for name in "xy"}
    tuner = Tuner(seed=0, constraints=[[{"sum": ["x", "y"]}, "<=", 0.6]])
    trials = Search(space, lambda point: [point["x"] * point["y"]], tuner).run(trials=25).trials
    assert all(sum(trial.point.values()) <= 0.6 + 1e-9 for trial in trials)
    assert max(trial.final for trial in trials) > 0.085


def test_a_rule_outlives_an_option_that_it_names():
    tuner = Tuner(seed=0, constraints=[["kind", "not in", ["x", "y"]], ["a", ">", 1]])
    search = Search({"kind": choice(*"xyz"), "a": choice(1, 2)}, lambda _: [0], tuner)
    search.dispatcher.handle_update_search_space({"kind": choice(*"yzw")})
    assert sorted(point["kind"] for point in search.run().points) == ["w", "z"]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (["a", "=>", "b"], "unknown comparison '=>'"),
        (["aa", "<", "b"], "no parameter 'aa'; did you mean 'a'"),
        (["a", "<", "__import__('os').getpid()"], "no parameter"),
        (["net", "<", 2], "net is not always a number"),
        (["net", "==", "deap"], "no option 'deap'; did you mean 'deep'"),
        (["a", "in", 2], "needs a list"),
        ({"if": ["a", "<", 2]}, "`if` and `then`"),
        ([{"max": ["a"]}, "<", 2], "is no parameter, number"),
    ],
)
def test_a_wrong_rule_is_refused(rule, message):
    with pytest.raises(InputError, match=message):
        points(rule)


WORDS = st.sampled_from(["a", "net", "net.depth", "deep", "", 0, 2, 1e308, 10**400, None, True])
TERMS = st.recursive(
    WORDS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["sum", "product"]), st.lists(inner, max_size=3) | inner)
    ),
    max_leaves=4,
)
RULES = st.tuples(TERMS, st.sampled_from(COMPARISONS) | TERMS, TERMS).map(list)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(RULES | st.fixed_dictionaries({"if": RULES, "then": RULES}))
def test_any_rule_is_either_refused_or_answers_for_every_point(rule):
    try:
        holds = read_rule(rule, UnitCube(SPACE), strict=True)
    except InputError:
        return
    assert all(holds({"a": 4, "b": 2, "net": net}) in (True, False) for net in NETS)

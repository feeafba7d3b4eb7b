"""Values that follow another, parameters under one option, and several points to try first."""

import contextlib
import json
import shlex
from pathlib import Path

import nni
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialyard.core.errors import InputError
from trialyard.core.space import contains
from trialyard.engine.config.algorithms import check_space
from trialyard.engine.config.files import Findings
from trialyard.results.experiment import open_experiment
from trialyard.search import Tuner
from trialyard.sweep.command import Command
from trialyard.sweep.distributions import space_of, starting_points
from trialyard.sweep.functions.space import read_space
from trialyard.ui.forms import parameters_from


def checked(line):
    """Returns the command, its space and its first points, after all that a sweep checks."""
    command = Command(["echo", *shlex.split(line)])
    command.check()
    space = space_of(command.parameters)
    return command, space, starting_points(command.parameters, space)


def filled(line, **values):
    return shlex.join(checked(line)[0].filled(values, Path("dir"), 0)[1:])


@pytest.mark.parametrize(
    ("follower", "text"),
    [
        ("{n}", "250"),
        ("{n}*2", "500"),
        ("{n}//20", "12"),
        ("{n}/10", "25.0"),
        ("{n} * 1e-4", "0.025"),
        ("{lr}/3", "0.1"),
        ("{v}", "3.10"),
        ("\\{n}", "'{n}'"),
        ("run-{n}", "'run-{n}'"),
        ("\\{n}+1", "'{n}+1'"),
        ("{n}-{lr}", "'{n}-{lr}'"),
        ("{epoch}+1", "'{epoch}+1'"),
    ],
)
def test_a_value_follows_another(follower, text):
    line = f"--x '{follower}' --n 'int(1,999)' lr='uniform(0,1)' --v='choice(3.9,3.10)'"
    assert filled(line, n=250, lr=0.3, v=3.1) == f"--x {text} --n 250 lr=0.3 --v=3.10"


@pytest.mark.parametrize(
    ("rest", "active", "inactive"),
    [
        ("--m 'int(1,9) if o=a' --z", "--m 5 --z", "--z"),
        ("--m 'int(1,9) if o=a' data", "--m 5 data", "data"),
        ("--z --m='int(1,9) if o!=b'", "--z --m=5", "--z"),
        ("--z 'm=int(1,9) if o == a'", "--z m=5", "--z"),
        ("--m 'int(1,9) if o=a' --k '{m}*2' j={m}", "--m 5 --k 10 j=5", ""),
        ("--m 'int(1,9) if o=a' '{o}'", "--m 5 a", "--m b"),
    ],
)
def test_an_inactive_value_is_left_out_with_its_flag(rest, active, inactive):
    line = f"--o='choice(a,b)' {rest}"
    assert filled(line, o="a", m=5) == f"--o=a {active}"
    assert filled(line, o="b") == f"--o=b {inactive}".strip()


def test_an_inactive_switch_leaves_the_flag_before_it():
    line = "--o='choice(a,b)' --amp 'choice(--nesterov,) if o=a'"
    assert filled(line, o="a", nesterov="--nesterov") == "--o=a --amp --nesterov"
    assert filled(line, o="b") == "--o=b --amp"


def test_a_condition_lists_its_values_and_comes_after_its_parameter():
    line = "--c 'int(1,2) if b>=3' --b 'int(1,4) if a=3.10,x' --a 'choice(3.9,3.10,x)'"
    _, space, _ = checked(line)
    conditions = [(name, spec.get("_if")) for name, spec in space.items()]
    assert conditions == [("a", None), ("b", {"a": [3.1, "x"]}), ("c", {"b": [3, 4]})]
    assert contains(space, {"a": 3.9})
    assert contains(space, {"a": "x", "b": 2})
    assert not contains(space, {"a": "x", "b": 3})
    assert parameters_from({"a": "3.9", "b": "4", "c": "1"}, space) == {"a": 3.9}


def test_a_condition_tells_options_of_different_types_apart():
    typed = {"1": 1, "'1'": "1", "1.0": 1.0, "true": True, "'true'": "true", "None": None}
    for text, value in typed.items():
        space = read_space({"a": list(typed.values()), "b": f"int(1,2) if a={text}"})
        assert json.dumps(space.specs["b"]["_if"]) == json.dumps({"a": [value]})


@pytest.mark.parametrize("text", ["{n}+1", "{n}-1", "2*{n}", "{n}*{n}", "{n}**2", "{n}/2 if n>1"])
def test_a_formula_that_is_no_follower_is_not_passed_on_as_text(text):
    with pytest.raises(InputError, match="a follower is"):
        checked(f"--n 'int(1,9)' --d '{text}'")
    with pytest.raises(InputError, match="a follower is"):
        read_space({"n": "int(1,9)", "d": text})
    assert read_space({"n": "int(1,9)", "d": [text]}).values({"d": text}) == {"d": text}


def test_an_if_within_an_option_is_text():
    _, space, _ = checked("""--x 'choice("f(a) if b=c", d)'""")
    assert space == {"x": {"_type": "choice", "_value": ["f(a) if b=c", "d"]}}


@pytest.mark.parametrize(
    ("line", "points"),
    [
        (
            "--a 'int(1,9,start=[2,3])' --b 'choice(x,y,start=[y,x])' --c 'int(1,9,start=7)'",
            [{"a": 2, "b": "y", "c": 7}, {"a": 3, "b": "x", "c": 7}],
        ),
        ("--a 'choice([1,2],[3],start=[1,2])'", [{"a": "[1,2]"}]),
        ("--a 'choice([1,2],[3],start=[[3],[1,2]])'", [{"a": "[3]"}, {"a": "[1,2]"}]),
        ("--o 'choice(a,b)' --m 'int(1,9,start=4) if o=b'", [{"o": "b", "m": 4}]),
        (
            "--o 'choice(a,b,start=[a,b])' --m 'int(1,9,start=4) if o=b'",
            [{"o": "a"}, {"o": "b", "m": 4}],
        ),
    ],
)
def test_several_points_come_first(line, points):
    assert checked(line)[2] == points


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-iters 'int(1,9)' --d '{max_iters}'", "did you mean 'max-iters'"),
        ("--o 'choice(a,b)' --d '{o}*2'", "o is not always a number"),
        ("--n 'int(1,9)' --d '{n}/0'", "divides by zero"),
        ("--opt 'choice(sgd,adam)' --m 'int(1,9) if opt=SGDD'", "did you mean 'sgd'"),
        ("--opt 'choice(sgd,adam)' --m 'int(1,9) if optt=sgd'", "did you mean 'opt'"),
        ("--opt 'choice(sgd,adam)' --m 'int(1,9) if opt>1'", "compares only numbers"),
        ("--opt 'choice(sgd,adam)' --m 'int(1,9) if sgd'", "write its condition as in"),
        ("--x 'uniform(0,1)' --m 'int(1,9) if x>0.5'", "must be a plain choice"),
        ("--x 'int(1,3)' --m 'int(1,9) if x>3'", "no value of x meets that"),
        ("--a 'int(1,3) if b=1' --b 'int(1,3) if a=1'", "form a circle"),
        ("--a 'int(1,9,start=[1,2])' --b 'int(1,9,start=[1,2,3])'", "2 for a, 3 for b"),
        ("--a 'int(1,9,start=[1,10])'", "start=10 is outside"),
        ("--o 'choice(a,b,start=a)' --m 'int(1,9,start=4) if o=b'", "would never run"),
    ],
)
def test_a_mistake_is_named(line, message):
    with pytest.raises(InputError, match=message):
        checked(line)


@given(st.text("ab12.,=<>! ()[]'if", max_size=12))
def test_any_condition_is_read_or_gets_a_message(text):
    command = ["echo", "--a=int(1,3)", f"--b=choice(a,1) if {text}"]
    try:
        assert space_of(Command(command).parameters)["b"]["_if"]["a"]
    except InputError as error:
        assert str(error)  # noqa: PT017


def test_a_function_gets_followers_and_only_active_parameters():
    space = read_space(
        {
            "decay": "{train.iters}//4",
            "train": {"iters": "int(8,99)"},
            "kind": [list, dict],
            "same": "{kind}",
            "opt": {"beta": "uniform(0,1) if kind=dict", "half": "{opt.beta}/2"},
            "text": ["{kind}"],
        }
    )
    stored = {name: spec["_value"][0] for name, spec in space.specs.items()}
    always = {"decay": 2, "train": {"iters": 8}, "text": "{kind}"}
    got = space.values(stored | {"kind": "dict", "opt.beta": 0.5})
    assert got == always | {"kind": dict, "same": dict, "opt": {"beta": 0.5, "half": 0.25}}
    del stored["opt.beta"]
    assert space.values(stored) == always | {"kind": list, "same": list, "opt": {}}

    space.add_start({"train": {"iters": 9}, "opt": {"beta": 0.1}}, "start[0]")
    space.add_start({"kind": list}, "start[1]")
    assert json.dumps(space.starts, sort_keys=True) == (
        '[{"kind": "dict", "opt.beta": 0.1, "train.iters": 9}, {"kind": "list"}]'
    )
    with pytest.raises(InputError, match="does not meet its condition"):
        space.add_start({"kind": list, "opt.beta": 0.1}, "start[2]")
    with pytest.raises(InputError, match=r"train\.iters=7 is outside"):
        space.add_start({"train": {"iters": 7}}, "start[2]")


@pytest.mark.parametrize(
    ("tuner", "condition", "message"),
    [
        ({"name": "TPE"}, {"a": [1]}, "TPE ignores _if"),
        ({}, {"c": [1]}, "comes before it"),
        ({}, {"a": 1}, "comes before it"),
        ({}, {"a": [3]}, "a is never 3"),
    ],
)
def test_a_condition_in_a_config_is_checked(tuner, condition, message):
    spec, findings = {"_type": "choice", "_value": [1, 2]}, Findings("space")
    check_space({"a": spec, "b": spec | {"_if": condition}, "c": spec}, tuner, findings)
    with pytest.raises(InputError, match=message):
        findings.raise_errors()


def test_the_tuner_tries_each_active_point_once():
    line = "--c 'int(1,2) if b>=3' --b 'int(2,3) if a=x' --a 'choice(x,y)'"
    tuner, points = Tuner(seed=0), []
    tuner.update_search_space(checked(line)[1])
    with contextlib.suppress(nni.NoMoreTrialError):
        for number in range(9):
            points.append(tuner.generate_parameters(number))
            tuner.receive_trial_result(number, points[-1], number)
    assert sorted(tuple(point.values()) for point in points) == [
        *(("x", 2), ("x", 3, 1), ("x", 3, 2), ("y",))
    ]


def test_a_sweep_runs_and_stores_what_its_relations_say(lab):
    script = """
        import argparse

        parser = argparse.ArgumentParser()
        for name in ("iters", "decay", "momentum"):
            parser.add_argument(f"--{name}", type=int, default=0)
        parser.add_argument("--opt")
        given = parser.parse_args()
        print(f"score={given.decay + given.momentum}")
    """
    words = [
        *("--opt", "choice(adam,sgd,start=[sgd,adam])", "--iters", "choice(100,200,start=200)"),
        *("--momentum", "int(1,2,start=2) if opt=sgd", "--decay", "{iters}//10"),
    ]
    command = ["python", lab.write("train.py", script), *words]
    output = lab.run("trialyard", "sweep", "--maximize", "score", "--", *command).stdout
    trials = open_experiment(lab.home / "nni-experiments/_latest").trials
    assert [trial.score for trial in trials[:2]] == [22, 20]
    assert sorted(trial.score for trial in trials) == [10, 11, 12, 20, 21, 22]
    assert all(("momentum" in one.parameters) == (one.parameters["opt"] == "sgd") for one in trials)
    assert "--opt sgd --iters 200 --momentum 2 --decay 20" in output

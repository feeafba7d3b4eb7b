"""Distributions, and the command that they stand in."""

import argparse
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialyard.core.errors import InputError
from trialyard.search import Tuner
from trialyard.sweep.command import Command
from trialyard.sweep.distributions import KINDS, parse


def drawn(text, count=12):
    tuner, values = Tuner(seed=0), []
    tuner.update_search_space({"x": parse(text).spec})
    for number in range(count):
        try:
            values.append(tuner.generate_parameters(number)["x"])
        except Exception as error:
            if type(error).__name__ != "NoMoreTrialError":
                raise
    return values


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("int(1,4)", [1, 2, 3, 4]),
        ("int(1, 9, step=4)", [1, 5, 9]),
        ("int(16,70,step=16)", [16, 32, 48, 64]),
        ("logint(1,3)", [1, 2, 3]),
        ("uniform(0.1,0.4,step=0.1)", [0.1, 0.2, 0.3, 0.4]),
        ("uniform(0.05,0.3,step=0.1)", [0.05, 0.15, 0.25]),
        ("int(7,7)", [7]),
    ],
)
def test_a_grid_holds_both_bounds_and_counts_from_the_lower(text, values):
    assert list(map(repr, sorted(drawn(text)))) == list(map(repr, values))


@given(st.sampled_from(["int", "logint"]), st.integers(1, 500), st.integers(0, 500))
def test_whole_numbers_stay_whole_and_within_their_bounds(kind, low, width):
    values = drawn(f"{kind}({low},{low + width})", count=3)
    assert all(type(value) is int and low <= value <= low + width for value in values)
    assert values


@given(st.sampled_from(KINDS), st.text("0123456789.,-e ()[]'\"=_starp", max_size=24))
def test_any_text_is_a_distribution_or_gets_a_message(kind, inside):
    try:
        assert parse(f"{kind}({inside})").spec["_value"]
    except InputError as error:
        assert str(error)  # noqa: PT017


def test_options_have_their_type_and_reach_the_command_as_typed():
    parameter = parse("choice(1, 1e-3, 3.1, 3.10, True, none, 'a,b', [64, 64], it's, start=3.10)")
    options = parameter.spec["_value"]
    assert options == [1, 0.001, 3.1, "3.10", True, None, "a,b", "[64, 64]", "it's"]
    texts = ["1", "1e-3", "3.1", "3.10", "True", "none", "a,b", "[64, 64]", "it's"]
    assert list(map(parameter.text_of, options)) == texts
    assert parameter.start == ["3.10"]


def test_each_way_to_give_a_value():
    words = (
        "python t.py --lr uniform(0,1) --wd=uniform(0,1) +model.depth=int(1,3) --fast "
        r"choice(--amp,) --sizes int(1,9) int(1,9) --net \mlp(1,2) --out {trial_dir}/{seed}"
    )
    command = Command(words.split())
    values = {"lr": 0.5, "wd": 1e-5, "model.depth": 2, "amp": "", "sizes": 3, "sizes_10": 4}
    assert list(command.parameters) == list(values)
    expected = "python t.py --lr 0.5 --wd=1e-05 +model.depth=2 --fast --sizes 3 4 --net mlp(1,2)"
    assert command.filled(values, Path("/a b"), 7) == [*expected.split(), "--out", "/a b/7"]
    assert "--amp" in command.filled(values | {"amp": "--amp"}, Path(), 0)


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ("logunifrom(1,2)", "did you mean 'loguniform'"),
        ("normal(0,1)", "unknown distribution 'normal'"),
        ("uniform(2,1)", r"reversed; write uniform\(1,2\)"),
        ("loguniform(0,1)", "above 0"),
        ("uniform(0,1", "closing parenthesis"),
        ("uniform(0)", "two bounds"),
        ("uniform(0,__import__('os'))", "is no number"),
        ("uniform(0,1,start=2)", "outside the bounds"),
        ("int(0,9,step=3,start=4)", "multiple of 3"),
        ("int(0.5,3)", "no whole number"),
        ("int(0,3,step=0)", "above 0"),
        ("choice()", "needs options"),
        ("choice(a,b,start=c)", "none of its options"),
    ],
)
def test_a_bad_distribution_is_named_with_its_flag(value, problem):
    with pytest.raises(InputError, match=problem) as caught:
        Command(["python", "t.py", "--lr", value])
    assert str(caught.value).startswith(f"--lr {value}: ")


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (["svm-train", "-c", "loguniform(1,9)"], ["c"]),
        (["train.py", "-c", "int(1,9)", "--title", "ResNet (small)"], ["c"]),
        (["python", "-u", "-c", "print(1)", "--x", "int (1,9)"], ["x"]),
        (["t.py", "--set=lr=uniform(0,1)", "sizes[0]=int(1,9)", "b=[1,2]"], ["lr", "sizes[0]"]),
    ],
)
def test_which_arguments_are_tuned(words, names):
    command = Command(words)
    assert list(command.parameters) == names


@pytest.mark.parametrize(
    "words",
    [
        ["echo", "x=int(1,2)", "sizes=[int(1,4),8]"],
        ["sh", "-c", "python t.py --lr uniform(0,1)"],
        ["echo", "x=int(1,2)", '{"opt": {"lr": "loguniform(1e-4, 1)"}}'],
        ["echo", "choice(none,uniform(0,1))"],
    ],
)
def test_a_distribution_that_would_stay_text_is_refused(words):
    with pytest.raises(InputError, match=r"(is not tuned|would not be searched).*of its own"):
        Command(words).check()


def test_text_that_looks_like_a_distribution_can_be_passed():
    words = ["echo", "choice('int(1,2)',b)", r"sizes=[\int(1,4),8]", "{print int($1,2)}"]
    (command := Command(words)).check()
    filled = command.filled({"arg1": "int(1,2)"}, Path(), 0)
    assert filled[1:] == ["int(1,2)", "sizes=[int(1,4),8]", "{print int($1,2)}"]


@given(st.floats(-1, 1))
def test_argparse_reads_any_value(value):
    parser = argparse.ArgumentParser()
    parser.add_argument("--x", type=float)
    assert parser.parse_args(["--x", parse("uniform(-1,1)").text_of(value)]).x == value


def test_a_module_gives_the_search_its_name():
    assert Command(["python", "-m", "lab.train", "int(1,2)"]).name == "lab.train"


@pytest.mark.parametrize(
    ("output", "remedy"),
    [
        ("--output_dir /scratch/runs", "Give --output_dir the value '{trial_dir}'"),
        ("log_dir=../logs", "Give log_dir the value '{trial_dir}'"),
        ("--save ~/elsewhere/best.pt", "Give --save the value '{trial_dir}/best.pt'"),
    ],
)
def test_an_output_outside_the_working_folder_is_refused(output, remedy, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    words = f"echo int(1,2) --out runs --save-dir=/scratch/{{seed}} --data /data -o {tmp_path}/a"
    Command(words.split()).check()
    with pytest.raises(InputError) as caught:
        Command([*words.split(), *output.split()]).check()
    assert remedy in str(caught.value)

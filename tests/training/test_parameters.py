from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field

from trialyard.core.errors import InputError
from trialyard.training import Settings, resolve


class Params(Settings):
    features: int = Field(512, ge=1)
    depth: Literal[50, 101] = 50
    network: str | dict = "cnn"
    momentum: float = 0.9
    optimizer: str = "adam"


def test_flags_beat_defaults_and_the_tuner_beats_flags():
    params = resolve(Params, {"lr": 0.5}, ["--lr", "0.1", "--batch-size=7", "--compile"])
    assert (params.lr, params.batch_size, params.compile, params.momentum) == (0.5, 7, True, 0.9)


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("features", 512.0, 512),
        ("features", "512.0", 512),
        ("features", "1e3", 1000),
        ("lr", "1e-3", 0.001),
        ("lr", " .5", 0.5),
        ("lr", 1, 1.0),
        ("depth", "101", 101),
        ("depth", 101.0, 101),
        ("optimizer", "AdamW", "adamw"),
        ("compile", "False", False),
        ("network", '{"_name": "mlp"}', {"_name": "mlp"}),
    ],
)
def test_values_are_read_as_meant(name, typed, meant):
    for params in (resolve(Params, {name: typed}, []), resolve(Params, {}, [f"--{name}={typed}"])):
        value = getattr(params, name)
        assert (value, type(value)) == (meant, type(meant))


@pytest.mark.parametrize(
    ("tuned", "argv", "message"),
    [
        ({"featurs": 1}, [], "unknown parameter 'featurs'; did you mean 'features'?"),
        ({}, ["--epoch", "1"], "unknown flag '--epoch'; did you mean '--epochs'?"),
        ({}, ["--lr"], "--lr: expected one argument"),
        ({"features": 1.5}, [], "features must be a whole number, at least 1, got 1.5"),
        ({"features": True}, [], "features must be a whole number"),
        ({"momentum": 2}, [], "momentum must be a number, at least 0 and at most 1, got 2"),
        ({"optimizer": "x"}, [], "optimizer must be one of sgd, adam, adamw, got 'x'"),
        ({"lr": "nan", "depth": 34}, [], "got 'nan'; depth must be one of 50, 101, got 34"),
        ({"dataset": "/tmp"}, [], "a folder can only be given as --dataset"),
        ({"output": "here"}, [], "can only be given as --output"),
        ({"lr": 0.1}, ["--output", "here"], "all trials share one folder"),
    ],
)
def test_a_wrong_parameter_is_named_with_what_is_allowed(tuned, argv, message):
    with pytest.raises(InputError) as error:
        resolve(Params, tuned, argv)
    assert message in str(error.value)


@pytest.mark.parametrize("folder", ["My Photos", "2024", "true"])
def test_a_flag_may_name_a_folder(folder):
    params = resolve(Params, {}, ["--dataset", folder, "--output", folder])
    assert params.dataset == str(params.output) == folder


def test_help_shows_ranges_and_the_scripts_defaults(capsys):
    with pytest.raises(SystemExit, match="0"):
        resolve(Params, {}, ["--help"])
    assert "at most 1 (default: 0.9)" in " ".join(capsys.readouterr().out.split())


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=3,
)


@given(st.sampled_from(list(Params.model_fields)) | st.text(), JSON)
def test_whatever_a_tuner_sends_is_read_or_refused_in_one_line(name, value):
    try:
        resolve(Params, {name: value}, [])
    except InputError as error:
        message = str(error)
    else:
        return
    assert len(message.splitlines()) == 1


@given(st.floats(min_value=1e-30, max_value=1e6), st.integers(1, 2**40))
def test_printed_numbers_read_back_exactly(lr, features):
    params = resolve(Params, {}, ["--lr", repr(lr), "--features", repr(float(features))])
    assert (params.lr, params.features) == (lr, features)

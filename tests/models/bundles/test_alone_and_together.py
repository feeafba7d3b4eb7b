"""A network's input means the same alone and in any batch."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from trialyard import load_model, save_model
from trialyard.core.errors import InputError
from trialyard.data.sheets.dialect import Dialect


@pytest.fixture(scope="module")
def models(tmp_path_factory, digits_bundle):
    """`pixels` and `numbers` predict their first input, as the network gets it."""

    def first_input(inputs, **options):
        layer = nn.Linear(inputs, 1, bias=False)
        nn.init.eye_(layer.weight)
        folder = tmp_path_factory.mktemp("first") / "bundle"
        return load_model(save_model(layer, folder, task="regression", **options))

    return {
        "pixels": first_input(64, mean=[0.0], std=[1.0]),
        "numbers": first_input(2, example=torch.full((2, 2), 5.0)),
        "digits": load_model(digits_bundle),
    }


def images(*brightest, dtype=float):
    return np.outer(brightest, np.arange(64) % 2 == 0).astype(dtype)


def outputs(model, inputs):
    try:
        return (model.predict_proba if model.classes else model.predict)(inputs)
    except InputError:
        return None


def check_batch(model, rows, as_input):
    alone = [outputs(model, as_input(rows[at : at + 1])) for at in range(len(rows))]
    if (together := outputs(model, as_input(rows))) is not None:
        assert all(one is not None for one in alone)
        np.testing.assert_allclose(together, np.concatenate(alone), atol=1e-5)


@pytest.mark.parametrize("name", ["pixels", "digits"])
@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([0, 0.5, 1, 2, 16, 17, 255]), min_size=2, max_size=3),
    st.sampled_from(["uint8", "int64", "float32", "bool"]),
    st.sampled_from([np.asarray, np.ndarray.tolist, pd.DataFrame]),
)
def test_other_images_never_change_a_prediction(models, name, brightest, dtype, as_input):
    check_batch(models[name], images(*brightest, dtype=dtype), as_input)


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (images(0, 1, 255, dtype="uint8"), [0, 1 / 255, 1]),
        (images(0, 2, 255, dtype="int64"), [0, 2 / 255, 1]),
        (images(0, 0.5, 1), [0, 0.5, 1]),
        (images(0, 51, 255), [0, 0.2, 1]),
        (images(0, 1, dtype=bool), [0, 1]),
        (pd.DataFrame(images(0, 51, 255)), [0, 0.2, 1]),
    ],
)
def test_the_scale_of_pixels(models, inputs, expected):
    assert models["pixels"].predict(inputs).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("pixels", images(1, dtype="int64"), "input 1 has only the pixels 0 and 1"),
        ("pixels", pd.DataFrame(images(255, 1)), "input 2 has only the pixels 0 and 1"),
        ("pixels", images(255, 0.5), "input 2 fit 0..1, and those of input 1 need 0..255"),
        ("digits", images(16, 200, dtype="uint8"), "input 1 fit 0..16"),
        ("pixels", images(5, 256), "input 2 run from 0 to 256"),
    ],
)
def test_a_doubtful_scale_is_refused(models, name, inputs, message):
    with pytest.raises(InputError, match=message):
        models[name].predict(inputs)


CELLS = ["1.234", "1,234", "2,5", "2.5", "3%", "60", "900K", "5m", "$1,234", "yes", "14:30"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(CELLS), min_size=2, max_size=3))
def test_other_cells_never_change_a_prediction(models, cells):
    check_batch(models["numbers"], cells, lambda some: pd.DataFrame({"a": some, "b": 0}))


def test_a_doubtful_decimal_mark_needs_the_flag(models, monkeypatch):
    (path := Path("rows.csv")).write_text("a;b\n1.234;0\n2,5;0\n")
    with pytest.raises(InputError, match=r"row 2, column 'a': '1.234'.*--decimal"):
        models["numbers"].predict(path)
    monkeypatch.setattr(models["numbers"], "dialect", Dialect(decimal="comma"))
    assert models["numbers"].predict(path).tolist() == [1234, 2.5]


class Branching(nn.Linear):
    def forward(self, inputs):
        outputs = super().forward(inputs)
        return -outputs if inputs.max() > 100 else outputs


def test_onnx_does_not_fix_the_branch_that_the_example_took():
    folder = save_model(Branching(2, 3), "bundle", example=torch.randn(3, 2))
    with pytest.raises(InputError, match="branches on its input's values"):
        load_model(folder, onnx=True)

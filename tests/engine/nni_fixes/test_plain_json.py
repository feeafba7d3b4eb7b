"""The short way through `nni.dump` and `nni.load` gives what NNI's own does."""

import datetime
from pathlib import Path

import nni
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

KEYS = st.text() | st.sampled_from(["__", "__own__", "default"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
OBJECTS = st.sampled_from([np.int64(3), np.float64(0.5), 2j, Path("a"), datetime.date(2020, 1, 2)])
VALUES = st.recursive(
    LEAVES | OBJECTS,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(KEYS, inner),
)


@pytest.mark.filterwarnings("ignore:json-tricks. numpy scalar")
@given(VALUES)
def test_any_value_is_written_and_read_as_with_the_hooks(value):
    text = nni.dump(value)
    assert text == nni.dump(value, use_trace=True)  # an option takes the long way
    assert repr(nni.load(text)) == repr(nni.load(text, ignore_comments=False))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('{"a": 1} // a comment', {"a": 1}),
        ('[{"__set__": [1]}]', [{1}]),
        ('{"\\u005f_set__": [1]}', {1}),
    ],
)
def test_comments_and_encoded_objects_are_still_read(text, value):
    assert nni.load(text) == value

"""A search goes on under its name just if its code is the same, also in a new process."""

import json

import pytest

from trialyard.results.code import Revision

SCRIPT = """
    import dataclasses, enum, functools, json, pathlib
    import numpy as np, pandas as pd
    from sklearn.linear_model import Ridge
    from trialyard.sweep.code import code_of
    from trialyard.sweep.functions.space import read_space

    class Mode(enum.Enum):
        FAST = 1

    @dataclasses.dataclass(frozen=True)
    class Settings:
        epochs: int = 3
        tags: frozenset = frozenset({"a", "b", "c"})
        sizes: list = dataclasses.field(default_factory=list)

    class Net:
        width = 16

    OUT = pathlib.Path("/models/best.pt")
    FRAME = pd.DataFrame({"x": [1.5, None], "word": ["a", None], "day": pd.to_datetime([0, 9])})
    FRAME["kind"] = FRAME.word.astype("category")

    @functools.cache
    def load():
        return FRAME.set_index("word"), np.arange(6).reshape(2, 3).T

    def make(settings, model):
        def objective(params, mode=Mode.FAST):
            from parts import late
            return load(), settings, model, OUT, late.SCALE
        return objective

    space = read_space({"net": [Net, Ridge]})
    function = functools.partial(make(Settings(), Ridge(2.0)))
    print(json.dumps(code_of(function, space.objects)[0]))
"""
EDITS = {
    "epochs: int = 3": "epochs: int = 4",
    "FAST = 1": "FAST = 2",
    "[1.5, None]": "[1.25, None]",
    "Ridge(2.0)": "Ridge(3.0)",
    "width = 16": "width = 32",
}


@pytest.mark.slow
def test_only_a_change_of_the_code_or_its_data_makes_another_revision(lab):
    def revision(script):
        printed = lab.run("python", lab.write("search.py", script)).stdout
        return Revision(*json.loads(printed))

    lab.write("parts/late.py", "SCALE = 1")
    first = revision(SCRIPT)
    assert "/models/best.pt" in first.places
    moved = SCRIPT.replace("class Net:", "# A comment.\n    class Net:")
    assert first.agrees_with(revision(moved.replace("[Net, Ridge]", "[Net, Ridge, Mode]")))
    for old, new in EDITS.items():
        assert not first.agrees_with(revision(SCRIPT.replace(old, new))), new
    lab.write("parts/late.py", "SCALE = 2")
    assert not first.agrees_with(revision(SCRIPT))

import numpy as np
import pandas as pd
import pytest

from trialyard.tables.options import Options
from trialyard.tables.prepare.dataset import read_dataset
from trialyard.tables.prepare.writing import prepare


@pytest.fixture
def read(tmp_path):
    """`read_dataset` of a frame, and of a `test` frame, through files."""

    def read(frame, budget=np.inf, test=None, **options):
        pd.DataFrame(frame).to_csv(tmp_path / "table.csv", index=False)
        if test is not None:
            options["test"] = str(tmp_path / "later.csv")
            pd.DataFrame(test).to_csv(options["test"], index=False)
        return read_dataset(tmp_path / "table.csv", Options(**options), budget)

    return read


@pytest.fixture
def plan_of(tmp_path):
    def plan_of(frame, budget=np.inf, **options):
        pd.DataFrame(frame).to_csv(tmp_path / "table.csv", index=False)
        return prepare(tmp_path / "table.csv", tmp_path / "prepared", Options(**options), budget)

    return plan_of

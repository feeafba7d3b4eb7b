import numpy as np
import pandas as pd
import pytest

from trialyard.tables.dataset import read_dataset
from trialyard.tables.options import Options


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

"""Models of an amount's logarithm."""

import numpy as np
import pandas as pd
import pytest

from tables.fits import model_of


@pytest.mark.parametrize("options", [{"split": "random"}, {"time": "day"}])
def test_a_growth_by_factors_is_linear_in_logs(plan_of, tmp_path, options):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"day": np.arange(330) + 0.5, "x": rng.normal(size=330).round(3)})
    frame["y"] = np.expm1(5 + frame["day"] / 100 + frame["x"] + rng.normal(0, 0.01, 330))
    plan_of(frame[:300], 1, metric="rmsle", **options)
    model = model_of(tmp_path, "linear")
    np.testing.assert_allclose(model.predict(frame[300:]), frame["y"][300:], rtol=0.08)
    assert model.manifest["scores"]["validation"]["r2"] > 0.99

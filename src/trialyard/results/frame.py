"""Results for notebooks."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trialyard.results.experiment import Experiment, open_experiment
from trialyard.results.formats import columns_of, mark_columns

if TYPE_CHECKING:
    import pandas as pd


def load_results(exp: str | Path | None = None) -> "pd.DataFrame":
    """An experiment's trials, best first, with a column for each parameter and metric.

    `exp` is a name, an id or a folder, by default the latest experiment. The frame's `attrs` hold
    the experiment's `id`, `name` and `direction`.
    """
    experiment = open_experiment(exp)
    if experiment.moved:
        warnings.warn(experiment.notes()[0], stacklevel=2)
    return as_frame(experiment)


def as_frame(experiment: Experiment) -> "pd.DataFrame":
    import pandas as pd  # which the other formats do without

    with pd.option_context("mode.string_storage", "python"):  # Arrow's takes only valid Unicode
        trials = experiment.listed()
        frame = pd.DataFrame(columns_of(trials, _typed, mark_columns(experiment, trials)))
        frame = frame.astype({"number": int, "score": float, "seconds": float})
    direction = experiment.objective.direction.value
    frame.attrs = {"id": experiment.id, "name": experiment.name, "direction": direction}
    return frame


def _typed(values: list[Any]) -> Any:
    """pandas turns integers into floats if a float or a gap stands beside them."""
    import pandas as pd

    kinds = set(map(type, values))
    if int not in kinds or kinds == {int}:
        return values
    fits = all(value is None or (type(value) is int and abs(value) < 2**63) for value in values)
    return pd.Series(values, dtype="Int64" if fits else object)

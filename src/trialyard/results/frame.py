"""Results for notebooks."""

import warnings
from pathlib import Path

import pandas as pd

from trialyard.results.experiment import Experiment, open_experiment
from trialyard.results.formats import columns_of


def load_results(exp: str | Path | None = None) -> pd.DataFrame:
    """An experiment's trials, best first, with a column for each parameter and metric.

    `exp` is a name, an id or a folder, by default the latest experiment. The frame's `attrs` hold
    the experiment's `id`, `name` and `direction`.
    """
    experiment = open_experiment(exp)
    if experiment.moved:
        warnings.warn(experiment.notes()[0], stacklevel=2)
    return as_frame(experiment)


def as_frame(experiment: Experiment) -> pd.DataFrame:
    with pd.option_context("mode.string_storage", "python"):  # Arrow's takes only valid Unicode
        frame = pd.DataFrame(columns_of(experiment.listed()))
        frame = frame.astype({"number": int, "score": float, "seconds": float})
    direction = experiment.objective.direction.value
    frame.attrs = {"id": experiment.id, "name": experiment.name, "direction": direction}
    return frame

"""Encodes a table whose splits go forward in time.

Each model gets an encoder and a trend of its own training rows. Its later rows then pass through
just what new rows will pass through in the model that is exported.
"""

from pathlib import Path

import numpy as np

from trialyard.core.files import atomic_write
from trialyard.tables import trends
from trialyard.tables.dataset import Dataset
from trialyard.tables.encoder import Encoder, fit_encoder
from trialyard.tables.features import Features
from trialyard.tables.leaks import follows_time
from trialyard.tables.prepared import fold_folder, write_arrays, write_features
from trialyard.tables.trends import Clock, Timed

MOST_ROWS, MOST_INPUTS = 5_000, 300  # that a trend is fitted on


def write_periods(folder: Path, dataset: Dataset, seed: int) -> tuple[Encoder, bool]:
    """Write a folder for each model. Return the last one's encoder, and whether trends go on."""
    columns, pairs = dataset.schema.columns, dataset.splits.models
    clock = _clock(dataset)
    times = clock.times(columns, dataset.values) if clock else np.zeros(0)
    samples = []
    for fold, (train, held) in enumerate(pairs):
        rows, own = np.r_[train, held], fold_folder(folder, fold)
        values = [cells.iloc[rows].reset_index(drop=True) for cells in dataset.values]
        encoder, features = fit_encoder(columns, values, np.arange(len(train)), seed)
        own.mkdir(exist_ok=True)
        (own / trends.FILE).unlink(missing_ok=True)
        encoder.save(own)
        write_features(own, features)
        if clock:
            samples.append(_samples(dataset, times, features, rows, len(train)))
    penalty = clock and trends.choose_penalty(clock, samples[: len(dataset.splits.folds)])
    if not clock or not penalty:
        return encoder, False
    for fold, (pair, (sample, _)) in enumerate(zip(pairs, samples, strict=True)):
        trend, own = trends.fit_trend(clock, sample, penalty), fold_folder(folder, fold)
        write_arrays(own, {"trend": trend.at(times[np.concatenate(pair)])})
        with atomic_write(own / trends.FILE) as file:
            file.write(trend.model_dump_json().encode())
    return encoder, True


def _clock(dataset: Dataset) -> Clock | None:
    """None unless the target is an amount, and new rows will have their time among the features."""
    numeric = {column.name for column in dataset.schema.columns if column.has_numbers}
    if dataset.target.classes or not numeric >= {part.name for part in dataset.roles.time}:
        return None
    return Clock.fit(dataset.roles.time, dataset.times)


def _samples(
    dataset: Dataset, times: np.ndarray, features: Features, rows: np.ndarray, trained: int
) -> tuple[Timed, Timed]:
    """Sample the first `trained` of the `rows`, whose `features` these are, and the others."""
    timed = np.flatnonzero(~np.isnan(times[rows]))
    early, late = timed[timed < trained], timed[timed >= trained]
    early, late = early[:MOST_ROWS], late[:: 1 + len(late) // MOST_ROWS]  # training is shuffled
    inputs = [
        features[some].dense("plain")[:, :MOST_INPUTS].astype(float) for some in (early, late)
    ]
    is_clock = np.array([follows_time(one, times[rows[early]]) for one in inputs[0].T])
    train, later = (
        Timed(times[some], matrix, dataset.target.values[some], dataset.weights[some], is_clock)
        for some, matrix in zip((rows[early], rows[late]), inputs, strict=True)
    )
    return train, later

"""Small fits of one family on a prepared table."""

import numpy as np

from trialyard import load_model
from trialyard.tables import selection
from trialyard.tables.ensemble import calibrate_single
from trialyard.tables.families import family_of
from trialyard.tables.prepared import cross_validate, open_table
from trialyard.tables.selection import Selection, write_bundle

SMALL = {
    "boosted": {"trees": 60},
    "catboost": {"trees": 40, "learning_rate": 0.2, "depth": 3},
    "forest": {"trees": 15, "min_leaf": 2},
    "network": {"epochs": 15, "width": 32},
}


def fit(folder, name, seconds=np.inf, **settings):
    table = open_table(folder)
    family = family_of({"_name": name, **SMALL.get(name, {}), **settings})
    return table, cross_validate(family, table, seconds)


def validation_score(folder, name, **settings):
    table, fitted = fit(folder, name, **settings)
    return calibrate_single(table, fitted.outputs)[1].score()


def model_of(folder, name, **settings):
    table, fitted = fit(folder / "prepared", name, **settings)
    candidate = selection.save_candidate(folder / name, table, {"model": name}, fitted)
    write_bundle(
        folder / "model", table, Selection([candidate], *calibrate_single(table, fitted.outputs))
    )
    return load_model(folder / "model")

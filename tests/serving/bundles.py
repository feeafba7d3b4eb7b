"""The stored bundles that these tests use, and a quick way to a new one."""

from pathlib import Path

from trialyard.results.experiment import Experiment
from trialyard.tables.options import Options
from trialyard.tables.prepare.writing import prepare
from trialyard.tables.prepared import open_table
from trialyard.tables.selection import export_best

TESTS = Path(__file__).parents[1]
RELEASED, INPUTS = TESTS / "released/stored/bundles", TESTS / "released/stored/inputs"
ORDERS = TESTS / "tables/stored/version_2/bundle"  # of every family, for `tables.samples.orders`


def trained(folder, frame, **options):
    """Return the bundle of one quick fit."""
    frame.to_csv(folder / "train.csv", index=False)
    prepare(folder / "train.csv", folder / "prepared", Options(**options))
    experiment = Experiment("empty", folder, {}, [])
    export_best(open_table(folder / "prepared"), 0, experiment, folder / "model")
    return folder / "model"

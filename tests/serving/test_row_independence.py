"""Any row predicts the same alone and in any batch: from a file, from Python and over HTTP."""

import io

import numpy as np
import pandas as pd
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import Lab, free_port
from tables.samples import deliveries
from trialyard import load_model
from trialyard.results.experiment import Experiment
from trialyard.tables.options import Options
from trialyard.tables.prepare.writing import prepare
from trialyard.tables.prepared import open_table
from trialyard.tables.selection import export_best

SIM = 8944500000000000100
CELLS = {
    "Share": ["3%", "60%", "0.5 %", 0.25, None],
    "Mass": ["5 kg", "850.5 kg", "1,234 kg", 7, 12.5, None],
    "Price": ["12,345", "1.234", "2,5", "8.765,43", 900, None],
    "Views": ["5K", "0.5m", "1.2M", 3000, None],
    "Day": ["01/02/2024", "13/02/2024", "02.01.2024", "2024-02-01", None],
    "Hour": ["14:30", "2:05 am", 9, None],
    "Insured": ["yes", "N", "Y", True, 0, "perhaps", None],
    "Town": ["town 1", "TOWN 2", "town 17", "Atlantis", 5, None],
    "Sim": [SIM + 1, SIM + 2, str(SIM + 3), 7, None],
}
ROWS = st.fixed_dictionaries({name: st.sampled_from(cells) for name, cells in CELLS.items()})
ROWS = ROWS.filter(lambda row: any(cell is not None for cell in row.values()))  # or it is skipped


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A model, its address, and a lab that has it as `model`."""
    lab = Lab(tmp_path_factory.mktemp("rows"))
    frame, sims = deliveries(300), np.arange(300) % 12
    frame = frame.assign(Sim=SIM + sims, Cost=frame["Cost"] + sims % 5)
    frame.to_csv(lab.folder / "train.csv", index=False)
    options = Options(target="Cost", split="random")
    prepare(lab.folder / "train.csv", lab.folder / "prepared", options, 1)
    table = open_table(lab.folder / "prepared")
    export_best(table, 0, Experiment("empty", lab.folder, {}, []), lab.folder / "model")
    process = lab.spawn("trialyard", "serve", "model", "--port", free_port())
    address = process.stdout.readline().split()[1]
    yield load_model(lab.folder / "model"), f"{address}predict", lab
    lab.close()


def as_csv(rows):
    return pd.DataFrame(rows, dtype=object).to_csv(index=False)


def post(address, **options):
    response = requests.post(address, timeout=120, **options)
    assert response.ok, response.text
    return response.json()


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.lists(ROWS, min_size=2, max_size=4), st.sampled_from([1, 30]))
def test_a_row_predicts_the_same_alone_and_in_any_batch(served, rows, repeats):
    model, address, lab = served

    def from_a_file(some):
        (lab.folder / "new.csv").write_text(as_csv(some))
        return model.predict(lab.folder / "new.csv")

    def from_a_frame(some):
        return model.predict(pd.DataFrame(some, dtype=object))

    def from_json(some):
        return post(address, json=some)["predictions"]

    def from_a_body(some):
        return post(address, data=as_csv(some), headers={"Content-Type": "text/csv"})["predictions"]

    expected = [model.predict(row)[0] for row in rows]
    for predict in (model.predict, from_a_frame, from_a_file, from_json, from_a_body):
        np.testing.assert_allclose(predict(rows * repeats), expected * repeats, rtol=1e-5)
        np.testing.assert_allclose(predict(rows[:1]), expected[:1], rtol=1e-5)


def test_a_reply_has_the_notes_that_the_command_prints(served):
    _, address, lab = served
    rows = [{name: cells[0] for name, cells in CELLS.items()} | {"Price": "6 cents", "Town": None}]
    printed = lab.run("trialyard", "predict", "model", lab.write("noted.csv", as_csv(rows)))
    reply = post(address, json=rows)
    assert "The numbers in 'Price' are read without their unit, 'cents'." in reply["notes"]
    assert reply["notes"] == printed.stderr.splitlines()
    predicted = pd.read_csv(io.StringIO(printed.stdout))["prediction"]
    np.testing.assert_allclose(predicted, reply["predictions"], rtol=1e-5)

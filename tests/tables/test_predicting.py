"""What a table's bundle takes, what it says about new rows, and how it decides and explains."""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from harness import ROOT
from tables.samples import orders
from trialyard import load_model
from trialyard.core.errors import InputError
from trialyard.data.sheets.column import Column
from trialyard.data.sheets.dialect import Dialect
from trialyard.models.bundles.manifest import read_manifest, write_manifest
from trialyard.results.experiment import Experiment
from trialyard.serving.predictions import as_csv
from trialyard.tables.explain.drift import profile_columns
from trialyard.tables.explain.importance import ShapleyExplainer
from trialyard.tables.options import Options
from trialyard.tables.prepare.writing import prepare
from trialyard.tables.prepared import open_table
from trialyard.tables.selection import export_best

RELEASED = ROOT / "tests/released/stored"


def loans(rows, seed):
    """Only the debt and the region decide."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "id": [f"{number:05}" for number in range(rows)],
            "debt": rng.normal(50, 10, rows).round(1),
            "age": rng.integers(20, 70, rows),
            "region": rng.choice(["north", "south", "east"], rows),
            "opened": pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 365, rows), "D"),
        }
    )
    risk = frame["debt"] + 15 * (frame["region"] == "north") + rng.normal(0, 2, rows)
    return frame.assign(outcome=np.where(risk > 63, "default", "repaid"))


def readings(rows, seed):
    """Numbered columns that all look alike, so that a shift by one does not show in them."""
    frame = pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, 3)).round(4))
    frame[3] = (3 * frame[0] - frame[1]).round(4)
    return frame


def trained(folder, frame, header=True, **options):
    frame.to_csv(folder / "train.csv", index=False, header=header)
    dialect = Dialect(header_row=None if header else 0)
    prepare(folder / "train.csv", folder / "prepared", Options(dialect=dialect, **options))
    export_best(
        open_table(folder / "prepared"), 0, Experiment("empty", folder, {}, []), folder / "model"
    )
    return folder / "model"


def altered(bundle, folder, **table):
    manifest = read_manifest(shutil.copytree(bundle, folder))
    manifest.table.update(table)
    write_manifest(folder, manifest)
    return load_model(folder)


def written(model, inputs, **options):
    content = b"".join(as_csv(model, inputs, **options))
    return pd.read_csv(io.BytesIO(content), dtype=str, keep_default_na=False)


@pytest.fixture(scope="module")
def loan_bundle(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("loans"), loans(400, 0))


@pytest.fixture(scope="module")
def lender(loan_bundle):
    return load_model(loan_bundle)


@pytest.fixture(scope="module")
def unnamed_bundle(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("readings"), readings(200, 0), header=False)


@pytest.fixture(scope="module", params=["with a profile", "as released"])
def unnamed(request, unnamed_bundle, tmp_path_factory):
    if request.param == "as released":
        return altered(unnamed_bundle, tmp_path_factory.mktemp("old") / "model", profile={})
    return load_model(unnamed_bundle)


LOANS = loans(60, 1)
READINGS = readings(200, 1).sample(30, random_state=0)  # its index is shuffled, as after a split
INPUTS = READINGS[[0, 1, 2]]
MADE_UP = ["column1", "column2", "column3"]


@pytest.mark.parametrize("frame", [INPUTS, INPUTS.reset_index(drop=True), READINGS])
@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("header", ["none", "numbers", "from 1", "words", "made up"])
def test_an_index_or_a_header_shifts_nothing(unnamed, tmp_path, capsys, frame, index, header):
    names = {"from 1": "1234", "words": "abcd", "made up": [*MADE_UP, "column4"]}.get(header)
    names = list(names[: frame.shape[1]]) if names else header == "numbers"
    frame.to_csv(tmp_path / "new.csv", index=index, header=names)
    np.testing.assert_allclose(unnamed.predict(tmp_path / "new.csv"), READINGS[3], atol=0.3)
    said = capsys.readouterr().err
    assert ("taken for a header" in said) == (header != "none" and (header != "made up" or index))
    assert ("row index" in said) == (index and header != "made up")
    assert "Drift" not in said


def test_a_header_that_the_user_names_or_denies(unnamed, tmp_path, capsys, monkeypatch):
    expected = unnamed.predict(INPUTS)
    monkeypatch.setattr(unnamed, "dialect", Dialect(header_row=1))
    for names in (True, MADE_UP):
        INPUTS.to_csv(tmp_path / "new.csv", header=names)
        np.testing.assert_allclose(unnamed.predict(tmp_path / "new.csv"), expected)
    unnamed.dialect = Dialect(header_row=0)
    INPUTS.to_csv(tmp_path / "new.csv", index=False)
    assert len(unnamed.predict(tmp_path / "new.csv")) == len(INPUTS) + 1
    assert "Row 1 looks like a header" in capsys.readouterr().err


def test_a_first_row_that_may_be_either_is_refused(unnamed, tmp_path):
    (tmp_path / "new.csv").write_text("0,1,2\n1,0,2\n0,2,1\n")
    with pytest.raises(InputError, match=r"may be data or the columns' numbers.*--header-row 0"):
        unnamed.predict(tmp_path / "new.csv")


def test_columns_that_fit_in_two_ways_are_refused(tmp_path):
    """Four such numbers may be an index and the inputs, or the inputs and the target."""
    frame = pd.DataFrame(np.random.default_rng(0).integers(100, size=(200, 4)))
    model = load_model(trained(tmp_path, frame, header=False))
    rows = frame.drop_duplicates(0).to_numpy()
    for count in (1, 30):
        with pytest.raises(InputError, match=r"in more than one way.*give them a header"):
            model.predict(rows[:count])
        assert len(model.predict(rows[:count, :3])) == count


def test_numbered_columns_series_and_lists(unnamed):
    expected = unnamed.predict(INPUTS.to_numpy())
    np.testing.assert_allclose(expected, READINGS[3], atol=0.3)
    renamed = INPUTS.set_axis(["1", "2", "3"], axis=1)
    with_index = INPUTS.reset_index()
    for inputs in (INPUTS, INPUTS[[2, 0, 1]], READINGS, renamed, with_index, with_index.to_numpy()):
        np.testing.assert_allclose(unnamed.predict(inputs), expected, atol=1e-5)
    row = INPUTS.iloc[0]
    for inputs in (row, row.tolist(), row.to_numpy(), row.to_dict(), READINGS.iloc[0]):
        np.testing.assert_allclose(unnamed.predict(inputs), expected[:1], atol=1e-5)
    with pytest.raises(InputError, match="lacks the column 'column3'"):
        unnamed.predict(READINGS[[0, 1, 3]])
    with pytest.raises(InputError, match=r"2 columns without .* needs 3"):
        unnamed.predict(INPUTS[[0, 1]])


def test_a_model_of_one_text_takes_messages(tmp_path, monkeypatch):
    frame = orders(120)[["Note"]]
    model = load_model(trained(tmp_path, frame.assign(mood=frame["Note"].str.split(",").str[0])))
    messages = ["lovely, box tin jar", "awful, bag jar tin"]
    for inputs in (messages, np.array(messages), pd.Series(messages, ["a", "b"], name="text")):
        assert list(model.predict(inputs)) == ["lovely", "awful"]
    for inputs in (
        messages[1:],
        pd.Series({"Note": messages[1], "id": 7}),
        [{"note": messages[1]}],
    ):
        assert list(model.predict(inputs)) == ["awful"]
    monkeypatch.chdir(tmp_path)
    assert [len(model.predict(one)) for one in (["train.csv"], [Path("train.csv")])] == [1, 120]


def test_a_row_of_units_is_not_predicted(lender, tmp_path, capsys):
    header, rows = LOANS.to_csv(index=False).split("\n", 1)
    (tmp_path / "new.csv").write_text(f"{header}\n,kEUR,years,-,,\n{rows}")
    np.testing.assert_allclose(
        lender.predict_proba(tmp_path / "new.csv"), lender.predict_proba(LOANS)
    )
    assert "Skipped row 2, which holds units: 'kEUR', 'years', '-'" in capsys.readouterr().err


def test_the_command_keeps_ids_decides_and_explains(lab, loan_bundle, lender):
    lines = LOANS.to_csv(index=False).splitlines()
    lab.write("new.csv", "\n".join([*lines[:5], ",,,,,", *lines[5:]]))
    flags = ["--keep", "ID", "--keep", "region", "--threshold", "0.9", "--explain"]
    result = lab.run("trialyard", "predict", loan_bundle, "new.csv", *flags)
    output = pd.read_csv(io.StringIO(result.stdout), dtype={"id": str})
    assert list(output)[:3] == ["id", "region", "prediction"]
    assert output["id"].tolist() == LOANS["id"].tolist()
    positive = lender.positive_class
    assert result.stderr.splitlines() == [
        f"Predicting {positive!r} from a probability of 0.9 on.",
        "Skipped 1 empty row, first row 6.",
    ]
    assert (output["prediction"] == positive).equals(output[f"probability_{positive}"] >= 0.9)
    explained = lender.explain(LOANS, threshold=0.9)
    assert output["reason_1"].tolist() == explained["reason_1"].tolist()
    np.testing.assert_allclose(output["reason_1_effect"], explained["reason_1_effect"], rtol=1e-3)


def test_skipped_rows_draw_a_warning_about_positions(lender, tmp_path, capsys):
    lines = LOANS.to_csv(index=False).splitlines()
    (tmp_path / "new.csv").write_text("\n".join([*lines[:3], "", *lines[3:9], *lines[:2]]))
    assert len(lender.predict(tmp_path / "new.csv")) == 9
    said = capsys.readouterr().err
    assert "Skipped 1 repeated header, first row 11." in said
    assert "With 2 rows skipped, the predictions do not line up" in said


def test_kept_cells_are_as_written_but_run_nothing(lender, tmp_path):
    ids = ["007", "1.50", "1e5", "NA", "", "@ann", "-x7Q", "+1 (555) 010", 'a,"b"', "=1+1", "@A(1)"]
    frame = LOANS[: len(ids)].assign(prediction=ids)
    frame.to_csv(tmp_path / "new.csv", index=False)
    kept = written(lender, tmp_path / "new.csv", keep=["prediction"])["input_prediction"]
    assert kept.tolist() == [*ids[:-2], "'=1+1", "'@A(1)"]
    LOANS[:2].assign(id=pd.array([2**60 + 1, None])).to_parquet(tmp_path / "new.parquet")
    kept = written(lender, tmp_path / "new.parquet", keep=["id"])["id"]
    assert kept.tolist() == [str(2**60 + 1), ""]
    with pytest.raises(InputError, match=r"--keep 'regoin' is not a column.*mean 'region'"):
        written(lender, LOANS, keep=["regoin"])


@pytest.mark.parametrize(
    ("table", "positive", "least"),
    [
        ({"class_weights": [], "positive": None, "threshold": None}, "repaid", 0.5),
        ({"class_weights": [9, 1], "positive": None, "threshold": None}, "default", 0.1),
        ({"class_weights": [], "positive": 0, "threshold": 0.03}, "default", 0.03),
    ],
)
def test_the_decision_leaves_the_probabilities_alone(
    loan_bundle, lender, tmp_path, table, positive, least
):
    model, rows = altered(loan_bundle, tmp_path / "model", **table), loans(500, 2)
    np.testing.assert_array_equal(model.predict_proba(rows), lender.predict_proba(rows))
    assert model.positive_class == positive
    chance = model.predict_proba(rows)[:, model.classes.index(positive)]
    np.testing.assert_array_equal(model.predict(rows) == positive, chance >= least)
    np.testing.assert_array_equal(model.predict(rows, threshold=0.8) == positive, chance >= 0.8)


def test_a_threshold_that_cannot_apply_is_refused(lender, unnamed_bundle):
    for model, threshold, message in (
        (load_model(unnamed_bundle), 0.5, "this model predicts numbers"),
        (load_model(RELEASED / "bundles/table"), 0.5, "this model has 3"),
        (lender, 30, "a probability of '.*', from 0 to 1; got 30"),
        (lender, np.nan, "got nan"),
    ):
        with pytest.raises(InputError, match=message):
            model.predict(LOANS, threshold=threshold)


def test_drift_is_told_and_ordinary_rows_draw_no_note(lender, capsys):
    for seed, rows in enumerate([1, 5, 50, 5000], 1):
        lender.predict(loans(rows, seed))
    assert capsys.readouterr().err == ""
    new = LOANS.assign(opened=LOANS["opened"] + pd.Timedelta(days=400))
    new.loc[3, "region"], new.loc[4, "age"], new.loc[10:19, "debt"] = "West", 999, np.nan
    lender.predict(new)
    opened, debt, age, region = capsys.readouterr().err.splitlines()
    assert opened.startswith(
        "Drift: 'opened' is outside the range of training in 60 of 60 rows: 2024"
    )
    assert "'debt' is blank in 10 of 60 rows: training had no blanks. The first is row 11." in debt
    assert "in 1 of 60 rows: 999, against 20 to 69" in age
    assert "'region' has an unseen category in 1 of 60 rows: 'west'" in region


def test_the_reasons_of_a_number_are_its_terms(unnamed):
    explained = unnamed.explain(INPUTS)
    assert explained.index.equals(INPUTS.index)
    np.testing.assert_allclose(explained["prediction"], unnamed.predict(INPUTS))
    usual = readings(200, 0)[[0, 1, 2]] if unnamed.manifest["table"]["profile"] else INPUTS
    terms = ((INPUTS - usual.mean()) * [3, -1, 0]).set_axis(MADE_UP, axis=1)
    for rank in (1, 2):
        rows = explained[explained[f"reason_{rank}"] != ""]
        expected = [terms.loc[at, name] for at, name in rows[f"reason_{rank}"].items()]
        np.testing.assert_allclose(rows[f"reason_{rank}_effect"], expected, atol=0.3)
    assert set(explained["reason_1"][INPUTS[0].abs() > 1]) == {"column1"}
    assert "column3" not in set(explained["reason_1"])


def test_the_reasons_of_a_class_are_its_causes(lender):
    rows = LOANS[:3].assign(debt=[80, 55, 25], region=["south", "north", "north"])
    explained = lender.explain(rows)
    assert explained["prediction"].tolist() == ["default", "default", "repaid"]
    assert explained["reason_1"].tolist() == ["debt", "region", "debt"]
    assert explained["reason_1_value"].tolist() == ["80", "north", "25"]
    assert (explained["reason_1_effect"] > 0.2).all()
    assert explained.loc[2, "reason_2_effect"] < 0  # the north speaks against repaying
    alone = lender.explain(rows[1:2])
    assert alone["reason_1_effect"][1] == pytest.approx(explained["reason_1_effect"][1], abs=1e-5)


def test_causes_that_hide_each_other_are_found_among_many_columns():
    columns = [Column(name=f"x{at}", kind="number") for at in range(60)]
    training = np.random.default_rng(0).normal(size=(60, 1000))
    sizes = []

    def either(values):
        sizes.append(len(values[0]))
        return ((values[7] > 2) | (values[41] > 2)).astype(float)[:, None]

    row = np.zeros((60, 1))
    row[[7, 41]] = 3
    explainer = ShapleyExplainer(either, columns, profile_columns(columns, training))
    [effects] = explainer.effects(row, np.zeros(1, int))
    assert dict(zip(np.flatnonzero(effects), effects[effects != 0], strict=True)) == {
        7: 0.5,
        41: 0.5,
    }
    assert sum(sizes) < 300


def test_a_released_bundle_gives_reasons(capsys):
    model = load_model(Path(__file__).parent / "stored/bundle")
    rows = orders(40, seed=1)
    assert model.explain(rows)["reason_1"].mode().tolist() == ["Unit Price"]
    assert "compare with the input's other rows" in capsys.readouterr().err
    assert model.explain(rows[:1].assign(**{"Unit Price": 2990}))["reason_1"][0] == "Unit Price"
    assert "compare with a blank row" in capsys.readouterr().err


def test_a_network_of_two_classes_takes_a_threshold_but_gives_no_reasons(tmp_path):
    from torch import nn

    from trialyard import save_model

    network = nn.Sequential(nn.Linear(1, 1))
    nn.init.ones_(network[0].weight)
    nn.init.zeros_(network[0].bias)
    model = load_model(save_model(network, tmp_path / "model", classes=["low", "high"]))
    logits = np.array([[-1.0], [0.5], [2.0]])
    assert model.positive_class == "high"
    assert model.predict(logits).tolist() == ["low", "high", "high"]
    assert written(model, logits, threshold=0.8)["prediction"].tolist() == ["low", "low", "high"]
    with pytest.raises(InputError, match="--explain needs a table's model"):
        written(model, logits, explain=True)

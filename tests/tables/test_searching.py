"""One real search of a table, and what its bundle predicts."""

import copy
import io
import json
import re
import shutil
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import sklearn
import skops.io
import yaml
from sklearn.preprocessing import FunctionTransformer

from harness import ROOT, Lab
from tables.samples import LABELS, deliveries, orders
from trialyard import load_model
from trialyard.core.errors import InputError
from trialyard.data.sheets.dialect import Dialect
from trialyard.models.bundles.manifest import read_manifest, write_manifest
from trialyard.results.experiment import Experiment, open_experiment
from trialyard.tables import selection, trial, version_1
from trialyard.tables.families import FAMILIES
from trialyard.tables.families.portfolio import search_space, starting_points
from trialyard.tables.learners import load_bagged_model
from trialyard.tables.model import Members
from trialyard.tables.options import Options
from trialyard.tables.prepare.dataset import read_dataset
from trialyard.tables.prepare.writing import prepare
from trialyard.tables.prepared import open_table
from trialyard.tables.schema import PLAN_VERSION, VERSION
from trialyard.tables.selection import SELECTION_BIAS_NOTE, TrialRank, export_best

STORED = Path(__file__).parent / "stored"
NEW = orders(120, seed=1)
ROWS = NEW.drop(columns="Rating")


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """A search with no time limit on it or on a trial, so that a busy machine changes nothing."""

    lab = Lab(tmp_path_factory.mktemp("table"))
    try:
        orders(200).to_csv(lab.folder / "orders.csv", index=False)
        plan = prepare(lab.folder / "orders.csv", lab.folder / "prepared", Options(test_share=0.2))
        points = starting_points(plan)
        firsts = {point["model"]["_name"]: point for point in points[::-1]}
        starts = [*firsts.values(), next(one for one in points if one["model"].get("formulas"))]
        arguments = {"optimize_mode": plan.direction.value, "initial_points": starts, "seed": 0}
        experiment = lab.create(
            space=search_space(plan),
            trialCommand="trialyard-exec -m trialyard.tables.trial prepared",
            tuner={"className": "trialyard.search.Tuner", "classArgs": arguments},
            maxTrialNumber=9,
        )
        trials = experiment.wait()
        experiment.stop()
        table, found = open_table(lab.folder / "prepared"), open_experiment(experiment.folder)
        lines = export_best(table, 5, found, lab.folder / "model")
        yield lab, trials, lines
    finally:
        lab.close()


@pytest.fixture(scope="module")
def model(searched):
    return load_model(searched[0].folder / "model")


def test_every_family_is_shown_beside_the_ensemble(searched, model):
    _, trials, lines = searched
    assert [one.status for one in trials] == ["SUCCEEDED"] * 9
    rows = [line for line in lines[1:] if line != SELECTION_BIAS_NOTE]
    shown = {line.split()[0]: float(re.findall(r"\d\.\d{4}", line)[0]) for line in rows}
    assert (SELECTION_BIAS_NOTE in lines) == (max(map(shown.get, FAMILIES)) > shown["ensemble"])
    for family in FAMILIES:
        scores = [t.final["default"] for t in trials if t.parameters["model"]["_name"] == family]
        assert shown[family] == pytest.approx(max(scores), abs=1e-4)
        assert shown[family] > shown["constant"]
    validation = model.manifest["scores"]["validation"]["accuracy"]
    low, high = model.manifest["intervals"]["validation"]["accuracy"]
    assert (validation, low) == pytest.approx((shown["ensemble"], shown["its"]), abs=1e-4)
    assert low < (model.predict(ROWS) == NEW["Rating"]).mean() < high
    assert sum(one["weight"] for one in model.manifest["table"]["members"]) == pytest.approx(1)


def test_the_test_score_is_that_of_the_bundles_models_that_never_saw_those_rows(searched, model):
    dataset = read_dataset(searched[0].folder / "orders.csv", Options(test_share=0.2))
    test = dataset.splits.test
    schema = model.schema.model_copy(update={"has_refit": False})
    members = Members(searched[0].folder / "model", schema, len(LABELS), schema.folds[:-1])
    chances = members.outputs(model.read(orders(200).iloc[test]).values)
    given = chances[np.arange(len(test)), dataset.target.values[test]]
    stored = model.manifest["scores"]["test"]["log-loss"]
    assert -np.log(given).mean() == pytest.approx(stored, rel=1e-4)


def test_the_bundle_tells_which_columns_matter(searched):
    insights = json.loads((searched[0].folder / "model/insights.json").read_text())
    assert insights["effects"][0]["column"] == "Unit Price"


@pytest.mark.parametrize(
    ("spare", "families"), [(3600, ["linear", "boosted", "forest", "kernel"]), (0, ["linear"])]
)
def test_with_no_finished_trial_there_are_quick_fits(tmp_path, spare, families):
    nothing = Experiment("empty", tmp_path, {}, [])
    lines = export_best(open_table(STORED / "prepared_table"), spare, nothing, tmp_path / "model")
    assert [line.split()[0] for line in lines if "a quick fit" in line] == families
    rows = [{"size": size, "colour": "red"} for size in (-2, 2)]
    assert list(load_model(tmp_path / "model").predict(rows)) == ["small", "large"]


def test_importing_torch_takes_none_of_a_trials_time(monkeypatch):
    module, seen = "trialyard.tables.families.network", []
    monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setattr(trial, "seconds_to_deadline", lambda: seen.extend(sys.modules) or 0)
    trial.run(open_table(STORED / "version_2/prepared_table"), {"model": "network"}, 0)
    assert module in seen


def test_the_best_by_score_and_the_best_few_by_loss_keep_their_models(tmp_path):
    (tmp_path / "0/contender").mkdir(parents=True)
    (tmp_path / "0/contender/linear.json").write_text("[-0.9, 0.9, 0]")  # as version 1 has it
    (tmp_path / "0/contender/models.zip").touch()
    for number in range(1, 9):
        (tmp_path / f"{number}/contender").mkdir(parents=True)
        (tmp_path / f"{number}/contender/models.zip").touch()
        standing = TrialRank(-0.9, 0.5 - number / 100, number)
        selection.mark_finished(tmp_path / str(number), "linear", standing)
    kept = sorted(path.parts[-3] for path in tmp_path.glob("*/contender/models.zip"))
    assert kept == list("045678")


def test_export_and_predict_give_labels_as_written(searched):
    lab = searched[0]
    NEW.to_csv(lab.folder / "new.csv", index=False)
    lab.run("trialyard", "export", "-o", "single")
    env = {**lab.env, "PYTHONPROFILEIMPORTTIME": "1"}
    output = lab.run("trialyard", "predict", "single", "new.csv", env=env)
    imported = {line.rpartition("|")[2].strip() for line in output.stderr.splitlines()}
    assert {"pandas", "torch.nn", "nni", "skops"} & imported == {"pandas"}
    predicted = pd.read_csv(io.StringIO(output.stdout), keep_default_na=False)["prediction"]
    assert set(predicted) == set(LABELS)
    assert (predicted == NEW["Rating"]).mean() > 0.7


def german(path):
    frame = ROWS.iloc[:, ::-1].assign(Colour=ROWS["Colour"].str.upper() + " ")
    frame = frame.rename(columns=lambda name: name.lower().replace(" ", "_"))
    text = frame.to_csv(sep=";", decimal=",", date_format="%d.%m.%Y", na_rep="n/a", index=False)
    path.write_bytes(f"Bestellungen\n\n{text}".encode("cp1252"))


def american(path):
    price, gift = ROWS["Unit Price"].map("${:,.2f}".format), np.where(ROWS["Gift"], "Yes", "No")
    frame = ROWS.assign(**{"Unit Price": price, "Gift": gift, "Extra": 1})
    frame.to_csv(path, sep="\t", date_format="%m/%d/%y", encoding="utf-16")


def spreadsheet(path):
    sizes = [int(size) if size.isdigit() else size for size in ROWS["Size"]]
    NEW.assign(Size=sizes).to_excel(path, index=False, startrow=2, startcol=1, engine="openpyxl")


def parquet(path):
    ROWS.drop(columns=["Order ID", "Country"]).astype({"Colour": "category"}).to_parquet(path)


def test_an_american_file_predicts_the_same_once_its_order_of_dates_is_given(model, tmp_path):
    american(tmp_path / "new.tsv")
    with pytest.raises(InputError, match="--date-order month-first"):  # training had no order
        model.predict_proba(tmp_path / "new.tsv")
    told = copy.copy(model)
    told.dialect = Dialect(date_order="month-first")
    np.testing.assert_allclose(told.predict_proba(tmp_path / "new.tsv"), model.predict_proba(ROWS))


@pytest.mark.parametrize("write", [german, spreadsheet, parquet])
def test_another_spelling_predicts_the_same(model, tmp_path, write):
    write(tmp_path / "new.xlsx")  # the suffix does not matter
    np.testing.assert_allclose(
        model.predict_proba(tmp_path / "new.xlsx"), model.predict_proba(ROWS)
    )


def test_rows_in_any_form_and_any_company_predict_the_same(model):
    expected = model.predict_proba(ROWS)[:1]
    for one in (ROWS.iloc[0], ROWS.iloc[:1].to_dict("records"), ROWS.to_numpy()[:1]):
        np.testing.assert_allclose(model.predict_proba(one), expected, atol=1e-5)


def test_unseen_categories_and_blank_columns_are_predicted(model):
    odd = ROWS.assign(Colour="Mauve", Shop="new", Weight=None, Note="", **{"Ordered On": "NA"})
    np.testing.assert_allclose(model.predict_proba(odd).sum(1), np.ones(len(ROWS)))


def test_what_cannot_be_predicted_is_named(model):
    with pytest.raises(InputError, match="lacks the columns 'Weight', 'Note'"):
        model.predict(ROWS.drop(columns=["Note", "Weight"]))
    with pytest.raises(InputError, match="row 1, column 'Weight': 'heavy' is not a number"):
        model.predict(ROWS.assign(Weight="heavy"))
    with pytest.raises(InputError, match="no rows"):
        model.predict(ROWS.iloc[:0])


def test_version_1_still_predicts_the_same():
    expected = json.loads((STORED / "expected.json").read_text())
    np.testing.assert_allclose(
        load_model(STORED / "bundle").predict_proba(ROWS[:5]), expected, atol=1e-4
    )


def test_a_table_prepared_by_version_1_still_runs_its_trials():
    table = open_table(STORED / "prepared_table")
    result = trial.run(table, {"model": {"_name": "linear", "l2": 1.0}}, np.inf)
    assert (result["default"], result["val_loss"]) == pytest.approx((52 / 60, 0.221), abs=1e-3)


@pytest.mark.parametrize("family", ["boosted", "forest", "network"])
def test_the_other_families_of_version_1_run_on_its_table_too(family):
    config = yaml.safe_load((ROOT / "tests/released/stored/bundles/table/config.yml").read_text())
    points = config["tuner"]["classArgs"]["initial_points"]
    point = next(one for one in points if one["model"]["_name"] == family)
    assert trial.run(open_table(STORED / "prepared_table"), point, np.inf)["default"] > 0.7


def test_an_unfinished_search_of_version_1_exports_its_trials(tmp_path):
    """Its estimators are in the released bundle, and its trials had the same files."""
    released = ROOT / "tests/released/stored/bundles/table"
    table, folder = open_table(released / "prepared_table"), tmp_path / "contender"
    folder.mkdir()
    shutil.copyfile(released / "boosted.skops", folder / "estimators.skops")
    bag = load_bagged_model(folder / "estimators.skops", [], 3)
    outputs = [bag.outputs(at, fold.validation.features) for at, fold in enumerate(table.folds())]
    np.savez(folder / "outputs.npz", validation=np.concatenate(outputs))
    trial = SimpleNamespace(succeeded=True, folder=tmp_path, parameters={"model": "boosted"})
    vars(trial).update(id="a", number=0, score=0.5, metrics={"default": 0.5, "val_loss": 0.5})
    export_best(table, 0, Experiment("old", tmp_path, {}, [trial]), tmp_path / "model")
    model = load_model(tmp_path / "model")
    assert list(model.manifest["files"]).count("boosted.skops") == 1
    assert model.predict_proba(ROOT / "tests/released/stored/inputs/parcels.csv").shape == (5, 3)


def test_version_2_still_predicts_the_same_and_runs_its_trials():
    expected = json.loads((STORED / "version_2/expected.json").read_text())
    model = load_model(STORED / "version_2/bundle")
    assert {one["family"] for one in model.manifest["table"]["members"]} == set(FAMILIES)
    np.testing.assert_allclose(model.predict_proba(ROWS[:5]), expected["chances"], atol=1e-4)
    result = trial.run(open_table(STORED / "version_2/prepared_table"), {"model": "linear"}, np.inf)
    assert result["val_loss"] == pytest.approx(expected["linear"], abs=1e-3)


def test_version_3_still_predicts_the_same():
    expected = json.loads((STORED / "version_3/expected.json").read_text())
    model = load_model(STORED / "version_3/bundle")
    assert {one["family"] for one in model.manifest["table"]["members"]} == set(FAMILIES)
    np.testing.assert_allclose(model.predict_proba(ROWS[:5]), expected["chances"], atol=1e-4)


def test_version_3_reads_units_as_it_did_and_now_in_a_single_row_too():
    expected = json.loads((STORED / "version_3_spelt/expected.json").read_text())
    model, rows = load_model(STORED / "version_3_spelt/bundle"), deliveries(40, seed=1)
    np.testing.assert_allclose(model.predict(rows), expected, atol=1e-4)
    alone = [model.predict(rows[at : at + 1])[0] for at in range(len(rows))]
    np.testing.assert_allclose(alone, expected, atol=1e-4)


def test_a_table_prepared_by_a_newer_version_is_refused(tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps({"version": PLAN_VERSION + 1}))
    with pytest.raises(InputError, match="a newer trialyard prepared"):
        open_table(tmp_path)


def packed(estimator):
    """Boosted trees as version 1 stored them."""
    if rounds := getattr(estimator, "_predictors", None):
        nodes = [tree.nodes for trees in rounds for tree in trees]
        sizes = np.reshape([len(some) for some in nodes], (len(rounds), -1))
        estimator._predictors = [rounds[0][0], np.concatenate(nodes, dtype=nodes[0].dtype), sizes]
    return estimator


@pytest.fixture
def altered(tmp_path):
    """Changes one file of the stored bundle, with its checksum put right, and loads the bundle."""
    folder = shutil.copytree(STORED / "bundle", tmp_path / "bundle")

    def altered(
        file="boosted.skops", change=lambda fitted: fitted, saved=sklearn.__version__, **table
    ):
        manifest = read_manifest(folder)
        manifest.versions["scikit-learn"] = saved
        manifest.table.update(table)
        skops.io.dump(
            list(map(packed, change(version_1.load_objects(folder / file)))), folder / file
        )
        write_manifest(folder, manifest)
        return load_model(folder)

    return altered


def test_a_newer_version_is_refused(altered):
    with pytest.raises(InputError, match="newer trialyard"):
        altered(version=VERSION + 1)


def test_another_version_of_scikit_learn_is_named(altered, capsys):
    assert len(altered(saved="1.0.2").predict(ROWS)) == len(ROWS)
    assert capsys.readouterr().err.count("was saved with scikit-learn 1.0.2") == 1

    def as_another_version_had_it(fitted):
        del fitted[0]._baseline_prediction
        return fitted

    with pytest.raises(InputError, match=r"does not load.*pip install scikit-learn==1\.0\.2"):
        altered(saved="1.0.2", change=as_another_version_had_it)


def test_a_new_bundle_does_not_depend_on_the_version_of_scikit_learn(searched, tmp_path, capsys):
    folder = shutil.copytree(searched[0].folder / "model", tmp_path / "model")
    manifest = read_manifest(folder)
    names = set(manifest.files)
    for file in folder.glob("*.zip"):
        with zipfile.ZipFile(file) as archive:
            names |= set(archive.namelist())
    assert {Path(name).suffix for name in names} <= {".json", ".zip", ".safetensors", ".txt"}
    manifest.versions["scikit-learn"] = "1.0.2"
    write_manifest(folder, manifest)
    assert len(load_model(folder).predict(ROWS)) == len(ROWS)
    assert "scikit-learn" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "module",
    ["numpy", "numpy.core._multiarray_umath", "numpy._core._multiarray_umath", "numpy._gone"],
)
def test_a_released_network_loads_wherever_its_numpy_kept_arcsinh(tmp_path, module):
    released = ROOT / "tests/released/stored/bundles/table_network"
    folder, manifest = shutil.copytree(released, tmp_path / "bundle"), read_manifest(released)
    with (
        zipfile.ZipFile(released / "network.skops") as old,
        zipfile.ZipFile(folder / "network.skops", "w") as new,
    ):
        for name in set(old.namelist()) - {"schema.json"}:
            new.writestr(name, old.read(name))
        place = r'("arcsinh",\s*"__module__": )"numpy"'
        schema, count = re.subn(place, rf'\1"{module}"', old.read("schema.json").decode())
        new.writestr("schema.json", schema)
    assert count
    write_manifest(folder, manifest)
    row = {column["name"]: "" for column in manifest.table["columns"]}
    assert load_model(folder).predict(row) == load_model(released).predict(row)


def test_a_function_outside_the_list_is_not_loaded(altered):
    with pytest.raises(InputError, match=r"Untrusted types.*builtins.print"):
        altered(change=lambda fitted: [FunctionTransformer(print)])


def test_a_tree_that_points_outside_itself_is_not_run(altered):
    def change(fitted):
        fitted[0]._predictors[0][0].nodes["left"][0] = 10_000
        return fitted

    with pytest.raises(InputError, match="a tree points outside itself"):
        altered(change=change)

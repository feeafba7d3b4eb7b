"""One real search of a table, and what its bundle predicts."""

import importlib
import io
import json
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.preprocessing import FunctionTransformer

from harness import ROOT, Lab
from tables.samples import LABELS, orders
from trialyard import load_model
from trialyard.bundles.manifest import read_manifest, write_manifest
from trialyard.errors import InputError
from trialyard.results.experiment import Experiment, open_experiment
from trialyard.tables import candidates, storage, trial
from trialyard.tables.families import FAMILIES
from trialyard.tables.options import Options
from trialyard.tables.prepare import prepare
from trialyard.tables.prepared import PreparedTable
from trialyard.tables.selection import export_best
from trialyard.tables.space import search_space, starting_points
from trialyard.tables.splits import Splitter
from trialyard.tables.target import Target

STORED = Path(__file__).parent / "stored"
NEW = orders(120, seed=1)
ROWS = NEW.drop(columns="Rating")


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """A search that ends by its count of trials, so that a busy machine changes nothing."""

    lab = Lab(tmp_path_factory.mktemp("table"))
    try:
        orders(200).to_csv(lab.folder / "orders.csv", index=False)
        plan = prepare(lab.folder / "orders.csv", lab.folder / "prepared", Options(test_share=0.2))
        starts = starting_points(plan)[:4]
        arguments = {"optimize_mode": plan.direction.value, "initial_points": starts, "seed": 0}
        experiment = lab.create(
            space=search_space(plan),
            trialCommand="trialyard-exec -m trialyard.tables.trial prepared",
            tuner={"className": "trialyard.search.Tuner", "classArgs": arguments},
            maxTrialNumber=5,
        )
        trials = experiment.wait()
        experiment.stop()
        table, found = PreparedTable(lab.folder / "prepared"), open_experiment(experiment.folder)
        lines = export_best(table, 0, found, lab.folder / "model")
        yield lab, trials, lines
    finally:
        lab.close()


@pytest.fixture(scope="module")
def model(searched):
    return load_model(searched[0].folder / "model")


def test_every_family_is_shown_and_the_best_is_exported(searched, model):
    _, trials, lines = searched
    assert [(one.status, len(one.curve)) for one in trials] == [("SUCCEEDED", 4)] * 5
    shown = {line.split()[0]: float(re.findall(r"\d\.\d{4}", line)[0]) for line in lines[1:]}
    for family in FAMILIES:
        scores = [t.final["default"] for t in trials if t.parameters["model"]["_name"] == family]
        assert shown[family] == pytest.approx(max(scores), abs=1e-4)
        assert shown[family] > shown["constant"]
    [exported] = [line.split()[0] for line in lines if "<- exported" in line]
    assert shown[exported] == max(shown.values())
    validation = model.manifest["scores"]["validation"]["accuracy"]
    assert validation == pytest.approx(shown[exported], abs=1e-4)


def test_the_test_score_is_that_of_the_bundle(searched, model):

    frame = orders(200)
    target = Target(frame["Rating"].map(model.classes.index).to_numpy(), model.classes)
    test = Splitter(target, seed=0).split(5, 40).test
    np.testing.assert_array_equal(
        PreparedTable(searched[0].folder / "prepared").actual("test"), target.values[test]
    )
    given = model.predict_proba(frame.iloc[test])[np.arange(len(test)), target.values[test]]
    assert -np.log(given).mean() == pytest.approx(model.manifest["scores"]["test"]["log-loss"])


@pytest.mark.parametrize(("spare", "families"), [(3600, [*FAMILIES]), (0, ["linear"])])
def test_families_with_no_finished_trial_get_a_quick_fit(tmp_path, spare, families):
    nothing = Experiment("empty", tmp_path, {}, [])
    lines = export_best(
        PreparedTable(STORED / "prepared_table"), spare, nothing, tmp_path / "model"
    )
    assert [line.split()[0] for line in lines if "a quick fit" in line] == families
    rows = [{"size": size, "colour": "red"} for size in (-2, 2)]
    assert list(load_model(tmp_path / "model").predict(rows)) == ["small", "large"]


def test_of_tied_trials_the_first_and_the_surest_keep_their_models(tmp_path):
    (tmp_path / "done/contender").mkdir(parents=True)
    (tmp_path / "done/contender/linear.json").write_text("[-0.9, 0.2, 7]")  # as version 1 has it
    trials = [((-0.9, 0.3), 5), ((-0.9, 0.1), 8), ((-0.9, 0.3), 8), ((-0.8, 0.1), 5)]
    kept = [candidates.is_best(tmp_path / "new", "linear", *one) for one in trials]
    assert kept == [True, True, False, False]
    candidates.mark_finished(tmp_path / "done", "forest", (-0.9, 0.2), number=7)
    assert (tmp_path / "done/contender/forest.json").read_text() == "[-0.9, 0.2, 7]"


def test_export_and_predict_give_labels_as_written(searched):
    lab = searched[0]
    NEW.to_csv(lab.folder / "new.csv", index=False)
    lab.run("trialyard", "export", "-o", "single")
    env = {**lab.env, "PYTHONPROFILEIMPORTTIME": "1"}
    output = lab.run("trialyard", "predict", "single", "new.csv", env=env)
    imported = {line.rpartition("|")[2].strip() for line in output.stderr.splitlines()}
    assert {"sklearn.base", "torch.nn"} & imported == {"sklearn.base"}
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


@pytest.mark.parametrize("write", [german, american, spreadsheet, parquet])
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
    table = PreparedTable(STORED / "prepared_table")
    result = trial.run(table, {"model": {"_name": "linear", "l2": 1.0}}, np.inf)
    assert (result["default"], result["val_loss"]) == pytest.approx((52 / 60, 0.221), abs=1e-3)


def test_a_table_prepared_by_a_newer_version_is_refused(tmp_path):
    (tmp_path / "plan.json").write_text('{"version": 2}')
    with pytest.raises(InputError, match="a newer trialyard prepared"):
        PreparedTable(tmp_path)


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
        storage.save(folder / file, change(storage.load(folder / file)))
        write_manifest(folder, manifest)
        return load_model(folder)

    return altered


def test_a_newer_version_is_refused(altered):
    with pytest.raises(InputError, match="newer trialyard"):
        altered(version=2)


def test_another_version_of_scikit_learn_is_named(altered, capsys):
    assert len(altered(saved="1.0.2").predict(ROWS)) == len(ROWS)
    assert capsys.readouterr().err.count("was saved with scikit-learn 1.0.2") == 1

    def as_another_version_had_it(fitted):
        del fitted[0]._baseline_prediction
        return fitted

    with pytest.raises(InputError, match=r"does not load.*pip install scikit-learn==1\.0\.2"):
        altered(saved="1.0.2", change=as_another_version_had_it)


def test_no_saved_model_names_a_private_path_of_numpy_or_scipy(searched):
    named = set()
    for file in searched[0].folder.rglob("*.skops"):
        with zipfile.ZipFile(file) as archive:
            schema = archive.read("schema.json").decode()
        named |= set(
            re.findall(r'"__class__": "(\w+)",\s*"__module__": "((?:num|sci)py.*?)"', schema)
        )
    assert {"arcsinh", "Generator", "ndarray"} <= {name for name, _ in named}
    assert {module for _, module in named} == {"numpy", "numpy.random"}
    assert all(name in importlib.import_module(module).__all__ for name, module in named)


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

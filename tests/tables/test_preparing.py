"""What is understood of a table, how it is split, and what a trial makes of it."""

import numpy as np
import pandas as pd
import pytest

from tables.samples import LABELS, orders
from trialyard.errors import InputError
from trialyard.sheets.column import Column
from trialyard.sheets.reading import read_table
from trialyard.sheets.spelling import Spelling
from trialyard.tables import features, storage
from trialyard.tables.columns import infer_column
from trialyard.tables.families import FAMILIES, family_of, outputs_of
from trialyard.tables.fitting import cross_validate
from trialyard.tables.options import Options
from trialyard.tables.prepare import prepare
from trialyard.tables.prepared import PreparedTable
from trialyard.tables.splits import split
from trialyard.tables.target import Target, read_target

NOISE = np.random.default_rng(0).normal(size=60).round(4)


@pytest.fixture
def table_of(tmp_path):
    """For what is settled before the folds are encoded, which takes far longer."""

    def table_of(frame, spelling=None):
        pd.DataFrame(frame).to_csv(tmp_path / "table.csv", index=False)
        return read_table(tmp_path / "table.csv", spelling)

    return table_of


@pytest.fixture
def plan_of(tmp_path):
    def plan_of(frame, budget=np.inf, **options):
        pd.DataFrame(frame).to_csv(tmp_path / "table.csv", index=False)
        return prepare(tmp_path / "table.csv", tmp_path / "prepared", Options(**options), budget)

    return plan_of


def test_columns_are_understood_and_named(plan_of):
    plan = plan_of(
        orders().assign(Blank="NA", Code=lambda f: "c" + f.index.astype(str)), target="rating "
    )
    assert {column.name: column.kind for column in plan.table.columns} == {
        **dict.fromkeys(["Unit Price", "Weight"], "number"),
        **dict.fromkeys(["Colour", "Shop", "Size", "Gift"], "category"),
        "Ordered On": "date",
        "Note": "text",
    }
    assert (
        "Dropped: 'Order ID', 'Code' (an id); 'Country' (constant); 'Blank' (empty)." in plan.lines
    )
    assert sorted(plan.classes) == sorted(LABELS)
    assert (plan.rows, plan.folds, plan.warnings) == (150, 5, [])
    largest = orders()["Rating"].value_counts(normalize=True).max()
    assert plan.constant["validation"]["accuracy"] == pytest.approx(largest)


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("store_id", [n % 20 for n in range(120)], "number"),
        ("year", range(1900, 2020), "number"),
        ("time", [f"{n % 24}:{n % 60:02}" for n in range(120)], "number"),
        ("day", [f"{n % 28 + 1}.{n % 9 + 1}.24" for n in range(120)], "date"),
        ("version", [f"{n % 3}.{n % 9}.10" for n in range(120)], "category"),
        ("Order Date", range(45_000, 45_120), "date"),
        ("startDate", [20240101 + n % 28 for n in range(120)], "date"),
        ("days to date", [n % 50 for n in range(120)], "number"),
        ("updates", [45_000 + n % 50 for n in range(120)], "number"),
    ],
)
def test_a_column_that_looks_like_another_kind(table_of, name, cells, kind):
    column, _ = infer_column(table_of({name: cells, "y": np.tile(NOISE, 2)}), name, None)
    assert column.kind == kind


def test_unique_whole_numbers_are_ids_only_by_their_name(plan_of):
    unique = np.random.default_rng(0).permutation(10**5)[:60]
    frame = dict.fromkeys(["customerid", "Booking Ref", "amount paid"], unique) | {"y": NOISE}
    assert list(plan_of(frame).table.dropped) == ["customerid", "Booking Ref"]


def test_flags_keep_an_id_and_drop_a_column(plan_of):
    frame = {"id": range(60), "x": NOISE, "y": NOISE[::-1]}
    plan = plan_of(frame, types=["ID=number"], drop=["X"])
    assert [column.name for column in plan.table.columns] == ["id"]


@pytest.mark.parametrize(
    ("target", "options", "classes"),
    [
        ([10, 9, 2] * 20, {}, ["2", "9", "10"]),
        ([10, 9, 2] * 20, {"task": "regression"}, []),
        ([0.5, 1.5, 2.25] * 20, {}, []),
        (list(range(20)) * 3, {}, []),
        (list(range(20)) * 3, {"task": "classification"}, list(map(str, range(20)))),
        (["Yes", "Yes", " yes", "No", "No", "NO "] * 10, {}, ["No", "Yes"]),
        (["01", "02"] * 30, {}, ["01", "02"]),
        (["08:30", "12:00", "17:45"] * 20, {}, ["08:30", "12:00", "17:45"]),
        (["Yes", "No", "Unknown"] * 20, {}, ["No", "Unknown", "Yes"]),
        (["+", "-"] * 30, {}, ["+", "-"]),
        (["EU", "NA", "AS"] * 20, {}, ["AS", "EU"]),
        (["EU", "NA", "AS"] * 20, {"spelling": Spelling(not_missing=["NA"])}, ["AS", "EU", "NA"]),
    ],
)
def test_the_task_and_its_labels(table_of, target, options, classes):
    table = table_of({"x": NOISE, "y": target}, options.get("spelling"))
    assert read_target(table, "y", options.get("task"), []).classes == classes


def test_the_flags_reach_the_target(plan_of):
    frame, spelling = {"x": NOISE, "y": [10, 9, 2] * 20}, Spelling(missing=["2"])
    for flag in ({"metric": "MAE"}, {"task": "regression"}):
        plan = plan_of(frame, spelling=spelling, **flag)
        assert (plan.classes, plan.rows, plan.direction) == ([], 40, "minimize")


@pytest.mark.parametrize("target", [NOISE > 0, NOISE * 3])
def test_only_a_column_that_gives_the_target_away_draws_a_warning(plan_of, target):
    honest = NOISE + np.random.default_rng(1).normal(size=60) / 2
    [warning] = plan_of({"honest": honest, "copy": target * 2 + 1, "y": target}).warnings
    assert "--drop 'copy'" in warning


def test_categories_that_each_stand_for_one_class_draw_a_warning(plan_of):
    status = np.arange(60) % 10
    frame = {"x": NOISE, "status": [f"s{n}" for n in status], "y": status % 2}
    [warning] = plan_of(frame).warnings
    assert "--drop 'status'" in warning


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        ({"x": NOISE, "price": NOISE}, {"target": "prise"}, "did you mean 'price'"),
        ({"x": NOISE, "y": "same"}, {}, "'same' in every row"),
        ({"x": NOISE[:5], "y": NOISE[:5]}, {}, "5 rows .* at least 10"),
        ({"x": NOISE, "y": [f"n{n}" for n in range(60)]}, {}, "60 distinct values"),
        ({"x": NOISE, "y": [*NOISE[1:], "ca. 3"]}, {}, "row 61, column 'y': 'ca. 3'"),
        ({"x": ["about 3", *NOISE[1:]], "y": NOISE}, {}, "row 2, column 'x'.*--missing.*--type"),
        ({"id": range(60), "y": NOISE}, {}, "no column to learn from"),
        ({"x": NOISE, "y": NOISE}, {"metric": "acuracy"}, "did you mean 'accuracy'"),
        ({"x": NOISE, "y": NOISE}, {"metric": "f1", "task": "regression"}, "does not fit"),
        ({"x": NOISE, "y": NOISE}, {"types": ["x"]}, "COLUMN=KIND"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(
    plan_of, tmp_path, frame, options, message
):
    with pytest.raises(InputError, match=message):
        plan_of(frame, **options)
    assert not (tmp_path / "prepared").exists()


@pytest.mark.parametrize(
    ("rows", "folds", "tested"), [(500, 5, 0), (6000, 5, 600), (30_000, 1, 3000)]
)
def test_splits_are_stratified_and_apart(rows, folds, tested):
    y = (np.arange(rows) < rows // 50).astype(int)
    splits = split(Target(y, ["common", "rare"]), 10, None, seed=0)
    assert (len(splits.folds), len(splits.test)) == (folds, tested)
    for train, validation in splits.folds:
        assert sorted([*train, *validation, *splits.test]) == list(range(rows))
        assert abs(y[validation].sum() - len(validation) / 50) <= 1
        assert set(y[train[:2]]) == {0, 1}


def test_encoders_see_only_training_rows():
    columns = [Column(name="x", kind="number"), Column(name="c", kind="category", many=True)]
    shops, train = pd.Series([f"s{n % 15}" for n in range(60)]), np.arange(40)

    def encoded(numbers, categories):
        parts = features.blocks(columns, [numbers, categories])
        encoders, _ = features.fit_encoders(parts, train, NOISE[train], False, seed=0)
        return features.encode(encoders, parts, train)

    changed = encoded(np.r_[NOISE[:40], [1e6] * 20], shops.mask(shops.index >= 40, "new"))
    np.testing.assert_array_equal(encoded(NOISE, shops), changed)


def test_an_outlier_leaves_the_other_numbers_apart():
    numbers = np.r_[np.arange(99), 1e15]
    parts = features.blocks([Column(name="x", kind="number")], [numbers])
    _, inputs = features.fit_encoders(parts, np.arange(100), numbers, False, seed=0)
    assert np.diff(inputs[:, 0]).min() > 0.01


def validation_score(folder, model):
    table = PreparedTable(folder)
    *_, fitted = cross_validate(family_of(model), table, np.inf)
    return table.score(fitted.outputs)


def test_a_balanced_metric_finds_the_rare_class(plan_of, tmp_path):
    rng = np.random.default_rng(0)
    rare = np.arange(600) < 30
    frame = {"x": rng.normal(size=600) + rare, "y": rare}
    assert "--metric balanced-accuracy" in plan_of(frame).warnings[0]
    plan_of(frame, metric="balanced_accuracy")
    assert validation_score(tmp_path / "prepared", "linear") > 0.62  # 0.69 at best, 0.5 unweighted


def test_a_class_of_one_row_is_named_and_breaks_nothing(plan_of, tmp_path):
    plan = plan_of({"x": NOISE, "y": ["b", *["a", "c"] * 29, "a"]}, metric="roc-auc")
    assert "'b' (first row 2)" in plan.warnings[0]
    assert 0 < validation_score(tmp_path / "prepared", "linear") < 1


def test_each_family_learns_a_regression_and_is_stored_exactly(tmp_path):
    prepare("Diabetes", tmp_path, Options(metric="r2"))
    table = PreparedTable(tmp_path)
    for family in FAMILIES:
        fitted = next(cross_validate(family_of(family), table, np.inf))
        assert table.score(fitted.outputs) > 0.25, family
        storage.save(tmp_path / "model.skops", fitted.estimators)
        [loaded] = storage.load(tmp_path / "model.skops")
        outputs = outputs_of(loaded, table.inputs(0, "validation"), 0)
        np.testing.assert_array_equal(outputs, fitted.outputs, family)


def test_a_large_table_is_cut_to_the_budget_and_a_trial_to_its_time(plan_of, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).integers(99, size=(6000, 30))).add_prefix("x")
    plan = plan_of(frame, budget=1)
    assert "5,000 of the 6,000 rows" in plan.warnings[0]
    assert (plan.rows, plan.has_test) == (5000, True)
    job = next(cross_validate(family_of("boosted"), PreparedTable(tmp_path / "prepared"), 0)).job
    assert job.rows < 3600
    assert job.steps < 100


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("bosted", "did you mean 'boosted'"),
        ({"_name": "boosted", "tres": 5}, "did you mean 'trees'"),
        ({"_name": "network", "width": 0}, "'width' of the network"),
    ],
)
def test_a_bad_parameter_is_named(model, message):
    with pytest.raises(InputError, match=message):
        family_of(model)

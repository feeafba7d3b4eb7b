"""What is understood of a table's columns and target."""

import re

import numpy as np
import pandas as pd
import pytest

from tables.samples import LABELS, orders
from trialyard.core.errors import InputError
from trialyard.data.sheets.dialect import Dialect
from trialyard.tables.options import Options
from trialyard.tables.prepare.dataset import read_dataset

NOISE = np.random.default_rng(0).normal(size=60).round(4)


def test_columns_are_understood_and_named(read):
    dataset = read(
        orders().assign(Blank="NA", Code=lambda f: "c" + f.index.astype(str)), target="rating "
    )
    assert {column.name: column.kind for column in dataset.schema.columns} == {
        **dict.fromkeys(["Unit Price", "Weight"], "number"),
        **dict.fromkeys(["Colour", "Shop", "Size", "Gift"], "category"),
        "Ordered On": "date",
        "Note": "text",
    }
    assert (
        "Dropped: 'Order ID', 'Code' (an id); 'Country' (constant); 'Blank' (empty)."
        in dataset.lines
    )
    assert sorted(dataset.target.classes) == sorted(LABELS)
    assert (len(dataset.target.values), dataset.warnings) == (150, [])
    assert dataset.weights.tolist() == [1] * 150
    assert dataset.clusters.tolist() == list(range(150))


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
        ("time", [f"{n % 24:02}.00.00" for n in range(120)], "number"),
        ("time", [f"{n % 24}.{n % 4 * 15:02}.{n % 60:02}" for n in range(120)], "number"),
        ("day", [f"{n % 20 + 1:02}.{n % 9 + 1:02}.24" for n in range(120)], "date"),
        ("seat", [f"{n % 30}B" for n in range(120)], "category"),
        ("flat", [f"{n % 30}{'B' * (n % 4 == 0)}" for n in range(120)], "category"),
        ("sim", [8944500000000000100 + n % 12 for n in range(120)], "category"),
        ("sim", [10**24 + 10**23 * (n % 12) + 7 for n in range(120)], "category"),
        ("barcode", [4006381333931 + 17 * (n % 12) for n in range(120)], "category"),
        ("nanoseconds", [17 * 10**17 + 10**9 * (n % 40) for n in range(120)], "number"),
        ("national product", [3 ** (20 + n % 10) for n in range(120)], "number"),
        ("updates", [45_000 + n % 50 for n in range(120)], "number"),
    ],
)
def test_a_column_that_looks_like_another_kind(read, name, cells, kind):
    [column] = read({name: cells, "y": np.tile(NOISE, 2)}).schema.columns
    assert column.kind == kind


def test_long_codes_stay_apart(read):
    codes = pd.array([8944500000000000100 + n % 12 if n else None for n in range(60)], "Int64")
    [values] = read({"sim": codes, "y": NOISE}).values
    assert values.tolist() == ["", *map(str, codes[1:])]


def test_a_pandas_category_of_numbers_is_a_category(tmp_path):
    stores = pd.Categorical([n % 15 if n else None for n in range(60)])
    frame = pd.DataFrame({"store": stores, "x": NOISE, "y": pd.Categorical(np.arange(60) % 20)})
    frame.to_parquet(tmp_path / "table.parquet")
    dataset = read_dataset(tmp_path / "table.parquet", Options())
    assert [column.kind for column in dataset.schema.columns] == ["category", "number"]
    assert dataset.values[0][:3].tolist() == ["", "1", "2"]
    assert dataset.target.classes == list(map(str, range(20)))


def test_a_time_of_long_numbers_is_no_code(read):
    stamps = 1_700_000_000_123_456_789 + 10**12 * (np.arange(120) // 3)
    [column] = read({"at": stamps, "y": np.tile(NOISE, 2)}, time="at").schema.columns
    assert column.kind == "number"


def test_notes_tell_only_of_what_is_read_as_a_number(read):
    sizes = ["1", "2", "3", "4K", "2M", "3+"] * 10
    frame = {"size": sizes, "same": "5 kg", "views": [f"{n}K" for n in range(60)]}
    dataset = read(frame | {"y": ["1K", "2M"] * 30})
    assert [column.kind for column in dataset.schema.columns] == ["category", "number"]
    assert [line for line in dataset.lines if "millions" in line or "unit" in line] == [
        "In 'views', cells like '0K' count thousands, millions or billions."
    ]


def test_unique_whole_numbers_are_ids_only_by_their_name(read):
    unique = np.random.default_rng(0).permutation(10**5)[:60]
    frame = dict.fromkeys(["customerid", "Booking Ref", "amount paid"], unique) | {"y": NOISE}
    assert list(read(frame).schema.dropped) == ["customerid", "Booking Ref"]


def test_flags_keep_an_id_and_drop_a_column(read):
    frame = {"id": range(60), "x": NOISE, "y": NOISE[::-1]}
    dataset = read(frame, types=["ID=number"], drop=["X"])
    assert [column.name for column in dataset.schema.columns] == ["id"]


@pytest.mark.parametrize(
    ("target", "options", "classes"),
    [
        ([10, 9, 2] * 20, {}, ["2", "9", "10"]),
        ([10, 9, 2] * 20, {"task": "regression"}, []),
        ([0.5, 1.5, 2.25] * 20, {}, []),
        (list(range(20)) * 3, {}, []),
        (list(range(20)) * 3, {"task": "classification"}, list(map(str, range(20)))),
        (["Yes", "Yes", " yes", "No", "No", "NO "] * 10, {"merge_labels": True}, ["No", "Yes"]),
        (["1", "1.0", "2", "2.0"] * 15, {}, ["1", "2"]),
        (["1.1", "1.10", "1.2"] * 20, {"task": "classification"}, ["1.1", "1.10", "1.2"]),
        (["01", "02"] * 30, {}, ["01", "02"]),
        (["08:30", "12:00", "17:45"] * 20, {}, ["08:30", "12:00", "17:45"]),
        (["Yes", "No", "Unknown"] * 20, {}, ["No", "Unknown", "Yes"]),
        (["yes", "yes", "Y", "no", "no", "N"] * 10, {}, ["no", "yes"]),
        (["Y", "N", "F"] * 20, {}, ["F", "N", "Y"]),
        (["+", "-"] * 30, {}, ["+", "-"]),
        (["EU", "NA", "AS"] * 20, {}, ["AS", "EU"]),
        (["EU", "NA", "AS"] * 20, {"dialect": Dialect(not_missing=["NA"])}, ["AS", "EU", "NA"]),
    ],
)
def test_the_task_and_its_labels(read, target, options, classes):
    assert read({"x": NOISE, "y": target}, **options).target.classes == classes


def test_the_flags_reach_the_target(read):
    frame, dialect = {"x": NOISE, "y": [10, 9, 2] * 20}, Dialect(missing=["2"])
    for flag in ({"metric": "MAE"}, {"task": "regression"}):
        dataset = read(frame, dialect=dialect, **flag)
        assert (dataset.target.classes, len(dataset.target.values)) == ([], 40)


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
def test_bad_input_is_refused(read, frame, options, message):
    with pytest.raises(InputError, match=message):
        read(frame, **options)


def test_only_a_rare_spelling_of_a_common_label_is_merged_and_a_flag_stops_that(read):
    frame = {"x": NOISE, "y": ["Yes"] * 28 + ["yes"] * 2 + ["No"] * 30}
    merged = read(frame)
    assert np.bincount(merged.target.values).tolist() == [30, 30]
    assert merged.warnings == [
        "Read the label 'yes' (2 rows) as 'Yes'; --no-merge-labels keeps them apart."
    ]
    assert read(frame, merge_labels=False).target.classes == ["No", "Yes", "yes"]


def test_labels_whose_case_has_a_meaning_stay_apart_even_if_one_is_rare(read):
    dataset = read({"x": NOISE, "y": ["had", "hAd"] * 14 + ["hid"] * 30 + ["hId"] * 2})
    assert dataset.target.classes == ["hAd", "had", "hId", "hid"]
    assert "add --merge-labels" in dataset.warnings[0]


def test_a_large_table_is_cut_to_the_budget_and_keeps_its_rare_classes(read):
    frame = pd.DataFrame(np.random.default_rng(0).integers(99, size=(20_000, 10))).add_prefix("x")
    frame["y"] = ["one"] + ["few"] * 12 + ["a", "b"] * 9993 + ["a"]
    dataset = read(frame, budget=-3)  # starting took longer than the whole budget
    assert np.bincount(dataset.target.values)[2:].tolist() == [12, 1]
    [warning] = [one for one in dataset.warnings if "5,000 of the 20,000 rows" in one]
    more = int(re.search(r"add (\d+)s to --budget", warning)[1])
    assert len(read(frame, budget=more - 3).target.values) == 20_000


def test_a_test_file_writes_its_target_as_training_does(read):
    prices = [f"{1000 + 37 * n:,}".replace(",", ".") + ",5" for n in range(60)]
    dataset = read({"x": NOISE, "y": prices}, test={"x": [9, 10], "y": ["1.234", "2.345"]})
    assert dataset.target.values[-2:].tolist() == [1234, 2345]

"""Which rows train, validate and test, with groups, times, weights and a test file."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialyard.core.errors import InputError
from trialyard.tables.options import Options
from trialyard.tables.prepare import dataset as effort
from trialyard.tables.prepare.dataset import read_dataset
from trialyard.tables.prepare.splits import Splitter
from trialyard.tables.prepare.target import Target


def visits(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "patient": [f"P{seed}-{number}" for number in rng.integers(60, size=rows)],
            "day": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(rng.integers(200, size=rows) + 200 * seed, "D"),
            "x": rng.normal(size=rows).round(5),
            "y": rng.choice(["ill", "well"], rows, p=[0.3, 0.7]),
            "cost": rng.integers(1, 5, rows) * 1000,
        }
    )


@pytest.mark.parametrize("count", range(1, 11))
def test_random_splits_are_stratified_and_apart(count):
    y = (np.arange(6000) < 120).astype(int)
    splitter = Splitter(Target(y, ["common", "rare"]), seed=0)
    splits = splitter.split(count, splitter.test_size(None))
    assert (len(splits.folds), len(splits.test), splits.final) == (count, 600, None)
    assert len(set(splits.validation)) == len(splits.validation) == (5400 if count > 1 else 540)
    for train, validation in splits.folds:
        assert sorted([*train, *validation, *splits.test]) == list(range(6000))
        assert abs(y[validation].sum() - len(validation) / 50) <= 1
        assert set(y[train[:2]]) == {0, 1}


@settings(max_examples=150, deadline=None)
@given(
    seed=st.integers(0, 10**6),
    rows=st.integers(10, 300),
    count=st.integers(1, 10),
    share=st.sampled_from([0, 0.1, 0.5]),
    groups=st.none() | st.integers(1, 50),
    times=st.none() | st.integers(1, 50),
    is_class=st.booleans(),
)
def test_no_split_leaks_or_loses_a_class(seed, rows, count, share, groups, times, is_class):
    rng = np.random.default_rng(seed)

    def numbers(most):  # some common and some very rare
        drawn = rng.choice(most, rows, p=rng.dirichlet(np.full(most, 0.5)))
        return np.unique(drawn, return_inverse=True)[1]

    y = numbers(5)
    target = Target(y, list("abcde")[: y.max() + 1]) if is_class else Target(y + 0.5, [])
    groups, times = (most and numbers(most) for most in (groups, times))
    splitter = Splitter(target, seed, groups, times)
    splits = splitter.split(count, splitter.test_size(share))
    if not splitter.can_score(splits):
        return
    scored = [*splits.validation, *splits.test]
    assert len(set(scored)) == len(scored)
    assert (splits.final is None) == (times is None)
    assert splits.final is None or sorted(splits.final) == list(range(rows))
    pairs = splits.folds + [(train, splits.test) for train, _ in splits.folds]
    for train, held in pairs + ([] if times is None else [(splits.before_test, splits.test)]):
        assert not set(train) & set(held)
        if is_class:
            assert set(y[train[: y.max() + 1]]) == set(y)
        if groups is not None:
            assert not set(groups[train]) & set(groups[held])
        if times is not None and len(held):
            assert (times[train] >= times[held].min()).sum() <= len(splits.pinned)


def test_a_class_too_rare_for_a_tenth_is_still_validated():
    y = (np.arange(3000) < 4).astype(int)
    assert y[Splitter(Target(y, ["common", "rare"]), seed=0).split(1, 0).validation].sum() == 4


@pytest.mark.parametrize("count", [1, 4])
def test_groups_and_weights_are_not_features(read, monkeypatch, count):
    monkeypatch.setattr(effort, "fold_count", lambda *_: (count, count))
    frame = visits()
    dataset = read(frame, group="Patient", weight="cost", test_share=0.2)
    assert dataset.schema.target == "y"
    assert [column.name for column in dataset.schema.columns] == ["day", "x"]
    assert dataset.weights == pytest.approx(frame["cost"] / frame["cost"].mean())
    assert dataset.clusters.tolist() == pd.factorize(frame["patient"])[0].tolist()
    assert len(dataset.splits.test) == pytest.approx(120, abs=10)
    for train, validation in dataset.splits.folds:
        assert not set(frame["patient"][train]) & set(frame["patient"][validation])
        assert len(validation) == pytest.approx(48 if count == 1 else 120, abs=15)
    assert f"{len(dataset.splits.validation)} " in dataset.schema.measured
    assert "'patient'" in dataset.schema.measured


@pytest.mark.parametrize("time", ["day", "year,month,date", "week"])
def test_time_goes_forward(read, time):
    frame = visits().drop(columns=["patient", "cost"])
    day = frame["day"].dt
    frame = frame.assign(year=day.year, month=day.month, date=day.day)
    frame["week"] = "2020-W" + day.isocalendar().week.astype(str)
    dataset = read(frame, target="y", time=time, test_share=0.1)
    splits = dataset.splits
    assert len(splits.folds) == 3
    assert sorted([*splits.earlier, *splits.test]) == sorted(splits.final) == list(range(600))
    for train, later in [*splits.folds, (splits.earlier, splits.test)]:
        assert frame["day"][train].max() < frame["day"][later].min()
    for rows in (splits.validation, splits.test):
        assert len(set(dataset.clusters[rows])) == 20
    assert not set(dataset.clusters[splits.validation]) & set(dataset.clusters[splits.test])
    assert not {"day", "week"} & set(dataset.schema.dropped)


def test_a_class_that_comes_late_is_trained_on_and_named(read):
    frame = visits().sort_values("day", ignore_index=True)
    frame.loc[590:, "y"] = "gone"
    dataset = read(frame, target="y", time="day")
    assert all(set(frame["y"][train[:3]]) == set(frame["y"]) for train, _ in dataset.splits.folds)
    assert any("'gone' is missing from the earliest" in one for one in dataset.warnings)


def test_rows_of_no_time_or_weight_are_left_out_and_those_of_no_group_stand_alone(read):
    frame = visits()
    frame.loc[:2, "day"], frame.loc[3:4, "cost"], frame.loc[5:8, "patient"] = None, 0, None
    dataset = read(frame, target="y", time="day", weight="cost", group="patient")
    assert dataset.warnings == [
        "Left out 3 rows with no 'day', first row 2.",
        "Left out 2 rows with a 'cost' of 0, first row 5.",
    ]
    assert dataset.values[1].tolist() == frame["x"][5:].tolist()
    assert np.bincount(dataset.clusters)[dataset.clusters[:4]].tolist() == [1] * 4


def test_a_test_file_is_read_like_the_training_file_and_steers_nothing(read):
    flags = {"target": "y", "group": "patient", "time": "day", "weight": "cost"}
    test = visits(500, seed=1).assign(y=["ILL"] * 497 + ["well", "gone", None])
    alone = read(visits(), **flags)
    dataset = read(visits(), test=test.rename(columns=str.upper).iloc[:, ::-1], **flags)
    rows = dataset.splits.test
    assert rows.tolist() == list(range(600, 1098))
    assert dataset.target.values[rows].tolist() == [0] * 497 + [1]
    assert dataset.values[1][rows].tolist() == test["x"][:498].tolist()
    assert {len(one) for one in (*dataset.values, dataset.weights, dataset.clusters)} == {1098}
    assert (dataset.schema.columns, dataset.target.positive) == (alone.schema.columns, 0)
    assert dataset.splits.validation.tolist() == alone.splits.validation.tolist()
    assert sorted(dataset.splits.final) == list(range(600))
    blank, unknown = dataset.warnings
    assert blank.startswith("later.csv: Left out 1 row with no 'y'")
    assert "1 row with a label that training lacks ('gone')" in unknown


def test_a_test_file_that_overlaps_training_is_warned_of(read):
    flags = {"target": "y", "group": "patient", "time": "day", "weight": "cost"}
    test = visits()[:50].drop(columns="cost")
    test.loc[20:, "x"] += 1
    dataset = read(visits(), test=test, **flags)
    for part in ("share their 'patient'", "are no later than", "20 of the 50", "weigh the same"):
        assert part in " ".join(dataset.warnings)
    assert dataset.values[1][dataset.splits.test].tolist() == pytest.approx(test["x"][20:].tolist())


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"group": "patiant"}, "--group 'patiant' .* did you mean 'patient'"),
        ({}, {"time": "day,huor"}, "--time 'huor' is not a column"),
        ({}, {"group": "y"}, "--target and --group cannot both be 'y'"),
        ({}, {"weight": "cost", "time": "cost"}, "--weight and --time cannot both"),
        ({}, {"group": "patient", "types": ["patient=category"]}, "takes no --type"),
        ({}, {"time": "patient"}, "--time needs dates, numbers or periods"),
        ({}, {"weight": "patient"}, "row 2, column 'patient'.* not a number"),
        ({"cost": [1, -1] * 300}, {"weight": "cost"}, "row 3, column 'cost': '-1' is no weight"),
        ({"cost": [1, None] * 300}, {"weight": "cost"}, "row 3, .* is no weight"),
        ({"cost": 0}, {"weight": "cost"}, "600 rows with a 'cost' of 0"),
        ({"day": "2020-01-01"}, {"time": "day"}, "the same in every row"),
        ({"patient": "P"}, {"group": "patient"}, "needs more groups"),
        ({"patient": lambda f: f["y"]}, {"group": "patient"}, "more groups for each class"),
        ({}, {"test": visits(), "test_share": 0.1}, "give one of them"),
        ({}, {"test": visits()[:9]}, "9 of the 9 rows are copies of training rows"),
        ({}, {"split": "rondom"}, "--split 'rondom' .* did you mean 'random'"),
        ({}, {"split": "random", "time": "day"}, "give one of them"),
        ({}, {"test": visits().drop(columns="x")}, "later.csv lacks the column 'x'"),
        ({}, {"test": visits().drop(columns="y")}, "lacks the column 'y'; trialyard predict"),
        ({}, {"test": visits().assign(x="high")}, "later.csv, row 2, column 'x'"),
        ({}, {"test": visits().assign(y="new")}, "0 rows to score.*'new'"),
    ],
)
def test_a_bad_flag_or_column_is_named(read, changes, options, message):
    with pytest.raises(InputError, match=message):
        read(visits().assign(**changes), target="y", **options)


def test_the_test_file_must_be_another_file(tmp_path):
    visits().to_csv(path := tmp_path / "visits.csv")
    for test, message in ((path, "is the training file"), (tmp_path / "none", "is not a file")):
        with pytest.raises(InputError, match=message):
            read_dataset(path, Options(test=str(test)))

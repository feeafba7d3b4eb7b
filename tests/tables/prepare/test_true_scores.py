"""With no flag, a score holds on new rows, though the table has copies, groups or a leak."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tables.fits import model_of, validation_score
from trialyard.tables.prepare.splits import _equal_rows


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def noise(rng, rows):
    frame = pd.DataFrame(rng.normal(size=(rows, 4)).round(3), columns=list("abcd"))
    return frame.assign(y=rng.choice(["no", "yes"], rows))


def patients(rng, count, first=0):
    rows = noise(rng, count).loc[np.arange(count).repeat(6)].reset_index(drop=True)
    rows[list("abcd")] += (rng.normal(size=(6 * count, 4)) / 20).round(3)
    return rows.assign(patient_id=[f"P{first + at // 6}" for at in range(6 * count)])


def divides(dataset, keys):
    """Whether any split has rows of one key on both of its sides."""
    splits, keys = dataset.splits, np.asarray(keys)
    pairs = [*splits.folds, *((train, splits.test) for train, _ in splits.folds)]
    return any(set(keys[train]) & set(keys[held]) for train, held in pairs)


ORIGINALS = {
    "numbers": lambda rng: noise(rng, 200),
    "one number": lambda rng: noise(rng, 200)[["a", "y"]].drop_duplicates("a"),
    "blanks": lambda rng: noise(rng, 200).assign(a=lambda f: f["a"].where(f["b"] > 0)),
    "categories": lambda rng: (
        noise(rng, 200)[["y"]]
        .assign(**{name: rng.choice(list("pqr"), 200) for name in "abcdefgh"})
        .drop_duplicates(list("abcdefgh"))
    ),
    "one text": lambda rng: noise(rng, 200)[["y"]].assign(
        text=[" ".join(rng.choice(["red", "old", "tin", "cup", "lid"], 9)) for _ in range(200)]
    ),
}


@pytest.mark.parametrize("options", [{}, {"split": "random"}, {"group": "site"}])
@pytest.mark.parametrize("kind", ORIGINALS)
def test_copies_stay_on_one_side_of_every_split(read, rng, kind, options):
    originals = ORIGINALS[kind](rng)
    keys = rng.permutation(np.r_[: len(originals), rng.integers(len(originals), size=60)])
    frame = originals.iloc[keys].assign(row_id=np.arange(len(keys)))
    if "group" in options:
        frame["site"] = rng.integers(200, size=len(keys))
    dataset = read(frame, target="y", test_share=0.2, **options)
    assert not divides(dataset, keys)
    assert pd.Series(dataset.clusters).groupby(keys).nunique().max() == 1
    assert "of which there are 60." in dataset.schema.measured


def test_copied_noise_scores_as_noise(plan_of, tmp_path, rng):
    plan_of(pd.concat([noise(rng, 200)] * 2).sample(frac=1, random_state=0), 1)
    assert validation_score(tmp_path / "prepared", "kernel") < 0.62


@pytest.mark.parametrize("kind", ["a rule", "coarse columns", "products", "zeros"])
def test_rows_that_new_rows_will_equal_too_are_no_copies(read, rng, kind):
    product = rng.integers(25, size=1000)
    frames = {
        "a rule": {"colour": np.array(list("rgb"))[product % 3], "y": product % 3 == 0},
        "coarse columns": {name: rng.integers(4, size=1000) for name in "abcdey"},
        "products": noise(rng, 25).iloc[product].assign(y=rng.normal(size=1000)),
        "zeros": noise(rng, 1000).assign(y=lambda f: f["a"]).mul(product > 5, axis="rows") + 0,
    }
    dataset = read(frames[kind], target="y")
    assert len(set(dataset.clusters)) == 1000


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from([0.5, 1, np.nan]), st.sampled_from(["", "a"])), min_size=1)
)
def test_equal_rows_are_those_with_equal_cells(rows):
    values = [pd.Series(cells) for cells in zip(*rows, strict=True)]
    assert _equal_rows(values).tolist() == pd.factorize(pd.Series(map(repr, rows)))[0].tolist()


def test_groups_that_are_found_are_split_by_and_stay_a_feature(read, plan_of, tmp_path, rng):
    frame, new = patients(rng, 80), patients(rng, 400, first=1000)
    dataset = read(frame, target="y", test_share=0.2)
    assert not divides(dataset, frame["patient_id"])
    assert "patient_id" in [column.name for column in dataset.schema.columns]
    [warning] = dataset.warnings
    assert "for a new 'patient_id'" in warning
    assert divides(read(frame, target="y", split="random"), frame["patient_id"])

    plan_of(frame, 1, target="y")
    model = model_of(tmp_path, "forest")
    low, high = model.manifest["intervals"]["validation"]["accuracy"]
    assert low < (model.predict(new) == new["y"]).mean() < high < 0.75


def test_groups_that_leave_nothing_to_validate_on_are_named(read, rng):
    who = np.arange(240) % 12
    dataset = read(noise(rng, 240).assign(user_id=who, y=[f"c{n}" for n in who]), target="y")
    assert len(dataset.splits.validation) == 240
    assert "'user_id' are alike, but a split by that leaves nothing" in dataset.warnings[0]


def test_a_time_that_is_found_loses_no_row_and_is_no_id(read, rng):
    frame = noise(rng, 600).assign(step=np.arange(600.0), y=np.arange(600) + rng.normal(0, 30, 600))
    frame.loc[[5, 590], "step"] = np.nan
    dataset = read(frame, target="y")
    assert "step" in [column.name for column in dataset.schema.columns]
    assert sorted(dataset.splits.final) == list(range(600))
    for train, later in dataset.splits.folds:
        assert {5, 590} <= set(train)
        assert frame["step"][train].max() < frame["step"][later].min()


@pytest.mark.parametrize("others", ["a", ""])
def test_the_score_without_a_leak_is_given_too(plan_of, rng, others):
    frame = noise(rng, 500)
    frame["y"] = frame["a"] + frame["b"] > 0  # so that `a` alone gets three in four right
    plan = plan_of(frame[[*others, "y"]].assign(refunded=frame["y"]), target="y")
    assert "add --drop 'refunded'" in plan.warnings[0]
    [score] = re.findall(r"^Without 'refunded', .* accuracy of ([\d.]+) \(", plan.warnings[-1])
    assert float(score) == pytest.approx(0.75 if others else 0.5, abs=0.06)

"""Leaks, repeating ids and ordering times are noticed, and honest tables are left in peace."""

import re

import numpy as np
import pandas as pd
import pytest

ROWS = 2000
DAYS = pd.Timestamp("2021-01-01") + pd.to_timedelta(np.arange(ROWS) // 2, "D")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def advice(read):
    """The flags that the warnings ask for, and those that the split took on by itself."""

    def advice(frame, **options):
        dataset = read(frame, target="y", **options)
        roles, said = dataset.roles, " ".join(dataset.warnings)
        taken = [f"--group '{roles.group}'"] * roles.found_group
        taken += [f"--time '{roles.time_name}'"] * roles.found_time
        assert ("are alike, so the split" in said) == bool(taken)
        return re.findall(r"add (--drop '.*?')\.", said) + taken

    return advice


def features(rng, rows=ROWS):
    return pd.DataFrame(rng.normal(size=(rows, 4)).round(4), columns=list("abcd"))


@pytest.mark.parametrize("is_class", [True, False])
def test_only_a_column_that_gives_the_target_away_is_a_leak(advice, rng, is_class):
    x = rng.normal(size=60).round(4)
    y = x > 0 if is_class else x * 3
    frame = {"honest": x + rng.normal(size=60) / 2, "copy": y * 2 + 1, "y": y}
    assert advice(frame) == ["--drop 'copy'"]


def test_categories_that_each_stand_for_one_class_are_a_leak(advice, rng):
    status = np.arange(60) % 10
    frame = features(rng, 60).assign(status=[f"s{n}" for n in status], y=status % 2)
    assert advice(frame) == ["--drop 'status'"]


@pytest.mark.parametrize(("share", "filled"), [(0.2, 0.88), (0.05, 0.6), (0.9, 0.97)])
def test_a_date_that_only_one_class_has_is_a_leak(advice, rng, share, filled):
    y = rng.random(ROWS) < share
    closed = pd.Series(rng.permutation(DAYS)).where(y & (rng.random(ROWS) < filled))
    assert advice(features(rng).assign(closed=closed, y=y)) == ["--drop 'closed'"]


@pytest.mark.parametrize("share", [0.5, 0.03])
def test_a_noisy_copy_of_a_class_is_a_leak(advice, rng, share):
    y = rng.random(ROWS) < share
    copies = {"flag": y ^ (rng.random(ROWS) < 0.02), "score": y + rng.normal(0, 0.2, ROWS)}
    assert advice(features(rng).assign(**copies, y=y)) == ["--drop 'flag'", "--drop 'score'"]


def test_a_noisy_copy_of_an_amount_is_a_leak(advice, rng):
    y, noise = rng.normal(size=(2, ROWS))
    frame = {"near": y + 0.3 * noise, "scaled": 50 * y + 7 * noise, "honest": y + 0.6 * noise}
    assert advice(frame | {"y": y}) == ["--drop 'near'", "--drop 'scaled'"]


def test_imbalance_and_blanks_alone_are_no_leak(advice, rng):
    frame = features(rng)
    y = frame["a"] + rng.normal(size=ROWS) > 3.3
    rare, common = (frame["b"].where(rng.random(ROWS) < share) for share in (0.02, 0.98))
    assert advice(frame.assign(rare=rare, common=common, flag=rare.isna(), y=y)) == []


@pytest.mark.parametrize(
    ("name", "form", "count"),
    [
        ("customer_id", "{}", 1300),  # dropped as an id
        ("customer", "C{}", 200),
        ("who", "{}x", 300),
        ("V1", "{}", 20),
        ("V1", "{}", 11),
    ],
)
def test_a_repeating_id_is_noticed_until_it_is_the_group(advice, rng, name, form, count):
    who = rng.permutation(ROWS) % count
    frame = features(rng, count).iloc[who].reset_index(drop=True) + features(rng) / 10
    frame[name] = [form.format(number) for number in who]
    frame["y"] = frame["a"] + 2 * rng.normal(size=count)[who] + rng.normal(size=ROWS) > 0
    assert advice(frame) == [f"--group '{name}'"]
    assert advice(frame, group=name) == advice(frame, split="random") == []


@pytest.mark.parametrize("in_runs", [False, True])
def test_a_group_is_noticed_though_its_numbers_have_gaps(advice, rng, in_runs):
    codes = np.array([0, 1, 2, 3, 4, 5, 9, 30, 31, 700, 9000])
    uneven = np.sort(rng.choice(11, ROWS, p=np.arange(3, 14) / 88))
    who = uneven if in_runs else np.arange(ROWS) % 11
    frame = features(rng, 11).iloc[who].reset_index(drop=True) + features(rng) / 10
    y = 2 * rng.normal(size=11)[who] + rng.normal(size=ROWS)
    assert advice(frame.assign(V1=codes[who], y=y)) == ["--group 'V1'"]


def test_ordinary_categories_and_ids_that_do_not_matter_are_no_groups(advice, rng):
    city, age = rng.integers(25, size=ROWS), rng.integers(18, 70, ROWS)
    frame = features(rng).assign(city=[f"city {n}" for n in city], region=city // 5, age=age)
    frame["y"] = frame["a"] + rng.normal(size=25)[city] + age / 20 + rng.normal(size=ROWS)
    frame = frame.assign(user_id=rng.integers(300, size=ROWS), earned=age * 100 + frame["b"])
    assert advice(frame.sort_values("city")) == advice(frame.sort_values("age")) == []


@pytest.mark.parametrize("drift", ["level", "slope", "none"])
@pytest.mark.parametrize("time", ["sold", "year,month,day"])
def test_a_time_is_noticed_if_the_target_drifts(advice, rng, time, drift):
    parts = {"year": DAYS.year, "month": DAYS.month, "day": DAYS.day}
    frame = features(rng).assign(**({"sold": DAYS} if time == "sold" else parts))
    trend = np.linspace(-1.5, 1.5, ROWS)
    change = {"level": trend, "slope": trend * frame["b"], "none": 0}[drift]
    frame["y"] = frame["a"] + change + rng.normal(0, 0.7, ROWS)
    assert advice(frame) == ([] if drift == "none" else [f"--time '{time}'"])
    assert advice(frame, time=time) == advice(frame, split="random") == []


def test_the_time_of_one_year_is_its_month_and_day(advice, rng):
    days = DAYS[:730]
    frame = features(rng, 730).assign(year=days.year, month=days.month, day=days.day)
    frame["y"] = frame["a"] + np.linspace(-2, 2, 730) + rng.normal(0, 0.5, 730)
    assert advice(frame) == ["--time 'month,day'"]


def test_neither_the_time_nor_a_second_clock_is_a_leak_of_a_trend(advice, rng):
    y = np.arange(ROWS) + rng.normal(0, 5, ROWS)
    frame = pd.DataFrame({"sold": DAYS, "age": np.arange(ROWS) // 14 / 52, "y": y})
    assert advice(frame, time="sold") == []
    assert advice(frame) == ["--time 'sold'"]
    assert advice(frame.assign(gross=1.2 * y), time="sold") == ["--drop 'gross'"]


def test_copies_make_no_column_a_leak_or_a_group(advice, rng):
    frame = features(rng, 100).assign(shop=rng.choice(list("abcdefghijkl"), 100))
    assert advice(pd.concat([frame.assign(y=rng.random(100) < 0.5)] * 10)) == []

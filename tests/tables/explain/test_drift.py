"""How new rows are found to differ from the profile of the training rows."""

import json
import re

import numpy as np
import pandas as pd
import pytest

from trialyard.data.sheets.column import Column
from trialyard.tables.explain.drift import DriftDetector, DriftKind, profile_columns


def untidy(rows, seed):
    """Long tails, blanks, and a category whose values never run out."""
    rng = np.random.default_rng(seed)
    return [
        rng.lognormal(0, 1.5, rows),
        rng.exponential(1, rows) * (rng.random(rows) < 0.1),
        np.where(rng.random(rows) < 0.2, np.nan, rng.normal(size=rows)),
        pd.array([f"city {number}" for number in rng.zipf(1.5, rows)], "str"),
    ]


UNTIDY = [*(Column(name=name, kind="number") for name in "abc"), Column(name="d", kind="category")]


def findings(columns, values, profiles):
    return DriftDetector(columns, profiles).add(values, np.arange(len(values[0]))).findings()


def test_long_tails_and_rare_categories_are_no_drift():
    found = [
        findings(UNTIDY, untidy(300, 100 + seed), profile_columns(UNTIDY, untidy(1000, seed)))
        for seed in range(40)
    ]
    assert sum(map(len, found)) <= 1


def test_findings_are_typed():
    a, b, c, d = untidy(300, 1)
    c[:150], d[:120] = np.nan, "atlantis"
    found = findings(UNTIDY, [a / 1000 + 0.03, b, c, d], profile_columns(UNTIDY, untidy(1000, 0)))
    kinds = [("a", DriftKind.SHIFT), ("c", DriftKind.BLANKS), ("d", DriftKind.UNSEEN)]
    assert [(one.column, one.kind) for one in found] == kinds
    assert (found[1].count, found[1].rows, found[1].first) == (np.isnan(c).sum(), 300, 0)


def test_a_profile_spells_out_no_rare_word_or_category():
    columns = [Column(name="who", kind="category"), Column(name="note", kind="text")]
    names = pd.array([*["common"] * 10, *(f"secret{n}" for n in range(90))], "str")
    stored = json.dumps(
        [one.model_dump() for one in profile_columns(columns, [names] * 2).values()]
    )
    assert "common" in stored
    assert "secret" not in stored


def messages(kind, before, now, with_counts=True):
    columns = [Column(name="x", kind=kind)]
    before, now = (pd.array(x, "str") if kind == "category" else x * 1.0 for x in (before, now))
    profiles = profile_columns(columns, [before])
    if not with_counts:  # as up to version 3
        profiles["x"].common, profiles["x"].counts = [], None
    return [one.message for one in findings(columns, [now], profiles)]


@pytest.mark.parametrize("with_counts", [True, False])
def test_a_shift_within_the_range_is_told(with_counts):
    rng = np.random.default_rng(0)
    fares, ports = rng.lognormal(2, 0.6, (2, 1000)), rng.choice(["s", "c", "q"], (2, 1000))
    assert messages("number", *fares, with_counts) == []
    assert messages("category", *ports, with_counts) == []
    for factor, side in ((1.5, "above|at least"), (1 / 1.5, "below|at most")):
        [message] = messages("number", fares[0], fares[1, :400] * factor, with_counts)
        assert re.match(f"'x' is ({side}) .* of 400 rows: .*% of its values, against", message)
    [message] = messages("category", ports[0], ["q"] * 50, with_counts)
    assert message.startswith("'x' is 'q' in 50 of 50 rows: 100% of its values, against 3")


def test_one_value_in_every_row_is_told_however_common_or_rare_it_was():
    usual = "in 400 of 400 rows: 100% of its values, against"
    mostly = np.arange(1000) % 20 == 0
    assert messages("number", mostly, np.zeros(400)) == [f"'x' is 0 {usual} 95% in training."]
    assert messages("category", mostly, [False] * 400) == [
        f"'x' is 'False' {usual} 95% in training."
    ]
    shops = [f"shop {n % 100}" for n in range(1000)]
    assert messages("category", shops, ["shop 77"] * 400) == [
        f"'x' is 'shop 77' {usual} 1% in training."
    ]


def test_a_common_category_that_is_gone_is_told():
    shops = [f"shop {n % 50}" for n in range(700)]
    assert messages("category", [*shops, *["web"] * 300], shops) == [
        "'x' is 'web' in 0 of 700 rows: 0% of its values, against 30% in training."
    ]


def test_rows_in_parts_give_the_findings_of_the_whole():
    a, b, c, d = untidy(600, 1)
    b[450], c[300:], d[200:400] = 1e9, np.nan, "atlantis"
    values, known = [3 * a, b, c, d], profile_columns(UNTIDY, untidy(1000, 0))
    drift = DriftDetector(UNTIDY, known)
    for rows in np.split(np.arange(600), [1, 7, 250, 599]):
        drift.add([cells[rows] for cells in values], rows)
    assert drift.findings() == findings(UNTIDY, values, known)
    assert {one.kind for one in drift.findings()} == set(DriftKind)

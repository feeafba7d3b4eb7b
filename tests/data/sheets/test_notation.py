"""A new cell means what it would have meant in training, whichever cells stand beside it."""

import datetime
import functools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialyard.core.errors import InputError
from trialyard.data.sheets.column import Column
from trialyard.data.sheets.dialect import Dialect
from trialyard.data.sheets.reading import from_frame
from trialyard.tables.prepare.columns import infer_column
from trialyard.tables.prepare.target import read_target
from trialyard.tables.schema import Schema

MARCH_1, JANUARY_3 = 19783, 19725
TRAINED = {
    "percent": ["1%", "35%", "99%"],
    "points": ["0.5", "35", "99"],
    "fractions": ["0.01", "0.35", "0.9"],
    "point": ["1.5", "350.25", "2,400.75"],
    "comma": ["1,5", "350,25", "2.400,75"],
    "small point": ["0.5", "1.5", "9.25"],
    "small comma": ["0,5", "1,5", "9,25"],
    "whole": ["1", "35", "300"],
    "kg": ["1 kg", "3.5 kg", "90 kg"],
    "metres": ["1m", "3.5m", "90m"],
    "lb": ["1 lb", "3 lbs", "90 lbs"],
    "views": ["900", "35K", "1.2M"],
    "dollars": ["$1.50", "$350", "$2,400"],
    "hours": ["08:30", "12:00", "17:45"],
    "dotted hours": ["08.00.00", "12.30.00", "18.00.00"],
    "flags": [0, 1, 1],
    "day-first": ["13/02/2024", "01/03/2024", "05/06/2024"],
    "month-first": ["02/13/2024", "03/01/2024", "06/05/2024"],
    "iso": ["2024-02-13", "2024-03-01", "2024-06-05"],
    "answers": ["yes", "no", "maybe"],
    "letters": ["Y", "N", "Y"],
    "chromosomes": ["1", "X", "Y"],
    "codes": [8944500000000000100, 8944500000000000101, 8944500000000000102],
}


def table(cells, separator=None, **dialect):
    frame = pd.DataFrame({"x": pd.Series(cells, dtype=object)})
    made = from_frame(frame, "table", Dialect(**dialect))
    made.separator = separator
    return made


def trained(cells, **dialect):
    """As a bundle gives the column back."""
    column, _ = infer_column(table(cells * 4, **dialect), "x", None)
    return Column.model_validate_json(column.model_dump_json())


def released(**fields):
    """A number as a bundle of version 3 or before has it."""
    columns = [{"name": "x", "kind": "number", **fields}]
    others = {"target": "y", "header": [], "dropped": {}, "metric": "rmse", "measured": ""}
    return Schema.model_validate({"columns": columns, **others}).columns[0]


COLUMNS = {name: trained(cells) for name, cells in TRAINED.items()} | {
    "old percent": released(typical=0.5, unit=""),
    "old small": released(typical=2, unit=""),
    "old large": released(typical=900, unit=""),
    "old millions": released(typical=3e6, unit=""),
    "old with no unit": released(typical=7),
    "old large with no unit": released(typical=700_000),
    "text": Column(name="x", kind="text"),
}


@pytest.mark.parametrize(
    ("name", "cell", "expected", "note"),
    [
        ("percent", "3%", 0.03, None),
        ("percent", 0.03, 0.03, "no percent sign"),
        ("points", "3%", 3, "12% is read as 12."),
        ("fractions", "3%", 0.03, "12% is read as 0.12."),
        ("point", "1,234", 1234, None),
        ("point", "1.234", 1.234, None),
        ("point", "2,5", 2.5, None),
        ("comma", "1,234", 1.234, None),
        ("comma", "1.234", 1234, None),
        ("comma", 1.234, 1.234, None),
        ("whole", "1,234", 1234, "is read with a decimal point"),
        ("whole", "6 months", 6, "without their unit, 'months'"),
        ("whole", "900K", 900_000, "count thousands"),
        ("whole", "5m", 5, "without their unit, 'm'"),
        ("kg", "5", 5, None),
        ("metres", "5M", 5, None),
        ("lb", "5 lb", 5, None),
        ("views", "5m", 5e6, None),
        ("hours", "2:30 pm", 14.5, None),
        ("hours", datetime.timedelta(minutes=90), 1.5, None),
        ("dotted hours", "10.03.00", 10.05, None),
        ("flags", "Y", 1, None),
        ("day-first", "01/03/2024", MARCH_1, "day-first, as in training"),
        ("day-first", "01/03/2024 12.00.00", MARCH_1 + 0.5, "as in training"),
        ("month-first", "01/03/2024", JANUARY_3, "month-first, as in training"),
        ("month-first", "01.03.2024", MARCH_1, None),
        ("iso", "01.03.2024", MARCH_1, None),
        ("answers", "Y", "yes", None),
        ("answers", "n", "no", None),
        ("letters", "TRUE", "yes", None),
        ("chromosomes", "Y", "y", None),
        ("codes", 8944500000000000101, "8944500000000000101", None),
        ("old percent", "3%", 0.03, None),
        ("old large", "12%", 12, "12% is read as 12."),
        ("old large", "1,234", 1234, None),
        ("old small", "1,234", 1.234, None),
        ("old large", "900K", 900_000, "count thousands"),
        ("old millions", "5m", 5e6, "count thousands"),
        ("old large with no unit", "900K", 900_000, "count thousands"),
        ("old with no unit", "5K", 5, "without their unit, 'k'"),
    ],
)
def test_a_cell_is_read_as_in_training(name, cell, expected, note):
    alone = table([cell])
    assert list(alone.values(COLUMNS[name])) == [expected]
    assert [note in one for one in alone.notes] == [True] * bool(note)


@pytest.mark.parametrize(
    ("name", "cells", "message"),
    [
        ("percent", ["30"], "'30' has no percent sign"),
        ("percent", [30], "'30' has no percent sign"),
        ("small comma", ["1.234"], "far outside the range of training.*--decimal"),
        ("small point", ["1,234"], "far outside the range of training.*--decimal"),
        ("point", ["1,234", "2,5"], "'1,234' is not read with the decimal comma.*--decimal"),
        ("comma", ["0.5", "1.234"], "row 2.*'1.234' is not read with the decimal point"),
        ("kg", ["", "5 g"], "row 2, column 'x': '5 g' is in 'g', and training had 'kg'"),
        ("metres", ["5 ms"], "is in 'ms', and training had 'm'"),
        ("kg", ["5k"], "is in 'k', and training had 'kg'"),
        ("whole", ["6 months", "2 years"], "'2 years' is not in 'months'"),
        ("whole", ["$5", "$6", "€5"], "'€5' is not in.*one currency"),
        ("whole", ["14:30"], "is not a number"),
        ("whole", ["yes"], "is not a number"),
        ("dollars", ["€5"], r"another currency than training's '\$'"),
        ("day-first", ["01/03/2024", "02/13/2024"], "row 2.*training had day-first.*month-first"),
        ("iso", ["01/03/2024"], "--date-order"),
        ("iso", ["01/03/2024", "13/02/2024"], "--date-order"),
    ],
)
def test_a_cell_that_training_does_not_explain_is_refused(name, cells, message):
    with pytest.raises(InputError, match=message):
        table(cells).values(COLUMNS[name])


def test_a_flag_overrules_training():
    assert table(["1,234"], decimal="comma").values(COLUMNS["point"]) == [1.234]
    assert table(["1.234"], decimal="point").values(COLUMNS["comma"]) == [1.234]
    american = table(["01/03/2024"], date_order="month-first")
    assert american.values(COLUMNS["day-first"]) == [JANUARY_3]


def test_a_flag_of_training_is_stored():
    assert table(["1.234"]).values(trained(["1.250", "2.500"], decimal="comma")) == [1234]
    column = trained(["01.02.2024", "03.04.2024"], date_order="month-first")
    assert table(["01.03.2024"]).values(column) == [JANUARY_3]


def test_a_separator_shows_the_other_mark_where_only_that_fits():
    german, english = table(["1,234"], ";"), table(["1.234"], ",")
    assert german.values(COLUMNS["small point"]) == english.values(COLUMNS["small comma"]) == 1.234
    assert "'1,234' is read with a decimal comma" in german.notes[0]
    assert table(["1.234"], ";").values(COLUMNS["whole"]) == [1234]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.dates(datetime.date(2020, 1, 1), datetime.date(2029, 1, 1)), max_size=8))
def test_no_dates_show_an_order_that_training_did_not(days):
    for form in ("%d/%m/%Y", "%m/%d/%Y"):
        clear = [day for day in days if day.day > 12]
        cells = [day.strftime(form) for day in clear]
        expected = [(day - datetime.date(1970, 1, 1)).days for day in clear]
        assert table([*cells, "2024-03-01"]).values(COLUMNS["iso"]).tolist() == [*expected, MARCH_1]
        with pytest.raises(InputError, match=r"'01/03/2024' may have the day.*--date-order"):
            table([*cells, "01/03/2024"]).values(COLUMNS["iso"])


@pytest.mark.parametrize("other", ["€5", "5 £", "(¥5)"])
def test_training_refuses_a_column_of_several_currencies(other):
    cells = ["$1.50", "$350", other, "12"]
    with pytest.raises(InputError, match=r"row 3, column 'x'.*is not in '\$'.*one currency"):
        trained(cells)
    with pytest.raises(InputError, match="one currency"):
        read_target(table(cells * 5), "x", "regression", None, [])
    assert infer_column(table(cells * 4), "x", "category")[0].kind == "category"


def test_percentages_among_points_are_points_in_training_too():
    _, values = infer_column(table(["10", "35.5", "80", "12%"]), "x", None)
    assert values.tolist() == [10, 35.5, 80, 12]


CELLS = [
    *(cell for cells in TRAINED.values() for cell in cells),
    *("3%", "60%", "1,234", "1.234", "12.345", "2,5", "2.5", "5m", "5M", "12B", "6 months", "$5"),
    *("01/02/2024", "01.02.2024", "10.03.04", "N", "true", "", "n/a", "5.0", "1e3"),
    *(None, np.nan, True, 5, 5.0, 1.234, 0.03, 2**70, datetime.datetime(2024, 3, 1, 12)),
]


def read(column, cells, separator):
    try:
        return pd.Series(table(cells, separator).values(column))
    except InputError:
        return None


@functools.cache
def read_alone(name, separator):
    found = [(cell, read(COLUMNS[name], [cell], separator)) for cell in CELLS]
    return [pair for pair in found if pair[1] is not None]


@pytest.mark.parametrize("name", COLUMNS)
@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.data(), st.sampled_from([None, ";"]), st.sampled_from([1, 60]))
def test_other_cells_never_change_a_value(name, data, separator, repeats):
    column = COLUMNS[name]
    pairs = data.draw(
        st.lists(st.sampled_from(read_alone(name, separator)), min_size=2, max_size=4)
    )
    together = read(column, [cell for cell, _ in pairs] * repeats, separator)
    if together is not None:
        expected = pd.concat([value for _, value in pairs] * repeats, ignore_index=True)
        pd.testing.assert_series_equal(together, expected, rtol=1e-12)

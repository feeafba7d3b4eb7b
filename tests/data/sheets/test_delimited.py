"""What pyarrow makes of a text is what Python's own libraries make of it."""

import csv
import io
import random

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialyard.core.errors import InputError
from trialyard.data.sheets import arrays, delimited
from trialyard.data.sheets.arrays import TEXT
from trialyard.data.sheets.cell_text import fold
from trialyard.data.sheets.dates import DateParser, parse_iso_dates
from trialyard.data.sheets.delimited import DelimitedFile
from trialyard.data.sheets.dialect import Dialect
from trialyard.data.sheets.reading import from_frame, read_table

PLAIN = ["1", "007", "2.50", "", "NA", "a b", "Zoë", "2024-02-01", "x ", "\u00a0", "Total", "\\"]
QUOTED = ['"a{s}b"', '""', '"say ""hi"" "', '5" nail', '"two{n}lines"', '"{n}{n}"', '"a\nb"']
ODD = [" a", "  ", '" a"', ' "a{s}b"', '"a" ', '"a"b', '"open', '"\r"', "\0", "\ufeffa", "\x0c\x85"]


def any_file(rng):
    separator, end = rng.choice(",,;\t| "), rng.choice(["\n", "\n", "\r\n", "\r\n", "\r"])
    names = list("abcd"[: rng.randint(1, 4)])
    cells = PLAIN + rng.sample(QUOTED, rng.choice([0, 1, 3])) + rng.sample(ODD, rng.choice([0, 1]))
    lines = [separator.join(rng.choices(cells, k=len(names))) for _ in range(rng.randint(5, 30))]
    header, blank = separator.join(names), separator * (len(names) - 1)
    odd = ["", "", blank, blank, header, " ", "Source: us", f"{header}{separator}x", f'"{header}"']
    for line in rng.sample(odd, rng.choice([0, 0, 1, 2])):
        lines.insert(rng.choice([len(lines), rng.randrange(len(lines))]), line)
    above = rng.choice([[], [], ["Títle", ""], [f"sep={separator}"], [separator.join("vwxyz")]])
    text = "{n}".join([*above, header, *lines]) + "{n}" * rng.randint(0, 3)
    dialect = Dialect(
        separator=rng.choice([None, separator]),
        header_row=rng.choice([None, None, 0, len(above) + 1]),
    )
    return text.format(s=separator, n=end).encode(), dialect, rng.choice([(), names])


def outcome(path, dialect, expected):
    try:
        table = read_table(path, dialect, expected)
    except InputError as error:
        return str(error)
    return table.frame.to_dict("split"), list(table.frame.dtypes), table.notes, table.skipped


def parsed(content, separator):
    file = DelimitedFile("t.csv", content, io.BytesIO(), Dialect(separator), ())
    return sorted(
        (number, list(row.values()))
        for block in file.blocks()
        for numbers, cells in block
        for number, row in zip(numbers.tolist(), cells.to_pylist(), strict=True)
        if any(row.values())
    )


def test_rows_of_any_width_have_the_cells_and_lines_that_the_csv_module_finds(monkeypatch):
    cells = [*PLAIN, *QUOTED, " a", '" a"', ' "a{s}b"', '"a" ', '"a"b', "\x0c\x85"]
    for seed in range(300):
        rng = random.Random(seed)
        separator, end = rng.choice(",;| \u00a6"), rng.choice(["\n", "\r\n", "\r"])
        some = rng.sample(cells, 6)
        rows = (rng.choices(some, k=rng.choice([0, 1, 2, 2, 2, 5])) for _ in range(20))
        text = "".join(f"{separator.join([*row, 'z'])}{end}" for row in rows)
        text = text.format(s=separator, n=end) + end * rng.randint(0, 2)
        reader = csv.reader(io.StringIO(text, ""), delimiter=separator, skipinitialspace=True)
        expected, line = [], 1
        for row in reader:
            expected += [(line, row)] * any(row)
            line = reader.line_num + 1
        monkeypatch.setattr(delimited, "BLOCK_BYTES", rng.choice([30, 90, 2**20]))
        assert parsed(text.encode(), separator) == expected, (seed, text)


@pytest.mark.parametrize("text", ["plain", "a, b", 'a "b"', "two\nlines", " padded"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_what_pandas_writes_is_read_back(text, end):
    frame = pd.DataFrame({"n": [1.5, None], "text": text})
    assert parsed(frame.to_csv(index=False, lineterminator=end).encode(), ",")[1:] == [
        (2, ["1.5", text.lstrip()]),
        (3 + text.count("\n"), ["", text.lstrip()]),
    ]


def test_a_null_character_is_dropped():
    content = b"name,size\n" + b"a long enough name,1\n" * 99 + b"a lo\0ng one,2\nthe last,3\n"
    assert parsed(content, ",")[-2:] == [(101, ["a long one", "2"]), (102, ["the last", "3"])]


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.text("aZ ~\t\n\x1c\x7f\u00a0ßİ\u2019") | st.text()))
def test_texts_fold_alike(texts):
    assert arrays.fold_all(pd.Series(texts, dtype=TEXT), set()).to_pylist() == [
        fold(text) for text in texts
    ]


def test_pyarrow_knows_the_same_spaces():
    characters = [chr(code) for code in range(0xD800)]
    assert pc.utf8_is_space(characters).to_pylist() == [one.isspace() for one in characters]


def test_plain_dates_are_the_same_days():
    seconds = np.random.default_rng(0).integers(-(10**10), 10**10, 200)
    stamps = pd.Series(seconds.astype("datetime64[s]"))
    forms = ["%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%dt%H:%M:%S", ""]
    texts = pd.Series([one.strftime(forms[at % 4]) for at, one in enumerate(stamps)], dtype=TEXT)
    np.testing.assert_array_equal(parse_iso_dates(texts), DateParser(texts).days(True))
    for wrong in ("2023-02-29", "2024-13-01", "2024-01-01 24:00", "2024-01-01 23:59:60"):
        assert parse_iso_dates(pd.Series([wrong], dtype=TEXT)) is None


def test_a_long_column_of_distinct_cells_keeps_its_order(monkeypatch):
    monkeypatch.setattr(arrays, "CELLS_PER_THREAD", 100)
    cells = [*(f"Word  {number}" for number in range(2500)), "N/A", "word 7"]
    expected = [*(f"word {number}" for number in range(2500)), "", "word 7"]
    assert from_frame(pd.DataFrame({"x": cells}), "").texts("x").tolist() == expected

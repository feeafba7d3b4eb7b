"""Each fast way to read gives exactly what the careful way does."""

import random

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialyard.core.errors import InputError
from trialyard.data.sheets import arrays, layout
from trialyard.data.sheets import delimited as regular
from trialyard.data.sheets import dialect as limits
from trialyard.data.sheets.cell_text import fold
from trialyard.data.sheets.dates import DateParser, parse_iso_dates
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


def test_pyarrow_finds_the_same_cells_rows_notes_and_errors(tmp_path, monkeypatch):
    path, columns, used = tmp_path / "table.csv", regular.columns, []

    def watched(*args):
        used.append((result := columns(*args)) is not None)
        return result

    # Small files then have a head, several blocks and, now and then, too many rows.
    monkeypatch.setattr(layout, "HEAD", 5)
    monkeypatch.setattr(limits, "MAX_ROWS", 29)
    for seed in range(500):
        rng = random.Random(seed)
        content, dialect, expected = any_file(rng)
        path.write_bytes(content)
        monkeypatch.setattr(regular, "BLOCK_BYTES", rng.randint(40, 90))
        monkeypatch.setattr(regular, "regular_columns", watched)
        fast = outcome(path, dialect, expected)
        monkeypatch.setattr(regular, "regular_columns", lambda *_: None)
        assert fast == outcome(path, dialect, expected), (seed, content)
    assert 120 < sum(used) < len(used) - 120


@pytest.mark.parametrize("text", ["plain", "a, b", 'a "b"', "two\nlines", " padded"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_what_pandas_writes_is_regular(text, end):
    frame = pd.DataFrame({"n": [1.5, None], "text": text})
    content = frame.to_csv(index=False, lineterminator=end).encode()
    numbers, cells = regular.columns(content, ",", '"', first=2, width=2)
    assert numbers.tolist() == [2, 3 + text.count("\n")]
    assert cells.to_pydict() == {"0": ["1.5", ""], "1": [text.lstrip()] * 2}


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.text("aZ ~\t\n\x1c\x7f\u00a0ßİ\u2019") | st.text()))
def test_texts_fold_alike(texts):
    assert arrays.fold_all(pd.Series(texts, dtype="str"), set()).tolist() == [
        fold(text) for text in texts
    ]


def test_pyarrow_knows_the_same_spaces():
    characters = [chr(code) for code in range(0xD800)]
    assert pc.utf8_is_space(characters).to_pylist() == [one.isspace() for one in characters]


def test_plain_dates_are_the_same_days():
    seconds = np.random.default_rng(0).integers(-(10**10), 10**10, 200)
    stamps = pd.Series(seconds.astype("datetime64[s]"))
    forms = ["%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%dt%H:%M:%S", ""]
    texts = pd.Series([one.strftime(forms[at % 4]) for at, one in enumerate(stamps)])
    np.testing.assert_array_equal(parse_iso_dates(texts), DateParser(texts).days(True))
    for wrong in ("2023-02-29", "2024-13-01", "2024-01-01 24:00", "2024-01-01 23:59:60"):
        assert parse_iso_dates(pd.Series([wrong])) is None


def test_a_long_column_of_distinct_cells_keeps_its_order(monkeypatch):
    monkeypatch.setattr(arrays, "CELLS_PER_THREAD", 100)
    cells = [*(f"Word  {number}" for number in range(2500)), "N/A", "word 7"]
    expected = [*(f"word {number}" for number in range(2500)), "", "word 7"]
    assert from_frame(pd.DataFrame({"x": cells}), "").texts("x").tolist() == expected

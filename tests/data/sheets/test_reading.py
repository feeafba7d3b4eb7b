"""Files as people save them read like clean ones, and what is ambiguous is named."""

import csv
import datetime
import gzip
import io
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialyard.core.errors import InputError
from trialyard.data.sheets import dialect as limits
from trialyard.data.sheets.column import Column
from trialyard.data.sheets.dialect import Dialect
from trialyard.data.sheets.reading import from_frame, read_table

CLEAN = "name,size,day\nZoë,1.5,2024-02-13\nBo,1234.25,2024-03-01\nAl,,2024-12-31\n"
DAYS = [19766, 19783, 20088]
TITLED = "Sales, by day\nExported,2024-05-01\n\n"
SPELLINGS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-le"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bars": CLEAN.replace(",", " | "),
    "hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": TITLED + CLEAN,
    "padded title": "Sales,,\n,,\n" + CLEAN,
    "groups": "Who,What,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "empty columns": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "totals": CLEAN + "Total,1235.75,\n\nSource: our books\n",
    "a line as one cell": CLEAN.replace("Bo,1234.25,2024-03-01", '"""Bo"",1234.25,2024-03-01"'),
    "joined": CLEAN.replace("Al,", "name,size,day\nAl,"),
    "german": "Name ;SIZE;Day\nZoë;1,5;13.02.2024\nBo;1.234,25;01.03.2024\nAl;k.A.;31.12.2024\n",
    "american": 'name, size, day\nZoë, $1.50, 2/13/24\nBo, "$1,234.25", 3/1/24\nAl, N/A, 12/31/24',
    "named": 'name,size,day\nZoë,1.5 g,13 Feb 2024\nBo,1 234.25 g,"March 1, 2024"\nAl,-,31-Dec-24',
}


@pytest.fixture
def read(tmp_path):
    def read(content, expected=(), **dialect):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, Dialect(**dialect), expected)

    return read


def column(*cells, **dialect):
    return from_frame(pd.DataFrame({"x": cells}), "table", Dialect(**dialect))


def assert_clean(table):
    assert [name.lower() for name in table.frame] == ["name", "size", "day"]
    assert table.texts(table.find("name")).tolist() == ["zoë", "bo", "al"]
    np.testing.assert_array_equal(table.numbers(table.find("size")), [1.5, 1234.25, np.nan])
    assert table.dates(table.find("day")).tolist() == DAYS


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("expected", [(), ["size"]])
def test_a_spelling_reads_like_the_clean_file(read, name, expected):
    assert_clean(read(SPELLINGS[name], expected))


def test_a_workbook_with_notes_a_title_and_mixed_cells(read):
    rows = [
        [],
        [None, "Sales"],
        [None, "name", "size", "day"],
        [None, "Zoë", "1,5", datetime.date(2024, 2, 13)],
        [None, "Bo", 1234.25, 45352],
        [None, "Al", "#DIV/0!", "2024-12-31"],
    ]
    content = workbook(Notes=[["Read me"]], Data=rows)
    assert_clean(table := read(content))
    assert list(table.frame.index) == [4, 5, 6]
    assert "Read sheet 'Data', not 'Notes'" in table.notes[0]
    assert list(read(content, sheet="notes").frame) == ["Read me"]
    with pytest.raises(InputError, match=r"no sheet 'Sums'; it has .*'Data'"):
        read(content, sheet="Sums")


def test_parquet_with_decimals_categories_and_an_index(read):
    frame = pd.DataFrame(
        {
            "name": pd.Categorical(["Zoë", "Bo", "Al"]),
            "size": [Decimal("1.5"), Decimal("1234.25"), None],
            "day": [datetime.date(1970, 1, 1) + datetime.timedelta(day) for day in DAYS],
        },
        index=[5, 3, 9],
    )
    assert_clean(read(frame.to_parquet()))


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1252", ["Müller", "España", "Århus", "naïve", "Größe", "£5", "€5", "m²", "it\u2019s"]),
        ("cp1252", ["BLÉ ", "JOSÉ", "ZOË ", "MALMÖ", "PIÙ ", "Ø Preis"]),
        ("utf-16", ["Zoë", "東京"]),
    ],
)
@pytest.mark.parametrize(("plain_rows", "repeats"), [(0, 1), (0, 40), (1_000, 1)])
def test_an_encoding_is_detected_and_named(read, encoding, texts, plain_rows, repeats):
    for text in texts:
        content = "city,n\n" + f"{'Bern ' * 60},1\n" * plain_rows + f"{text},2\n" * repeats
        table = read(content.encode(encoding))
        assert table.frame["city"].tolist()[plain_rows:] == [text] * repeats
        assert "is not UTF-8, and was read as" in table.notes[0]
    assert f"read as {encoding};" in table.notes[0]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Białystok Łódź Dvořák Győr"),
        ("cp1257", "Rīga Šiauliai Liepāja Klaipėda"),
    ],
)
def test_another_code_page_draws_the_note_and_is_read_with_the_flag(read, encoding, text):
    content = f"city,n\n{text},2\n".encode(encoding)
    assert read(content).notes == [
        "table.csv is not UTF-8, and was read as cp1252; --encoding changes that."
    ]
    assert read(content, encoding=encoding).frame["city"].tolist() == [text]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Москва"),
        ("cp932", "東京都の天気です"),
        ("cp949", "서울특별시"),
        ("gb18030", "北京市"),
    ],
)
def test_another_script_is_refused_without_the_flag_and_never_garbled(read, encoding, text):
    content = f"city,n\n{text},2\n".encode(encoding)
    with pytest.raises(InputError, match=r"line 2: this is not cp1252.*--encoding"):
        read(content)
    assert read(content, encoding=encoding).frame["city"].tolist() == [text]


def test_utf_8_with_a_broken_byte_is_refused_and_never_garbled(read):
    with pytest.raises(InputError, match="nor is the file sound UTF-8"):
        read("a,b\nZoë,Köln\nJosé,Århus\n".encode() + b"x,caf\xe9\n")


def test_a_byte_that_the_given_encoding_lacks_is_named_by_its_line(read):
    with pytest.raises(InputError, match=r"line 602: this is not utf-8.*--encoding"):
        read(("a,b\n" + "é,ß\n" * 600).encode() + b"x,\xff\n", encoding="utf-8")


def test_utf8_and_a_given_encoding_draw_no_note(read):
    for content in (CLEAN, CLEAN.encode("utf-8-sig"), "a,b\n1,2", "a,b\n1,2\n"):
        assert read(content).notes == []
    table = read(CLEAN.encode("mac-roman"), encoding="mac-roman")
    assert_clean(table)
    assert table.notes == []


@pytest.mark.parametrize(
    "texts", [['"Hi, he said', "ok"], ['"Hi', 'a 12"'], ['"Hi" he said', "ok"]]
)
def test_a_tab_separated_file_that_quotes_nothing(read, texts):
    content = "label\ttext\n" + "".join(f"spam\t{text}\n" for text in texts)
    assert read(content).frame["text"].tolist() == texts


def test_one_column_keeps_its_decimal_commas(read):
    assert read("size\n1,5\n2,5\n", ["size"]).numbers("size").tolist() == [1.5, 2.5]


def test_short_rows_and_repeated_names_are_told(read):
    table = read("a,a,b\n1,2,3\n4,5\n6,7,8\n")
    assert table.frame.to_dict("list") == {
        "a": ["1", "4", "6"],
        "a (2)": ["2", "5", "7"],
        "b": ["3", "", "8"],
    }
    assert "first in row 3" in table.notes[0]
    assert read("a,b\n1,2\n,\n3,4\n\n").notes == ["Skipped 1 empty row, first row 3."]


def test_a_file_with_no_header_needs_a_flag(read):
    with pytest.raises(InputError, match=r"row 1: these are values.*--header-row 0"):
        read("5.1,3.5,a\n4.9,3.0,b\n")
    assert read("5.1,3.5,a\n4.9,3.0,b\n", header_row=0).numbers("column1").tolist() == [5.1, 4.9]
    with pytest.raises(InputError, match="--header-row 0"):
        read("39,State,Male,low\n50,Private,Male,high\n38,Private,Female,low\n")
    assert list(read("0,1,2,y\n0.5,0.1,3,a\n").frame) == ["0", "1", "2", "y"]


def test_numbers_with_no_header_may_stand_below_a_title(tmp_path):
    (tmp_path / "rows.csv").write_text("Readings\n# of May\n\n5.1,3.5,1.4\n4.9,3.0,1.3\n")
    table = read_table(tmp_path / "rows.csv", headerless=True)
    assert table.numbers("column1").tolist() == [5.1, 4.9]
    assert table.notes == ["The table starts in row 4; skipped 2 rows."]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"a,b\n1,2\n3,4,5\n6,7\n", "row 3: 3 cells, but the header has 2"),
        (b'a,b\n1,"x\n2,y\n3,z\n', "row 2: a quote opens"),
        (b"a,b\n1,2\nx,\x81\xe9\n", "line 3: this is not cp1252.*--encoding"),
        (bytes(range(256)) * 9, "not a table"),
        (b"PK\x03\x04 cut short", "not a readable xlsx"),
        (b"PAR1\x15 cut short", "not a readable Parquet"),
        (b"a,b\n" + b"1,2\n" * (limits.MAX_ROWS + 200), "more rows than the limit of 2,000,000"),
        (b"a," * limits.MAX_COLUMNS + b"a\n", "more columns than the limit of 4,000"),
        (workbook(Data=[["a"], *[[]] * 9000, {"XFD": 1}]), "more columns than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_numbers_in_every_dress():
    cells = ["(12.5)", "\u22123", "7-", "1'000", ".5", "1E3", "\uff11\uff12", "€ 4", "inf", "?"]
    expected = [-12.5, -3, -7, 1000, 0.5, 1000, 12, 4, np.nan, np.nan]
    np.testing.assert_array_equal(column(*cells).numbers("x"), expected)
    np.testing.assert_array_equal(column("-999.0", "1", missing=["-999"]).numbers("x"), [np.nan, 1])
    with pytest.raises(InputError, match="row 1, column 'x': '5 kg' is not a number"):
        column("5 kg", "5 g").numbers("x")
    assert column("12%", "0", "250 %").numbers("x").tolist() == [0.12, 0, 2.5]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["900K", "1.1k"], [900_000, 1100]),
        (["900", "5k", "1.2M", "2B"], [900, 5000, 1.2e6, 2e9]),
        (["$5m", "($1.5m)", "3 Mio. $"], [5e6, -1.5e6, 3e6]),
        (["1.5B", "7B"], [1.5e9, 7e9]),
    ],
)
def test_thousands_and_millions_are_multiplied(cells, expected):
    table = column(*cells)
    assert table.numbers("x").tolist() == expected
    assert "count thousands, millions or billions" in table.notes[0]


def test_a_unit_is_taken_off_and_named():
    for cell, unit in (("5m", "m"), ("5 K", "k"), ("5 B", "b")):
        table = column(cell)
        assert table.numbers("x") == [5]
        assert table.notes == [f"The numbers in 'x' are read without their unit, '{unit}'."]
    with pytest.raises(InputError, match="'5m' is not a number"):
        column("900", "5m").numbers("x")


@pytest.mark.parametrize(
    "units", [",cm,", "(text),[1000 t],yyyy-mm-dd", "Units,m/s,-", ",%,", ",-,-"]
)
def test_a_row_of_units_is_skipped(read, units):
    assert_clean(table := read(CLEAN.replace("\n", f"\n{units}\n", 1)))
    assert table.notes[0].startswith("Skipped row 2, which holds units")


@pytest.mark.parametrize("first", ["Cy,large,", "M,,", "Cy,n/a,-", "Cy,m,2024-01-01", ",1,"])
def test_a_first_row_of_data_is_not_taken_for_units(read, first):
    assert len(read(CLEAN.replace("\n", f"\n{first}\n", 1)).frame) == 4


def test_an_ambiguous_number_is_settled_or_refused(read):
    with pytest.raises(InputError, match=r"row 2, column 'x': '1,234'.*--decimal"):
        column("7", "1,234").numbers("x")
    with pytest.raises(InputError, match="--decimal"):
        read("a;b\n1.234;x\n").numbers("a")
    assert column("1,234", decimal="comma").numbers("x") == [1.234]
    assert column("1,234", decimal="point").numbers("x") == [1234]
    assert column("1.234").numbers("x") == [1.234]
    assert read("a;b\n1.234;0,5\n").numbers("a") == [1234]


def test_dollars_and_pounds_have_their_comma_between_thousands():
    assert column("$950", "$1,234").numbers("x").tolist() == [950, 1234]
    assert column("(£2,000)").numbers("x").tolist() == [-2000]
    with pytest.raises(InputError, match="--decimal"):
        column("€1,234").numbers("x")


def test_times_of_day_and_durations_are_hours():
    cells = ["14:30", "14:30:00", "2:30 PM", "12:15 a.m.", "12:00pm", "26:00:36", "n/a"]
    np.testing.assert_allclose(column(*cells).numbers("x"), [*[14.5] * 3, 0.25, 12, 26.01, np.nan])


def test_a_short_dotted_date_is_read_where_a_date_is_expected(read):
    assert column("1.3.24").dates("x").tolist() == [DAYS[1]]
    with pytest.raises(InputError, match="--date-order"):
        read("day,version\n01/03/2024,1.2.10\n").dates("day")


def test_an_ambiguous_date_is_settled_or_refused(read):
    with pytest.raises(InputError, match=r"row 1, column 'x': '01/03/2024'.*--date-order"):
        column("01/03/2024").dates("x")
    assert column("01/03/2024", date_order="day-first").dates("x") == [DAYS[1]]
    assert read("a,b\n01/03/2024,13/02/2024\n").dates("a") == [DAYS[1]]
    for wrong in ("02/13/2024", "2024-02-30", "soon"):
        with pytest.raises(InputError, match=r"row 1, .* is not a date"):
            column(wrong, date_order="day-first").dates("x")


def test_dates_in_far_years():
    days = column("31/12/9999", "1500-03-01", "13/02/2024").dates("x")
    assert (
        days.tolist()
        == np.array(["9999-12-31", "1500-03-01", "2024-02-13"], "M8[D]").astype(int).tolist()
    )
    with pytest.raises(InputError, match="is not a date"):
        column("9999-02-30").dates("x")


def test_times_and_offsets():
    noon = ["2024-03-01T12:00:00Z", "2024-03-01 17:30+05:30", "2024/3/1 12:00 PM", "45352.5"]
    assert column(*noon).dates("x").tolist() == [DAYS[1] + 0.5] * 4


def test_rarer_spellings_of_a_date():
    cells = ["2024\u5e743\u67081\u65e5", "03/2024", "3/2024", "Fri Mar  1 00:00:00 +0000 2024"]
    assert column(*cells).dates("x").tolist() == [DAYS[1]] * 4


def test_categories_ignore_spelling():
    cells = [" Café  Noir", "CAFE\u0301 NOIR", "01", "1.0", "TRUE", "2,50", "2.5", "N/A"]
    categories = column(*cells).values(Column(name="x", kind="category"))
    assert categories.tolist() == [*["café noir"] * 2, *"111", "2.5", "2.5", ""]


@settings(max_examples=30)
@given(st.lists(st.integers(-(10**11), 10**11), min_size=1), st.sampled_from([",.", ".,", " ,"]))
def test_any_amount_reads_back(cents, marks):
    cells = [f"{cent / 100:,.2f}".translate(str.maketrans(",.", marks)) for cent in cents]
    assert column(*cells).numbers("x").tolist() == [cent / 100 for cent in cents]


@settings(max_examples=20)
@given(
    st.lists(st.dates(datetime.date(1900, 1, 1), datetime.date(2200, 1, 1))),
    st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %B %Y", "%b %d, %Y"]),
)
def test_any_date_reads_back(dates, form):
    dates = [*dates, datetime.date(2024, 2, 13)]
    days = column(*(date.strftime(form) for date in dates)).dates("x")
    assert days.tolist() == [(date - datetime.date(1970, 1, 1)).days for date in dates]


@settings(max_examples=30)
@given(st.lists(st.text('ab ,;|\t"\né', max_size=8), min_size=1), st.sampled_from(",;\t|"))
def test_any_quoted_text_reads_back(tmp_path_factory, texts, separator):
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([("n", "text"), *enumerate(texts)])
    assert read_table(path, expected=["n", "text"]).frame["text"].tolist() == texts


@settings(max_examples=60)
@given(st.text('a1.,;"\n\r /-\x00é').map(str.encode) | st.binary())
def test_any_bytes_are_read_or_refused(tmp_path_factory, content):
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_bytes(content)
    try:
        table = read_table(path)
    except InputError:
        return
    assert table.frame.columns.is_unique
    assert table.frame.index.is_monotonic_increasing

"""A file in chunks has exactly the rows, notes and errors that it has when it is read whole."""

import gzip
import os
import random
import threading

import numpy as np
import pandas as pd
import pytest

from tables.samples import orders
from tests.data.sheets.test_delimited import any_file, outcome
from tests.serving.bundles import ORDERS, RELEASED
from trialyard import load_model
from trialyard.core.errors import InputError
from trialyard.data.sheets import delimited, layout, reading
from trialyard.data.sheets import dialect as limits
from trialyard.data.sheets.dialect import Dialect
from trialyard.data.sheets.reading import read_chunks, read_table
from trialyard.models.bundles.model import collected_notes
from trialyard.serving.predictions import as_csv


@pytest.fixture
def small(monkeypatch):
    def small(block_bytes, tail=12):
        monkeypatch.setattr(delimited, "BLOCK_BYTES", block_bytes)
        monkeypatch.setattr(reading, "PARQUET_CELLS", block_bytes)
        monkeypatch.setattr(reading, "TAIL", tail)
        monkeypatch.setattr(layout, "TAIL", tail)

    return small


def joined(path, dialect=None, expected=()):
    try:
        tables = list(read_chunks(path, dialect, expected))
    except InputError as error:
        return str(error), 0
    frame, last = pd.concat([table.frame for table in tables]), tables[-1]
    return (frame.to_dict("split"), list(frame.dtypes), last.notes, last.skipped), len(tables)


def test_any_text_is_read_alike_wherever_it_is_cut(tmp_path, monkeypatch, small):
    path, in_parts = tmp_path / "table.csv", 0
    monkeypatch.setattr(layout, "HEAD", 5)
    for seed in range(500):
        rng = random.Random(seed)
        content, dialect, expected = any_file(rng)
        if dialect.separator in (
            None,
            "\t",
            " ",
        ):  # earlier rows have a say in guesses about these
            continue
        path.write_bytes(content + b"\n" + content * 3)
        small(rng.randint(150, 250))
        found, count = joined(path, dialect, expected)
        whole = outcome(path, dialect, expected)
        are_refused = isinstance(found, str) and isinstance(whole, str)  # for either of two faults
        assert found == whole or are_refused, (seed, content)
        in_parts += count > 1
    assert in_parts > 50


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_encoding_is_found_though_the_start_is_ascii(
    tmp_path, small, encoding, separator, pack
):
    names = ["plain"] * 150 + ["Zoë Müller", 'two\r\n"lines"', "Café £5"] * 50
    text = pd.DataFrame({"n": range(300), "name": names}).to_csv(index=False, sep=separator)
    (path := tmp_path / "t").write_bytes(pack(f"{text}Total{separator}\n".encode(encoding)))
    small(500)
    found, count = joined(path)
    assert (found, count > 3) == (outcome(path, None, ()), True)
    assert [name for _, name in found[0]["data"]] == names


def test_a_pipe_and_a_parquet_file_come_in_chunks(tmp_path, small):
    frame, pipe = orders(300).astype({"Shop": "category"}), tmp_path / "pipe"
    frame.to_parquet(tmp_path / "t.parquet")
    small(1000)
    parts = [table.frame for table in read_chunks(tmp_path / "t.parquet")]
    pd.testing.assert_frame_equal(pd.concat(parts), read_table(tmp_path / "t.parquet").frame)
    os.mkfifo(pipe)
    writer = threading.Thread(target=pipe.write_text, args=[frame.to_csv(index=False)])
    writer.start()
    found, count = joined(pipe)
    writer.join()
    assert (len(found[0]["data"]), min(count, len(parts)) > 2) == (300, True)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (b'1,"open\n' + b"1,2\n" * 900, "row 302: a quote opens"),
        (b"1," + b"x" * 9000, "row 302: over 2,000 characters"),
        (b"1,2,3\n", "row 302: 3 cells"),
        (b"1,\xff\n", "line 302: this is not utf-8"),
    ],
    ids=range(4),
)
def test_a_late_fault_is_named_by_its_row(tmp_path, monkeypatch, small, rest, message):
    (tmp_path / "t.csv").write_bytes(b"a,b\n" + b"1,2\n" * 300 + rest)
    small(200)
    monkeypatch.setattr(delimited, "MAX_ROW_BYTES", 2000)
    assert message in joined(tmp_path / "t.csv", Dialect(encoding="utf-8"))[0]


@pytest.mark.parametrize("header", [True, False])
def test_predict_takes_more_rows_than_a_table_may_have(tmp_path, monkeypatch, small, header):
    new = orders(600, seed=5).drop(columns="Rating")
    new.loc[400:, "Colour"] = "Pink"
    lines = new.to_csv(index=False, header=header).splitlines()
    (path := tmp_path / "new.csv").write_text("\n".join([*lines[:450], "", *lines[450:]]))
    model = load_model(ORDERS.parents[1] / "version_3/bundle")
    model.dialect = Dialect(header_row=None if header else 0)

    def predicted():
        with collected_notes() as notes:
            text = b"".join(as_csv(model, path, keep=["Order ID"])).decode()
        return pd.Series(text.splitlines()).str.split(",", expand=True), notes

    whole, notes = predicted()
    small(5000)
    monkeypatch.setattr(limits, "MAX_ROWS", 200)
    in_chunks, same_notes = predicted()
    assert (in_chunks[[0, 1]].equals(whole[[0, 1]]), same_notes) == (True, notes)
    np.testing.assert_allclose(
        *(x.iloc[1:, 2:].astype(float) for x in (in_chunks, whole)), atol=1e-4
    )
    assert any("unseen category in 200 of 600 rows" in one for one in notes)


def test_a_network_takes_them_too(tmp_path, monkeypatch, small):
    model, numbers = (
        load_model(RELEASED / "architecture"),
        np.random.default_rng(0).random((500, 10)),
    )
    frame = pd.DataFrame(numbers, columns=model.preprocessing.columns).round(5)
    frame.to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
    small(3000)
    monkeypatch.setattr(limits, "MAX_ROWS", 200)
    np.testing.assert_allclose(model.predict(tmp_path / "new.csv"), model.predict(frame), rtol=1e-5)


def test_no_chunk_settles_the_order_of_dates_for_the_later_ones(small, tmp_path):
    """The model was trained on dates like 2024-02-13, so only a flag can give an order."""
    small(2000)
    days = pd.to_datetime([f"2024-02-{day}" for day in range(13, 23)] * 29 + ["2024-03-01"] * 10)
    rows, model = orders(300).assign(**{"Ordered On": days}), load_model(ORDERS)
    rows.to_csv(tmp_path / "new.csv", index=False, date_format="%m/%d/%Y")
    with pytest.raises(InputError, match=r"row 292.*'03/01/2024'.*--date-order"):
        model.predict(tmp_path / "new.csv")
    model.dialect = Dialect(date_order="month-first")
    np.testing.assert_allclose(
        model.predict_proba(tmp_path / "new.csv"), model.predict_proba(rows), atol=1e-5
    )

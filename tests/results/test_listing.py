"""`trialyard results` and `load_results`."""

import csv
import io
import json
import math

import pytest

import trialyard
from tests.results.stored import Stored

TEXT = '=cmd|"é,\n[bold]\x1b[2J'


@pytest.fixture
def folder(tmp_path):
    stored = Stored(tmp_path / "mixed", "minimize", experimentName="\x1b[31mred")
    stored.trial({"name": TEXT, "score": -1}, {"default": 0.5, "loss": math.nan}, [math.inf, 0.5])
    stored.trial({"net": {"_name": "mlp", "width": 8}, "score": -2}, 0.25)
    stored.trial({}, math.nan)
    stored.trial({}, curve=[0.1], status="EARLY_STOPPED")
    stored.trial({}, status="FAILED", message="Exit code 1.\n@oops \x1b[2J")
    return stored.save()


def test_json_is_strict_and_exact(lab, folder):
    output = lab.run("trialyard", "results", folder, "--format", "json").stdout
    rows = json.loads(output, parse_constant=pytest.fail)

    assert [row["number"] for row in rows] == [1, 0, 3, 2, 4]
    assert rows[1] == {
        "id": "t0",
        "number": 0,
        "status": "SUCCEEDED",
        "parameters": {"name": TEXT, "score": -1},
        "score": 0.5,
        "metrics": {"default": 0.5, "loss": None},
        "curve": [None, 0.5],
        "seconds": 1,
        "error": None,
    }


def test_the_table_marks_each_ending_and_keeps_text_as_text(lab, folder):
    output = lab.run("trialyard", "results", folder).stdout
    title, _, _, *rows = output.splitlines()

    assert "\x1b" not in output
    assert title.endswith("lower scores are better")
    assert [row.split()[2] for row in rows] == ["succeeded"] * 2 + ["stopped", "diverged", "failed"]
    assert r"\n[bold]\x1b[2J" in rows[1]
    assert rows[4].endswith(r"@oops \x1b[2J")


def test_csv_holds_no_formula(lab, folder):
    output = lab.run("trialyard", "results", folder, "--format", "csv").stdout
    rows = list(csv.DictReader(io.StringIO(output)))

    assert [row["score"] for row in rows] == ["0.25", "0.5", "0.1", "", ""]
    assert (rows[0]["net"], rows[0]["net.width"], rows[0]["parameters.score"]) == ("mlp", "8", "-2")
    assert rows[1]["name"] == "'=cmd|\"é,\n[bold]\\x1b[2J"
    assert rows[4]["error"].startswith("'@oops")


def test_results_load_no_heavy_library(lab, folder):
    lab.env["PYTHONPROFILEIMPORTTIME"] = "1"
    output = lab.run("trialyard", "results", folder, "--top", 1, "--format", "json")
    imported = {line.rpartition("|")[2].strip() for line in output.stderr.splitlines()}

    assert len(json.loads(output.stdout)) == 1
    assert "sqlite3" in imported
    assert not imported & {"nni", "numpy", "pandas", "optuna", "torch"}


def test_a_notebook_gets_a_column_for_each_parameter(folder, tmp_path):
    frame = trialyard.load_results(folder)

    assert list(frame.number) == [1, 0, 3, 2, 4]
    assert (frame.score.min(), frame.score.isna().sum()) == (0.1, 2)
    assert (frame.name[1], frame["net.width"][0]) == (TEXT, 8)
    assert frame.attrs["direction"] == "minimize"
    assert trialyard.load_results(Stored(tmp_path / "new").save()).empty

    odd = Stored(tmp_path / "odd")
    odd.trial({"\udce9": "caf\udce9"}, 1)  # as Python reads a Latin-1 file name
    assert trialyard.load_results(odd.save())["\udce9"][0] == "caf\udce9"

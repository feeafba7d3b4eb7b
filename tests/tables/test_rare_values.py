"""A bundle spells out no rare category or word, and still learns from them."""

import json
import zipfile

import numpy as np
import pandas as pd
import pytest

from tables.fits import model_of
from trialyard import load_model
from trialyard.results.experiment import Experiment
from trialyard.serving.app import operation
from trialyard.tables.prepared import open_table
from trialyard.tables.selection import export_best

ROWS = 400


def names(count, seed):
    letters = np.random.default_rng(seed).choice(list("bcdfghjklmpqvwxz"), (count, 9))
    return np.array(["".join(row) for row in letters])


def contents(folder):
    """Every byte of a bundle and of its OpenAPI page, with the archives unpacked."""
    parts = [json.dumps(operation(load_model(folder), None)).encode()]
    for path in folder.iterdir():
        parts.append(path.read_bytes())
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                parts += map(archive.read, archive.namelist())
    return b"".join(parts)


def exported(folder):
    table = open_table(folder / "prepared")
    export_best(table, 10, Experiment("empty", folder, {}, []), folder / "model")
    return contents(folder / "model")


def test_no_value_of_under_five_rows_is_in_a_bundle(plan_of, tmp_path):
    rng = np.random.default_rng(0)
    rare = np.arange(80).repeat([1, 2, 3, 4] * 20)
    clients, words = names(80, 0), names(80, 1)
    fillers = (" ".join(row) for row in rng.choice(["box", "tin", "jar", "bag"], (ROWS, 4)))
    noted = rng.permutation([*words[rare], *["parcel"] * 200])
    frame = {
        "client": [*clients[rare], *["walk-in", "online"] * 100],
        "note": [f"{word} {rest}" for word, rest in zip(noted, fillers, strict=True)],
        "y": np.r_[rare % 7, np.arange(200) % 2 * 9] + rng.normal(0, 0.1, ROWS),
    }
    plan = plan_of(frame, 1, split="random")
    assert [column.kind for column in plan.table.columns] == ["category", "text"]
    stored = exported(tmp_path)
    assert b"walk-in" in (tmp_path / "model/insights.json").read_bytes()
    assert b"parcel" in stored
    pieces = [f"#{word[at : at + 4]}" for word in words for at in (1, 3)]
    pieces = [one for one in pieces if sum(one[1:] in word for word in words) == 1]
    assert [one for one in [*clients, *words, *pieces] if one.encode() in stored] == []


def test_the_names_of_groups_are_not_in_a_bundle(plan_of, tmp_path):
    rng, patients = np.random.default_rng(0), names(50, 0)
    visits = rng.permutation(np.arange(50).repeat(8))
    level = rng.normal(size=50)[visits] + rng.normal(0, 0.1, ROWS)
    plan = plan_of({"patient_id": patients[visits], "x": rng.random(ROWS), "y": level}, 1)
    assert "patient_id" in [column.name for column in plan.table.columns]
    stored = exported(tmp_path)
    assert [one for one in patients if one.encode() in stored] == []


@pytest.mark.parametrize(("kind", "family"), [("category", "linear"), ("text", "words")])
def test_rare_values_still_tell(plan_of, tmp_path, kind, family):
    rare = np.arange(100).repeat(4)
    cells, y = names(100, 0)[rare], rare % 2 * 10 + np.random.default_rng(0).normal(size=ROWS)
    plan_of({"who": cells, "y": y}, 1, split="random", types=[f"who={kind}"])
    predicted = model_of(tmp_path, family).predict(pd.DataFrame({"who": cells}))
    assert np.corrcoef(predicted, y)[0, 1] > 0.9

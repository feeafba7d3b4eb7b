"""Budgets, flags and the output folder. No search starts here."""

import json
import signal
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.bundles.checks import contents
from released.test_stored import EXPERIMENT, restore
from trialyard import load_model
from trialyard.cli.tune import tune
from trialyard.core.errors import InputError, TrialyardError
from trialyard.data import cache as images
from trialyard.tune.command import tune_model
from trialyard.tune.images import ImageTask
from trialyard.tune.tables import TableTask
from trialyard.tune.task import LONGEST, SHORTEST, Budget, Request, parse_budget


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("90", 90), ("30s", 30), (" 2M ", 120), ("1.5 hours", 5400), ("1h 30min", 5400), (".5m", 30)],
)
def test_a_budget_reads_as_people_write_it(typed, seconds):
    assert parse_budget(typed) == seconds


@pytest.mark.parametrize("typed", ["", "m", "-1m", "2 weeks", "1.2.3", "inf", "0", "9s", "31d"])
def test_a_wrong_budget_is_refused(typed):
    with pytest.raises(InputError, match="--budget"):
        parse_budget(typed)


@given(st.text("0123456789.smhd -e", max_size=12))
def test_any_text_is_a_usable_budget_or_is_refused(typed):
    try:
        seconds = parse_budget(typed)
    except InputError:
        return
    assert SHORTEST <= seconds <= LONGEST


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        ("fashion-mnsit", {}, "did you mean 'fashion-mnist'"),
        ("digits", {"target": "y"}, "--target is for tables"),
        ("digits", {"group": "y"}, "--group is for tables"),
        ("digits", {"test": "other.csv"}, "--test is for tables"),
        ("digits", {"merge_labels": False}, "--merge-labels is for tables"),
        ("iris", {"weight": "wieght"}, "--weight 'wieght' is not a column"),
        ("digits", {"header_row": 0}, "--header-row is for tables"),
        ("digits", {"task": "regression"}, "can only be classified"),
        ("digits", {"metric": "rmse"}, "--metric 'rmse' is not known"),
        ("digits", {"size": 513}, "--size must be from 1 to 512"),
        ("digits", {"device": "tpu"}, "device must be"),
        ("digits", {"pretrained": "resnet18.a1_in1"}, "did you mean 'resnet18.a1_in1k'"),
        ("digits", {"pretrained": "local-dir:."}, "timm has no pretrained network"),
        ("diabetes", {"pretrained": "resnet18"}, "--pretrained is for images"),
    ],
)
def test_a_wrong_request_is_explained_and_leaves_nothing(tmp_path, data, flags, message):
    with pytest.raises(InputError, match=message):
        tune(data, output=tmp_path / "new/model", **flags)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("cache")
def test_a_folder_too_large_for_its_budget_is_refused_early(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "PACE_SECONDS", 0)
    spent = Budget(10, started=time.time() - 10)
    with pytest.raises(InputError, match=r"too small: decoding 41 images .* try --budget \d+"):
        ImageTask(Request(str(photos), tmp_path, spent)).prepare(None, tmp_path)


def test_a_table_whose_reading_took_the_whole_budget_still_gives_a_model(tmp_path, capsys):
    spent = Budget(10, started=time.time() - 10)
    tune_model(Request("iris", tmp_path, spent), port=None, force=False)
    assert "no search and no report, since the budget is too small" in capsys.readouterr().err
    assert list(load_model(tmp_path).predict([[5, 3.5, 1.4, 0.2]])) == ["setosa"]


def test_the_output_folder_may_have_the_name_of_a_named_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for force in (False, True):
        spent = Budget(10, started=time.time() - 10)
        tune_model(Request("wine", Path("wine"), spent), port=None, force=force)
        assert load_model("wine").manifest["dataset"] == "wine"


@pytest.fixture
def earlier(tmp_path):
    for name in ("manifest.json", "config.yml", "report.html", "prepared_table/rows", "mine.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("earlier")
    return tmp_path


def test_a_forced_search_that_fails_leaves_the_earlier_files(earlier):
    before = contents(earlier)
    with pytest.raises(InputError, match="not a column"):
        tune("iris", output=earlier, target="nothing", force=True)
    assert contents(earlier) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_before_the_new_model_leaves_the_earlier_files(earlier, monkeypatch, number):
    before = contents(earlier)

    def export(*_):
        assert contents(earlier).items() >= before.items()  # as a kill would find it
        signal.raise_signal(number)

    monkeypatch.setattr(TableTask, "export", export)
    spent = Budget(10, started=time.time() - 10)
    with pytest.raises(TrialyardError, match=f"{number.name}; .* keeps its earlier model") as stop:
        tune_model(Request("iris", earlier, spent), port=None, force=True)
    assert stop.value.exit_code == 128 + number
    assert contents(earlier) == before


def test_a_forced_search_replaces_only_its_own_files(earlier):
    spent = Budget(10, started=time.time() - 10)
    tune_model(Request("iris", earlier, spent), port=None, force=True)
    assert [name for name, text in contents(earlier).items() if text == b"earlier"] == ["mine.txt"]
    assert not (earlier / "prepared_table").exists()
    assert not list(earlier.glob(".*"))


def test_a_stored_record_of_an_unfinished_search_gives_its_command(lab, tmp_path):
    stored = json.loads(Path(__file__).with_name("search-v1.json").read_text())
    restore(lab, "experiment")
    experiment = lab.home / "nni-experiments" / EXPERIMENT
    record = tmp_path / "model/.trialyard-search/.search.json"
    record.parent.mkdir(parents=True)
    record.write_text(json.dumps(stored | {"experiment": str(experiment)}))
    command = "cd /data && trialyard tune 'my rows.csv' -o model --resume"
    with pytest.raises(InputError, match=r"unfinished search \(\d+ succeeded") as refusal:
        tune("/data/my rows.csv", output=tmp_path / "model")
    assert str(refusal.value).endswith(
        f"). Pass --force to start anew, or go on with:\n  {command}"
    )
    assert "other data" not in str(refusal.value)  # though the record lacks newer flags
    for flag in ({"seed": 1}, {"group": "id"}, {"merge_labels": False}):
        with pytest.raises(InputError, match="on other data or flags"):
            tune("/data/my rows.csv", output=tmp_path / "model", resume=True, **flag)
    record.write_text(json.dumps(stored | {"version": 2}))
    with pytest.raises(InputError, match="a newer trialyard"):
        tune("/data/my rows.csv", output=tmp_path / "model", force=True)

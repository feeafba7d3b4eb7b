"""Stored experiments, in each state that NNI leaves them in."""

import contextlib
import json
import math
import shutil
import sqlite3
from pathlib import Path

import nni
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.results.stored import STOCK, Stored
from trialyard.core.errors import InputError, TrialyardError
from trialyard.results import database, provenance
from trialyard.results.experiment import open_experiment
from trialyard.results.records import by_cause, ending_of, error_line

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / "nni-experiments"


@pytest.fixture
def stored(tmp_path):
    return Stored(tmp_path / "a b?#%é")


@pytest.mark.parametrize(
    ("direction", "order"),
    [("maximize", [1, 7, 0, 3, 2, 4, 8, 5, 6, 9]), ("minimize", [0, 1, 7, 2, 3, 4, 8, 5, 6, 9])],
)
def test_trials_rank_in_the_experiments_direction(tmp_path, direction, order):
    stored = Stored(tmp_path, direction)
    stored.trial({}, 0)
    stored.trial({}, {"default": 2, "loss": 1})
    stored.trial({}, curve=[5, -9], status="EARLY_STOPPED")
    stored.trial({}, curve=[9], status="EARLY_STOPPED")
    stored.trial({}, curve=[99], status="RUNNING")
    stored.trial({}, math.inf)
    stored.trial({}, math.nan)
    stored.trial({}, 2)
    stored.trial({}, curve=[99])
    stored.trial({}, 99, status="FAILED")

    experiment = open_experiment(stored.save())

    assert [trial.number for trial in experiment.ranked()] == order
    assert experiment.best().number == order[0]
    assert [t.score for t in experiment.trials] == [0, 2, -9, 9, None, None, None, 2, None, 99]
    assert [t.status for t in experiment.trials[4:7]] == ["INTERRUPTED", "DIVERGED", "DIVERGED"]
    assert "report_final_result" in experiment.trials[8].error


def test_a_resumed_trial_counts_once_and_without_its_pause(stored):
    stored.start(0, "a", 0, {"x": 1})
    stored.metric(1, "a", 0, "PERIODICAL", 0, 0.1)
    stored.metric(2, "a", 0, "PERIODICAL", 1, 0.2)
    stored.event(9000, "a", "WAITING", message="Interrupted. It runs again.")
    stored.event(9000, "a", "RUNNING")
    stored.metric(9001, "a", 0, "PERIODICAL", 1, 0.3)
    stored.metric(9002, "a", 0, "FINAL", 0, 0.4)
    stored.metric(9002, "a", 0, "FINAL", 0, 0.9)
    stored.event(9003, "a", "SUCCEEDED")
    stored.start(9005, "b", 1, {"x": 3})
    stored.metric(9006, "b", 1, "FINAL", 0, 0.2)  # and then the machine went down

    experiment = open_experiment(stored.save())

    resumed, cut_off = experiment.trials
    assert (resumed.curve, resumed.score, resumed.seconds) == ([0.1, 0.3], 0.4, 5)
    assert (cut_off.status, cut_off.score, cut_off.seconds) == ("SUCCEEDED", 0.2, 1)


def test_imported_results_are_listed_last_and_are_never_the_best(stored):
    stored.trial({"x": 1}, 0.5)
    stored.trial({"x": 2}, status="FAILED")
    results = [{"parameter": {"x": 3}, "value": 0.6}, {"parameter": {"x": 4}, "value": "0.7"}]
    for data in ([*results, "odd"], 5):
        stored.event(9, "", "IMPORT_DATA", data)

    experiment = open_experiment(stored.save())

    rows = [(t.number, t.status, t.parameters["x"], t.score) for t in experiment.listed()]
    assert rows[2:] == [(-2, "IMPORTED", 4, 0.7), (-1, "IMPORTED", 3, 0.6)]
    assert experiment.best().number == 0
    assert "2 imported results" in experiment.notes()[0]


def test_a_score_that_stock_nni_stored_as_an_array_counts(stored):
    half, pair = (json.loads(nni.dump(np.array(x, np.float32))) for x in (0.5, [1, 2]))
    stored.trial({}, half, curve=[half, {"default": half}])
    stored.trial({}, {"default": half, "pair": pair})

    plain, named = open_experiment(stored.save()).trials

    assert (plain.score, plain.curve, plain.metrics) == (0.5, [0.5, 0.5], {"default": 0.5})
    assert (named.score, named.metrics) == (0.5, {"default": 0.5, "pair": [1, 2]})


def test_stock_scores_move_back_under_their_parameters(tmp_path):
    (tmp_path / "db").mkdir()
    with contextlib.closing(sqlite3.connect(tmp_path / "db/nni.sqlite")) as db:
        db.executescript(STOCK)  # each trial reported its x

    experiment = open_experiment(tmp_path)

    assert [(t.parameters["x"], t.curve) for t in experiment.trials] == [
        (1, [1]),
        (0, [0]),
        (2, [2]),
    ]
    assert "Moved 2 scores" in experiment.notes()[0]


def test_swaps_are_undone_where_ids_repeat_or_a_trial_never_reported(stored):
    for when, id_, parameter_id, x in [(0, "a", 0, 10), (0, "b", 1, 11), (0, "c", 2, 12)]:
        stored.start(when, id_, parameter_id, {"x": x})
    stored.metric(1, "a", 1, "FINAL", 0, 11)
    stored.metric(1, "b", 2, "FINAL", 0, 12)
    stored.event(1, "c", "FAILED")
    stored.start(50, "d", 0, {"x": 20})
    stored.start(50, "e", 1, {"x": 21})
    stored.metric(51, "d", 1, "FINAL", 0, 21)
    stored.metric(51, "e", 0, "FINAL", 0, 20)
    log = stored.folder / "environments/local-env/trials/c/trial.stderr"
    log.parent.mkdir(parents=True)
    log.write_bytes(b"\xff" * 5000 + b"\nno such file\n")

    experiment = open_experiment(stored.save())

    assert [trial.parameters["x"] for trial in experiment.trials] == [11, 12, 10, 21, 20]
    assert experiment.moved == 4
    assert experiment.trials[2].error == "no such file"


def test_stored_values_are_never_executed_and_odd_ones_harm_no_others(stored, tmp_path):
    call = {"__symbol__": "path:os.mkdir", "__args__": [str(tmp_path / "ran")], "__kwargs__": {}}
    stored.trial({"x": call}, call)
    stored.trial({"x": 1}, 0.5, curve=["text", 10**400, 0.2])
    stored.metrics.append((0, "t1", "1", "PERIODICAL", 3, '"{broken'))

    odd, sound = open_experiment(stored.save()).trials

    assert not (tmp_path / "ran").exists()
    assert (odd.score, odd.parameters) == (None, {"x": call})
    assert (sound.score, str(sound.curve)) == (0.5, "[nan, nan, 0.2, nan]")


def test_a_crash_in_mid_write_is_read_as_before_it_and_nothing_is_written(stored, tmp_path):
    stored.trial({"x": 1}, 0.5)
    stored.save()
    crashed = tmp_path / "crashed"
    with contextlib.closing(sqlite3.connect(stored.database)) as db:
        db.execute("pragma cache_size = 1")  # so that the unfinished write reaches the file
        db.execute("delete from MetricData")
        db.executemany("insert into MetricData (data) values (?)", [["x" * 4000]] * 100)
        shutil.copytree(stored.folder, crashed)
    before = {file.name: file.read_bytes() for file in (crashed / "db").iterdir()}
    assert before["nni.sqlite"] != stored.database.read_bytes()

    assert open_experiment(crashed).best().score == 0.5
    assert {file.name: file.read_bytes() for file in (crashed / "db").iterdir()} == before


def test_reads_come_in_pages_and_wait_only_so_long(stored, monkeypatch):
    monkeypatch.setattr(database, "ROWS_PER_READ", 2)
    monkeypatch.setattr(database, "LOCK_WAIT_SECONDS", 0)
    stored.trial({}, 9, curve=range(5))
    assert open_experiment(stored.save()).best().curve == [0, 1, 2, 3, 4]

    with contextlib.closing(sqlite3.connect(stored.database)) as db:
        db.execute("begin exclusive")
        with pytest.raises(TrialyardError, match="locked"):
            open_experiment(stored.folder)


@pytest.mark.parametrize("content", [b"", b"not a database" * 100])
def test_a_damaged_database_is_named(stored, content):
    stored.save()
    stored.database.write_bytes(content)
    with pytest.raises(InputError, match=r"cannot read .*nni\.sqlite"):
        open_experiment(stored.folder)


def test_experiments_are_found_by_id_folder_or_age(home, tmp_path):
    with pytest.raises(InputError, match="no experiment yet"):
        open_experiment()
    for folder in (tmp_path / "custom/newer", home / "older"):
        Stored(folder).save()
    listing = {
        "newer": {"logDir": str(tmp_path / "custom"), "startTime": 2000, "experimentName": "mine"},
        "older": {"logDir": str(home), "startTime": 1000},
        "gone": {"logDir": str(home), "startTime": 3000},
    }
    (home / ".experiment").write_text(json.dumps(listing))
    shutil.copytree(home / "older", tmp_path / "copy")

    assert open_experiment().folder == tmp_path / "custom/newer"
    assert open_experiment("older").folder == home / "older"
    copy = open_experiment("~/copy")
    assert (copy.id, copy.folder) == ("older", tmp_path / "copy")
    for exp, cause in [("nwer", "unknown"), ("gone", "no longer"), (tmp_path, "no db/nni.sqlite")]:
        with pytest.raises(InputError, match=rf"(?s){cause}.*newer .* mine\n  older"):
            open_experiment(exp)


def test_architectures_are_the_parameters_of_a_nas_search(stored, tmp_path):
    stored.trial({"model_symbol": {"__nni_type__": "bytes:AAAA"}, "sample": {"width": 16}}, 0.5)
    assert open_experiment(stored.save()).best().parameters == {"width": 16}

    (tmp_path / "checkpoint").mkdir()
    for name in ("history", "evaluator"):
        source = HERE.parent / f"engine/nni_fixes/nas/{name}-v1.json"
        shutil.copy(source, tmp_path / f"checkpoint/{name}.json")
    models = json.loads((tmp_path / "checkpoint/history.json").read_text())["models"]
    found = open_experiment(tmp_path).trials
    assert [(t.parameters, t.score) for t in found] == [(m["sample"], m["final"]) for m in models]


def test_no_successful_trial_says_why(stored):
    for size in (10, 200):
        stored.trial({}, status="FAILED", message=f"Exit code 1.\nno room for {size} bytes")
    stored.trial({}, math.nan)
    experiment = open_experiment(stored.save())

    assert [len(trials) for trials in by_cause(experiment.trials)] == [2, 1]
    with pytest.raises(TrialyardError, match=r"1 diverged, 2 failed.*no room for 200 bytes"):
        experiment.best()


@pytest.mark.parametrize(
    ("message", "line"),
    [
        ("Exit code 3.", "Exit code 3."),
        ("Exit code 1.\nepoch 1\nerror: no data\n\n", "no data"),
        ('Exit code 1.\n  File "t.py"\n    f()\nKeyError: 1', "KeyError: 1"),
        ("Exit code 1.\n    f()\nOSError: one\n\ttwo", "OSError: one two"),
        ("Killed by SIGKILL.\nepoch 3", "Killed by SIGKILL."),
    ],
)
def test_a_failure_is_told_by_its_last_error_line(message, line):
    assert error_line(message, ending_of(None, message)) == line


@given(st.text())
def test_any_message_gives_one_line(message):
    assert len(error_line(message, ending_of(None, message)).splitlines()) == 1


def test_recorded_versions_stay_readable(tmp_path):
    record = tmp_path / provenance.VERSIONS_FILE
    shutil.copy(HERE / "versions-v1.json", record)
    provenance.record_start(tmp_path, 2)

    first, second = provenance.read_starts(tmp_path)
    assert (first["versions"]["torch"], first["cores"], second["cores"]) == ("2.9.0", 6, 2)

    record.write_text('{"version": 2}')
    provenance.record_start(tmp_path, 2)
    with pytest.raises(InputError, match="version 2; upgrade"):
        provenance.read_starts(tmp_path)


def test_version_4_of_an_ending_marks_a_pause_which_is_no_part_of_a_trials_time(tmp_path):
    stored, pause = Stored(tmp_path), {"parameter_index": 0, "ending": {"paused": True}}
    stored.start(0, "a", 0, {"x": 1})
    for start, score in ((0, 0.5), (10, 0.75)):
        stored.event(start, "a", "RUNNING")
        stored.metric(start + 1, "a", 0, "PERIODICAL", start, score)
        stored.event(start + 2, "a", "WAITING", pause, message="Paused.")
    [trial] = open_experiment(stored.save()).trials  # whose manager was killed
    assert (trial.status, trial.score, trial.seconds) == ("EARLY_STOPPED", 0.75, 4)

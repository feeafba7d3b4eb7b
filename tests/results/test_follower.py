"""Following an experiment gives what opening it gives."""

import contextlib
import dataclasses
import sqlite3
import time

from tests.results.stored import STOCK, Stored
from trialyard.engine.runner.progress import Progress
from trialyard.results.experiment import open_experiment
from trialyard.results.follower import Follower
from trialyard.results.records import score_or_nan


def assert_same_as_opened(follower):
    opened = open_experiment(follower.folder)
    reports = follower.reports(list(follower.trials))
    followed = [
        dataclasses.replace(trial, curve=list(map(score_or_nan, reports[trial.id])))
        for trial in follower.experiment.trials
    ]
    assert followed == opened.trials
    assert [trial.id for trial in follower.front] == [trial.id for trial in opened.front()]
    assert follower.experiment.notes() == opened.notes()


def test_each_refresh_gives_what_has_changed(tmp_path):
    stored = Stored(tmp_path)
    stored.trial({"x": 0}, 5, [1, 5])
    stored.trial({"x": 1}, None, [2, 3], "EARLY_STOPPED")
    stored.start(2, "twice", 2, {"x": 2})
    stored.metric(4, "twice", 2, "PERIODICAL", 0, 1)
    stored.event(500, "twice", "RUNNING")
    stored.metric(501, "twice", 2, "FINAL", 0, 4)
    stored.event(502, "twice", "SUCCEEDED")
    stored.trial({"x": 3}, None, [1], "RUNNING")
    follower = Follower(stored.save())

    assert [trial.number for trial in follower.refresh(is_live=False)] == [0, 1, 2, 3]
    assert_same_as_opened(follower)
    assert follower.refresh(is_live=False) == []

    stored.metric(5, "t3", 3, "PERIODICAL", 1, 9)
    stored.metric(6, "t3", 3, "FINAL", 0, 9)
    stored.event(7, "t3", "SUCCEEDED")
    stored.trial({"x": 4}, 7, [6, 7])
    stored.save_news()

    assert [trial.number for trial in follower.refresh(is_live=False)] == [3, 4]
    assert_same_as_opened(follower)
    assert follower.front[0].score == 9


def test_stock_scores_move_back_here_too(tmp_path):
    (tmp_path / "db").mkdir()
    with contextlib.closing(sqlite3.connect(tmp_path / "db/nni.sqlite")) as db:
        db.executescript(STOCK)
    follower = Follower(tmp_path)
    follower.refresh(is_live=False)

    assert follower.experiment.moved > 0
    assert_same_as_opened(follower)


def test_a_changed_time_limit_moves_the_deadline_of_a_foreground_search(tmp_path):
    stored = Stored(tmp_path, maxExperimentDuration="60s")
    progress = Progress(stored.save(), deadline=(deadline := time.time() + 55))

    def deadline_with(limit):
        with contextlib.closing(sqlite3.connect(stored.database)) as db, db:
            change = "json_set(params, '$.maxExperimentDuration', ?)"
            db.execute(f"update ExperimentProfile set params = {change}", [limit])
        list(progress.news())
        return progress.deadline

    assert deadline_with("60s") == deadline
    assert deadline_with("1h") >= deadline + 3600 - 55
    assert deadline_with(None) is None

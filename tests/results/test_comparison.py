"""A rerun is judged by its candidates' means, and never by its luckiest seed."""

import contextlib
import json
import math
import random
import sqlite3
from pathlib import Path

import pytest
from scipy import stats

from tests.results.stored import Stored, stored_rerun
from trialyard.core.errors import InputError
from trialyard.core.files import OUTPUT, OUTPUT_MARKER
from trialyard.core.objective import Objective
from trialyard.core.status import Status
from trialyard.results.comparison import Comparison, confidence_interval
from trialyard.results.experiment import open_experiment
from trialyard.results.formats import as_frame, comparison_lines, results_text
from trialyard.results.records import TrialRecord, result_fields
from trialyard.results.reruns import finding_of
from trialyard.results.retention import clean_up_trials

LUCKY = {17: [0.5, 0.99, 0.4], 2: [0.8, 0.86, 0.82], 9: [0.1, 0.17, 0.11]}


def compared(*scores, direction="maximize"):
    """Each candidate has a score on each seed, where None stands for one that diverged."""
    runs = [
        TrialRecord(
            **{"id": str(number), "number": number, "parameter_id": number, "parameters": {}},
            **{"curve": [], "seconds": 1, "folder": Path()},
            **result_fields(Status.SUCCEEDED, math.nan if score is None else score),
        )
        for number, score in enumerate(sum(zip(*scores, strict=True), ()))
    ]
    config = stored_rerun("unsaved", dict.fromkeys(range(len(scores)), ())).config
    return "\n".join(comparison_lines(Comparison.of(config, runs, Objective.to(direction))))


def test_the_interval_is_students():
    values = [0.91, 0.93, 0.9, 0.95]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert confidence_interval(values).bounds == pytest.approx(tuple(expected))


def test_equal_trials_seldom_get_a_winner_though_the_best_of_them_is_picked():
    draw = random.Random(0)
    searches = ([[draw.gauss() for _ in range(5)] for _ in range(3)] for _ in range(400))
    false_alarms = sum("more than luck" in compared(*scores) for scores in searches)
    assert 0 < false_alarms <= 400 * 0.06


def test_verdicts():
    low, high = [1, 1.2, 0.9], [2, 2.1, 2]
    assert "Trial 1's lead over trial 0 is more than luck" in compared(low, high)
    assert "Trial 0's lead over trial 1 is more" in compared(low, high, direction="minimize")
    assert "may be luck" in compared(low, [1.3, 1, 1])
    assert "the same score" in compared([1, 1], [2, 2])
    assert "cannot be judged" in compared([1, None, 1], [None, 5, 6])
    assert "leaves out the seeds on which it failed" in compared([None, 1, 2], [None, 5, 6])


def test_no_candidate_wins_by_the_one_seed_that_it_survived():
    assert "Trial 1 failed on 2 seeds, so it ranks below trial 0" in compared(
        [1, 1.2, 0.9], [None, None, 5]
    )


def test_the_best_is_the_leaders_typical_run(tmp_path):
    rerun = open_experiment(stored_rerun(tmp_path, LUCKY).save())

    assert (rerun.best().parameters, rerun.best().score) == ({"x": 2}, 0.82)
    assert rerun.best_score() == pytest.approx(2.48 / 3)
    assert rerun.front() == [rerun.best()]
    frame = as_frame(rerun)
    assert list(frame.candidate) == [2] * 3 + [17] * 3 + [9] * 3
    assert list(frame.verdict[::3]) == ["leads", "may be as good", "worse"]
    expected = stats.ttest_1samp(LUCKY[17], 0).confidence_interval()
    assert (frame.candidate_lower[3], frame.candidate_upper[3]) == pytest.approx(tuple(expected))


def test_a_number_means_a_candidate_or_a_run_but_never_both(tmp_path):
    rerun = open_experiment(stored_rerun(tmp_path, LUCKY).save())

    assert (rerun.trial("17").score, rerun.trial("3").score) == (0.5, 0.99)
    with pytest.raises(InputError, match="Give t7 for the search's trial 2, or t2 for run 2"):
        rerun.trial("2")


def test_a_queued_or_canceled_run_counts_for_no_candidate(tmp_path):
    stored = stored_rerun(tmp_path, {5: [0.5, 0.6], 6: [0.1, 0.2]})
    stored.trial({"x": 5}, status="USER_CANCELED")
    stored.start(9, "queued", None, {"x": 6})
    stored.metric(9, "queued", None, "FINAL", 0, 100)
    stored.event(10, "queued", "SUCCEEDED")
    rerun = open_experiment(stored.save())

    assert [one.mean for one in rerun.comparison.candidates] == pytest.approx([0.55, 0.15])
    assert rerun.ranked()[-1].id == "queued"


def test_every_command_names_the_leader_and_the_search_links_to_it(lab):
    home = lab.home / "nni-experiments"
    search = Stored(home / "search", experimentName="digits")
    for number in range(18):
        search.trial({"x": number}, number / 20)
    search.save()
    stored_rerun(home / "other", {17: [5, 6]}, search="another search of that name").save()
    rerun = open_experiment(stored_rerun(home / "again", LUCKY).save())
    for run in rerun.trials:
        (run.folder / OUTPUT).mkdir(parents=True)
        (run.folder / OUTPUT / "model.txt").write_text(f"{run.parameters} {run.score}")
        (run.folder / OUTPUT_MARKER).write_text("{}")
    clean_up_trials(rerun.folder)

    lab.run("trialyard", "export", "again", "-o", "model")
    assert (lab.folder / "model/model.txt").read_text() == "{'x': 2} 0.82"
    listed = json.loads(lab.run("trialyard", "ls", "--format", "json").stdout)
    assert {one["id"]: one["best"] for one in listed}["again"] == pytest.approx(2.48 / 3)
    [note] = lab.run("trialyard", "results", "digits").stderr.splitlines()
    assert note.startswith(
        "note: In the rerun again, trial 2 leads, with a mean of 0.826667. "
        "Trial 2's lead over trial 17 may be luck"
    )


def test_a_best_trial_that_still_leads_is_not_called_safe(tmp_path):
    search = Stored(tmp_path / "search")
    search.trial({"x": 0}, 0.9)
    rerun = stored_rerun(tmp_path / "again", {0: LUCKY[2], 17: LUCKY[17], 9: LUCKY[9]})
    finding = finding_of(open_experiment(rerun.save()), open_experiment(search.save()))
    assert finding.endswith("mean of 0.826667. Its lead over trial 17 may be luck.")


def test_a_rerun_that_stored_no_origin_numbers_its_candidates_by_their_rank(tmp_path):
    (tmp_path / "db").mkdir()
    with contextlib.closing(sqlite3.connect(tmp_path / "db/nni.sqlite")) as database:
        database.executescript(Path(__file__).with_name("rerun-v1.sql").read_text())
    rerun = open_experiment(tmp_path)

    assert min(run.score for run in rerun.trials) == 0.0442  # a run of candidate 2
    text = results_text(rerun, rerun.ranked())
    assert "Candidate 1's lead over candidate 2 may be luck: 0.05903" in text
    assert (rerun.name_of(rerun.best()), rerun.best().score) == ("run 0 (candidate 1)", 0.0603)

"""What a resume makes of a search's limits."""

from types import SimpleNamespace

import pytest

from trialyard.core.status import SearchStatus, Status
from trialyard.engine.config import JOBS, TIME, TRIALS
from trialyard.engine.runner.limits import limits_for_resume, limits_of
from trialyard.results.experiment import Experiment
from trialyard.results.folders import write_last_status
from trialyard.ui.limits import plan_resume


def stopped(folder, most, limit):
    """A search with nine trials, after ten minutes."""
    trials = [SimpleNamespace(status=Status.SUCCEEDED)] * 9
    return Experiment("id", folder, {TRIALS: most, TIME: limit, JOBS: 1}, trials, seconds=600)


@pytest.mark.parametrize(
    ("before", "more", "seconds", "after"),
    [
        ((40, "1h"), 8, None, (48, 3600)),
        ((9, "1h"), 8, None, (17, 3600)),
        ((2, None), 8, None, (17, None)),
        ((None, "1h"), 8, None, (None, 3600)),
        ((None, None), 8, None, (17, None)),
        ((None, "10m"), 8, None, (17, None)),
        ((1000, "10m"), 8, None, (17, None)),  # it could run no more, and 999 were not asked for
        ((40, "10m"), 8, 60, (48, 660)),
        ((40, "10m"), None, 60, (40, 660)),
        ((9, None), None, 60, (None, 660)),
        ((40, "1h"), None, None, (40, 3600)),
    ],
)
def test_more_trials_come_on_top_of_those_that_it_could_run(tmp_path, before, more, seconds, after):
    experiment = stopped(tmp_path, *before)
    limits = limits_of(experiment.config) | limits_for_resume(experiment, more, seconds)[0]
    assert (limits[TRIALS], limits[TIME]) == after


def test_a_budget_that_a_slow_start_has_used_up_does_not_hold_back_more_trials(tmp_path):
    write_last_status(tmp_path, SearchStatus.DONE)
    assert limits_for_resume(stopped(tmp_path, None, "11m"), 8, None)[0] == {TRIALS: 17, TIME: None}


@pytest.mark.parametrize(
    ("before", "after"),
    [((40, "1h"), 3900), ((40, "9m"), 900), ((40, None), None), ((9, None), 900)],
)
def test_more_time_in_the_dashboard_never_shortens_a_search(tmp_path, before, after):
    plan = plan_resume(stopped(tmp_path, *before), "", "5m", "")
    assert (plan.before | plan.changes)[TIME] == after
    assert plan.flags == ([f"--budget={after - 600}"] if after else [])

"""Every public method of `nni.experiment.Experiment`, on a live and on a stopped experiment."""

import pytest

from harness import free_port
from spies import GATED

TOUR = """
    import pathlib, sys, time
    from nni.experiment import Experiment
    import requests

    port = int(sys.argv[1])
    public = {name for name in dir(Experiment) if not name.startswith("_")}

    def until(condition):
        while not condition():
            time.sleep(0.1)

    def refusal(kind, call, *arguments):
        try:
            call(*arguments)
        except kind as error:
            return str(error)
        raise AssertionError(f"{call} took {arguments}")

    def space(*options):
        return {"x": {"_type": "choice", "_value": list(options)}}

    def script(**settings):
        experiment = Experiment("local", id="tour")
        experiment.config.trial_command = "trialyard-exec trial.py"
        experiment.config.tuner.name = "GridSearch"
        vars(experiment.config).update(settings)
        return experiment

    def statuses(experiment):
        return [job.status for job in experiment.list_trial_jobs()]

    def read_all(experiment):
        jobs = experiment.list_trial_jobs()
        assert experiment.get_trial_job(jobs[0].trialJobId).finalMetricData[0].data == 0
        assert sum(one["trialJobNumber"] for one in experiment.get_job_statistics()) == len(jobs)
        metrics = experiment.get_job_metrics(jobs[0].trialJobId)
        assert [one.data for one in metrics[jobs[0].trialJobId]] == [0, 0.5, 0]
        assert metrics.keys() < experiment.get_job_metrics().keys()
        assert experiment.get_experiment_metadata("tour")["port"] == port
        assert [one["id"] for one in experiment.get_all_experiments_metadata()] == ["tour"]
        return sorted(result.value for result in experiment.export_data())

    def limits(experiment):
        stored = experiment.get_experiment_profile()["params"]
        return list(map(stored.get, ("maxTrialNumber", "maxExperimentDuration", "searchSpace")))

    first = script(search_space=space(0, 1, 2), trial_concurrency=1, max_trial_number=3)
    assert not first.has_checkpoint()
    first.start(port)
    until(lambda: statuses(first)[2:] == ["RUNNING"])
    assert first.get_status() == "NO_MORE_TRIAL"
    assert read_all(first) == [0, 1]
    assert "at least 1" in refusal(ValueError, first.update_trial_concurrency, 0)
    assert "whole number" in refusal(ValueError, first.update_max_trial_number, "9")
    assert "no duration" in refusal(ValueError, first.update_max_experiment_duration, "1 hour")
    first.update_max_trial_number(5)
    first.update_max_experiment_duration("1.5h")
    requests.post(f"http://127.0.0.1:{port}/api/v1/nni/trial-jobs", json={"x": -1})
    first.update_search_space(space(0, 1, 2, 3))
    first.update_trial_concurrency(2)
    until(lambda: len(statuses(first)) == 5 and statuses(first).count("SUCCEEDED") == 3)
    first.kill_trial_job(first.list_trial_jobs()[2].trialJobId)
    until(lambda: statuses(first)[2] == "USER_CANCELED")
    for call in (script().resume, script().view, Experiment(None, id="tour").resume):
        assert "nnictl stop tour" in refusal(ValueError, call, port)
    first.save_checkpoint()
    connected = Experiment.connect(port)
    assert connected.id == "tour"
    connected.stop()
    first.stop()

    reading = [name for name in public if name.startswith(("get_", "list_", "export_"))]
    for name in [*reading, "kill_trial_job", "update_max_trial_number"]:
        call = getattr(first, name)
        needs = name in ("get_trial_job", "get_experiment_metadata") or name not in reading
        assert "not running" in refusal(RuntimeError, call, *[1] * needs)
    again = script(search_space=space(0), trial_concurrency=1)
    assert "already exists" in refusal(ValueError, again.run, port)
    broken = script(search_space={"x": {"_type": "uniform", "_value": [2, 1]}})
    assert "low is above high" in refusal(ValueError, broken.run_or_resume, port)

    pathlib.Path("go").touch()
    bare = Experiment(None, id="tour")
    bare.load_checkpoint()
    assert bare.config.max_trial_number == 5
    bare = Experiment(None, id="tour")
    assert bare.resume(port)
    assert limits(bare) == [5, "1.5h", space(0, 1, 2, 3)]
    bare.stop()

    wider = script(search_space=space(0, 7, 8, 9), max_trial_number=7)
    assert wider.run_or_resume(port)
    assert limits(wider) == [7, "1.5h", space(0, 7, 8, 9)]
    wider.stop()

    viewer = script().view(port, non_blocking=True)
    assert viewer.get_status() == "VIEWED"
    assert read_all(viewer) == [-1, 0, 1, 3, 7, 8]
    refusal(requests.HTTPError, viewer.update_max_trial_number, 9)
    assert limits(viewer)[0] == 7
    viewer.stop()

    source = pathlib.Path(__file__).read_text()
    assert not {name for name in public if f".{name}" not in source}
"""


@pytest.mark.slow
def test_every_public_method_works_or_says_why_not(lab):
    lab.write("trial.py", GATED)
    result = lab.run("python", lab.write("tour.py", TOUR), free_port())
    assert "Traceback" not in result.stdout + result.stderr
    assert not lab.processes("trialyard.engine")

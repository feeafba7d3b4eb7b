"""The REST answers and database rows of a few searches are those that NNI's own manager gave.

`recorded.json` holds them without what differs between runs: ids, times, ports and folders.
"""

import json
import re
import sys
from pathlib import Path

import pytest

from harness import ROOT, choice, wait_for
from spies import GATED, SPY, SPY_ASSESSOR, SPY_TUNER, waiting_at_gate

RECORDED = Path(__file__).with_name("recorded.json")
ROUTES = (
    *("check-status", "experiment", "trial-jobs", "trial-jobs?status=FAILED", "job-statistics"),
    *("metric-data", "metric-data?type=FINAL", "metric-data-latest", "metric-data-range/1/2"),
    *("export-data", "experiment/imported-data", "experiment-metadata", "experiments-info"),
    *("tensorboard-tasks", "trial-jobs/{first}", "metric-data/{first}", "trial-file/{first}/none"),
)
VARYING = ("timestamp", "startTime", "endTime", "execDuration", "revision", "pid", "seconds")
ENDINGS = """
    import sys, time, nni

    x = nni.get_next_parameter()["x"]
    if x == 1:
        sys.exit("too wide")
    nni.report_intermediate_result({2: -1, 3: float("inf")}.get(x, 1.0))
    time.sleep(600 * (x == 2))
    if x != 4:
        nni.report_final_result({"default": float("inf") if x == 3 else x, "big": 2**60 + 1})
"""


def endings(lab):
    lab.write("spy.py", SPY)
    experiment = lab.create(ENDINGS, tuner=SPY_TUNER, assessor=SPY_ASSESSOR, maxTrialNumber=5)
    experiment.wait()
    return experiment


def steered(lab):
    experiment = lab.create(GATED, {"x": choice(1.0, 2, 3)}, maxTrialNumber=3)
    [waiting] = wait_for(lambda: waiting_at_gate(experiment))
    imported = [{"parameter": {"x": 3}, "value": 0.5}]
    experiment.request("POST", "experiment/import-data", json=imported).raise_for_status()
    experiment.request("POST", "trial-jobs", json={"x": 0.5}).raise_for_status()
    experiment.request("DELETE", f"trial-jobs/{waiting.id}").raise_for_status()
    experiment.wait()
    return experiment


def resumed(lab):
    experiment = lab.create(GATED, {"x": choice(1, 2)}, maxTrialNumber=2)
    wait_for(lambda: waiting_at_gate(experiment))
    experiment.stop()
    lab.write("go", "")
    experiment.resume()
    experiment.wait()
    return experiment


def observed(experiment):
    wait_for(lambda: experiment.lab.listed()[experiment.id]["status"] == "DONE")
    trials, seen = experiment.trials(), {}
    for route in ROUTES:
        answer = experiment.request("GET", route.format(first=trials[0].id))
        seen[route] = [answer.status_code, answer.json()]
    seen["events"] = experiment.query(
        "select trialJobId, event, data, sequenceId, message from TrialJobEvent order by rowid"
    )
    seen["metrics"] = experiment.query(
        "select trialJobId, parameterId, type, sequence, data from MetricData order by rowid"
    )
    schema = experiment.query("select sql from sqlite_master order by name")
    seen["schema"] = [re.sub(r"\s", "", sql).lower() for (sql,) in schema]
    text = json.dumps(seen)
    names = {trial.id: f"trial{trial.number}" for trial in trials} | {experiment.id: "ID"}
    names |= {str(experiment.lab.folder): "LAB", sys.prefix: "ENV", str(ROOT): "ROOT"}
    for name, stand_in in names.items():
        text = text.replace(name, stand_in)
    return steady(json.loads(re.sub(rf"\b{experiment.port}\b", "0", text)))


def steady(value):
    """JSON within text is compared as JSON, but a number keeps its type and digits."""
    if isinstance(value, dict):
        return {key: "varies" if key in VARYING else steady(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(steady, value))
    if isinstance(value, str) and value[:1] in ("{", "["):
        return {"as text": steady(json.loads(value))}
    return repr(value) if isinstance(value, float) else value


@pytest.mark.parametrize("search", [endings, steered, resumed])
def test_a_search_is_answered_and_stored_as_recorded(lab, search):
    seen, recorded = observed(search(lab)), json.loads(RECORDED.read_text())[search.__name__]
    assert seen.keys() == recorded.keys()
    for name in recorded:
        assert seen[name] == recorded[name], name

"""Trial scripts, a tuner and an assessor that let a test see and steer an experiment."""

import json

# Scores its parameter.
ECHO = """
    import nni

    x = nni.get_next_parameter()["x"]
    nni.report_intermediate_result(x)
    nni.report_final_result(x)
"""

# The same, but from x = 2 on it waits in the middle until a file `go` exists.
GATED = """
    import os, time, nni

    x = nni.get_next_parameter()["x"]
    os.write(1, b"started\\n")
    nni.report_intermediate_result(x)
    while x >= 2 and not os.path.exists("go"):
        time.sleep(0.02)
    nni.report_intermediate_result(x + 0.5)
    nni.report_final_result(x)
"""

# A tuner and an assessor that log every call, for `lab.write("spy.py", SPY)`.
SPY = """
    import json
    from pathlib import Path

    from nni.assessor import Assessor, AssessResult
    from nni.tuner import Tuner

    def log(*call):
        with Path(__file__).with_name("calls.jsonl").open("a") as file:
            print(json.dumps(call), file=file)

    class SpyTuner(Tuner):
        def __init__(self, optimize_mode="maximize"):
            pass

        def update_search_space(self, space):
            log("space", space)

        def generate_parameters(self, parameter_id, **_):
            return {"x": parameter_id}

        def receive_trial_result(self, parameter_id, parameters, value, **_):
            log("result", parameters["x"], value)

        def trial_end(self, parameter_id, success, **_):
            log("end", parameter_id, success)

        def import_data(self, data):
            for entry in data:
                log("import", entry["parameter"]["x"], entry["value"])

    class SpyAssessor(Assessor):
        def assess_trial(self, trial_id, history):
            log("assess", history)
            return AssessResult.Bad if history[-1] < 0 else AssessResult.Good
"""
SPY_TUNER = {
    "className": "spy.SpyTuner",
    "codeDirectory": ".",
    "classArgs": {"optimize_mode": "maximize"},
}
SPY_ASSESSOR = {"className": "spy.SpyAssessor", "codeDirectory": "."}


def spied(lab, kind):
    lines = (lab.folder / "calls.jsonl").read_text().splitlines()
    return [call[1:] for call in map(json.loads, lines) if call[0] == kind]


def waiting_at_gate(experiment):
    return [trial for trial in experiment.trials() if trial.parameters["x"] >= 2 and trial.curve]


def before_the_manager(lab, statement):
    """Have each manager of the lab run a line of Python as its process starts."""
    code = f"import os, sys, time\nif 'trialyard.engine' in sys.orig_argv:\n    {statement}\n"
    lab.env["PYTHONPATH"] = str(lab.write("site/sitecustomize.py", code).parent)

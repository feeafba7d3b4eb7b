"""The tuner and the assessor, through the real nnictl."""

import json
import shutil

import pytest
import yaml

from harness import choice, wait_for
from trialyard.core.errors import InputError
from trialyard.engine.config.loading import load_config

pytestmark = pytest.mark.slow

SPACE = {"x": choice(*range(12)), "kind": choice("a", "b")}
# The manager holds a trial at each report until the scheduler has decided, so none needs to sleep.
TRIAL = """
    import nni

    point = nni.get_next_parameter()
    if point["x"] == 1:
        raise SystemExit("broken")
    loss = abs(point["x"] - 9) + (point["kind"] == "a") / 2
    for epoch in range(1, 9):
        nni.report_intermediate_result(loss + 1 / epoch)
    nni.report_final_result(loss + 1 / epoch)
"""


def algorithms(**arguments):
    arguments = {"optimize_mode": "minimize", "seed": 0} | arguments
    return {
        "tuner": {"className": "trialyard.search.Tuner", "classArgs": arguments},
        "assessor": {"className": "trialyard.search.Assessor"},  # follows the tuner's direction
    }


def values(trials):
    return [(trial.parameters["x"], trial.parameters["kind"]) for trial in trials]


def test_a_search_is_resumed_imported_into_edited_exhausted_and_warm_started_from(lab):
    settings = algorithms(initial_points=[{"x": 0, "kind": "a"}], constraints=[["x", "!=", 5]])
    experiment = lab.create(TRIAL, SPACE, trialConcurrency=2, maxTrialNumber=7, **settings)
    before = values(experiment.wait())
    assert before[0] == (0, "a")
    assert experiment.trials()[0].status == "SUCCEEDED"

    allowed = {(x, kind) for x in range(13) for kind in "ab" if x != 5}
    x, kind = min(allowed - set(before) - {(1, "a"), (1, "b")})
    imported = [{"parameter": {"x": x, "kind": kind}, "value": 50}]
    lab.run(
        "nnictl",
        "experiment",
        "import",
        experiment.id,
        "-f",
        lab.write("i.json", json.dumps(imported)),
    )
    wider = lab.write("space.json", json.dumps(SPACE | {"x": choice(*range(13))}))
    lab.run("nnictl", "update", "searchspace", experiment.id, "--filename", wider)
    lab.run("nnictl", "update", "trialnum", experiment.id, "--value", 100)
    wait_for(lambda: len(experiment.trials()) >= 10)
    experiment.manager.kill()
    wait_for(lambda: not lab.processes())
    experiment.resume()
    trials = experiment.wait()
    assert sorted(values(trials)) == sorted(allowed - {(x, kind)})
    assert {trial.status for trial in trials} == {"SUCCEEDED", "EARLY_STOPPED", "FAILED"}
    assert trials[values(trials).index((9, "b"))].final == 1 / 8
    assert any(trial.status == "EARLY_STOPPED" for trial in trials[12:])
    experiment.stop()

    # Neither has a score to learn from, so either could be worth a try.
    settings = algorithms(warm_start=experiment.id, constraints=[["x", "not in", [1, 5]]])
    warm = lab.create(TRIAL, SPACE, maxTrialNumber=4, **settings)
    assert values(warm.wait())[0] == (9, "b")
    assert all(abs(x - 9) <= 2 for x, _ in values(warm.trials()))
    warm.stop()
    shutil.rmtree(experiment.folder)
    warm.resume()
    lab.run("nnictl", "update", "trialnum", warm.id, "--value", 5)
    assert len(set(values(warm.wait()))) == 5


def test_check_lists_every_problem_of_the_arguments(lab):
    settings = algorithms(
        seed="one",
        sede=1,
        initial_points=[{"x": 40}, {"x": 2}, {"kynd": "a"}],
        constraints=[["x", ">", 3], ["x", "<", "y"]],
        warm_start="gone",
    )
    settings["assessor"]["classArgs"] = {"optimize_mode": "maximize", "start_step": 3}
    result = lab.run("trialyard", "check", lab.config("", SPACE, **settings), check=False)
    assert result.returncode == 2
    for problem in (
        "9 problems",
        "tuner.classArgs.sede: unknown argument; did you mean 'seed'?",
        "tuner.classArgs.seed: must be a whole number",
        "initial_points[0]: x: 40 is outside the space",
        "initial_points[1]: breaks the constraints",
        "initial_points[2]: the space has no parameter 'kynd'; did you mean 'kind'?",
        "constraints[1]: the space has no parameter 'y'",
        "warm_start: unknown experiment 'gone'",
        "assessor.classArgs.start_step: unknown argument",
        "the tuner would minimize and the assessor would maximize",
    ):
        assert problem in result.stderr


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        ({"x": {"_type": "unifrom", "_value": [0, 1]}}, algorithms(), "did you mean 'uniform'"),
        ({"x": {"_type": "loguniform", "_value": [0, 1]}}, algorithms(), "bounds above 0"),
        (SPACE, algorithms(constraints=[["x", ">", 11]]), "no point of the space keeps them"),
        (SPACE, algorithms(optimize_mode="max"), "unknown 'max'"),
        (
            SPACE,
            {"tuner": {"className": "trialyard.search.Assessor"}},
            "tuner is trialyard.search.Tuner",
        ),
        (SPACE, {"tuner": {"className": "trialyard.Tuner"}}, "tuner is trialyard.search.Tuner"),
    ],
)
def test_a_config_that_cannot_run_is_refused(lab, space, settings, message):
    with pytest.raises(InputError, match=message):
        load_config(lab.config("", space, **settings))


def test_a_seed_is_stored_when_none_is_given(lab):
    config, warnings = load_config(
        lab.config(tuner=yaml.safe_load("className: trialyard.search.Tuner"))
    )
    assert isinstance(config.tuner.class_args["seed"], int)
    assert "so the search will maximize" in warnings[0]

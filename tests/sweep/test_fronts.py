"""Several goals and limits, from each command to the front, the report and the export."""

import contextlib
import json
import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from harness import Lab, choice, free_port
from trialyard import load_model

# By width: accuracy and latency. 3 is beaten by 2, and 9 is too slow.
SCRIPT = """
    import nni, torch, trialyard

    width = nni.get_next_parameter()["width"]
    results = {9: (0.9, 9), 8: (0.8, 5), 7: (0.7, 4), 6: (0.6, 3), 2: (0.5, 1), 3: (0.4, 2)}
    trialyard.save_model(torch.nn.Linear(width, 2), example=torch.ones(2, width))
    nni.report_final_result(dict(zip(("acc", "ms"), results[width])))
"""
TUNER = {"className": "trialyard.search.Tuner"}


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    """A finished search from a config with two goals and a limit."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("search"))) as lab:
        widths = [9, 8, 7, 6, 2, 3]
        arguments = {"maximize": "acc", "minimize": ["ms"], "require": "ms <= 5"}
        arguments["initial_points"] = [{"width": width} for width in widths]
        assessor = {"className": "trialyard.search.Assessor"}
        space, tuner = {"width": choice(*widths)}, TUNER | {"classArgs": arguments}
        experiment = lab.create(SCRIPT, space, tuner=tuner, assessor=assessor)
        ids = [trial.id for trial in experiment.wait()]
        yield SimpleNamespace(lab=lab, experiment=experiment, ids=ids)


@pytest.mark.slow
def test_nnis_page_leads_with_the_best_trial_within_the_limit(search, page):
    experiment, ids = search.experiment, search.ids
    page.goto(experiment.url)
    expect(page.get_by_role("row").filter(has_text="SUCCEEDED").first).to_contain_text(ids[1])


@pytest.mark.slow
def test_results_lists_the_front_and_marks_a_broken_limit(search):
    lab = search.lab
    front = json.loads(lab.run("trialyard", "results", "--front", "--format", "json").stdout)
    assert [(row["number"], row["score"]) for row in front] == [
        (1, 0.8),
        (2, 0.7),
        (3, 0.6),
        (4, 0.5),
    ]
    table = lab.run("trialyard", "results").stdout.splitlines()
    assert table[0].endswith("maximize acc, minimize ms, with ms <= 5")
    assert re.match(r"0 .* 0.9 +9 +breaks a limit", table[-1])


@pytest.mark.slow
def test_any_trial_of_the_front_is_exported(search):
    lab = search.lab
    lab.run("trialyard", "export", "-o", "best")
    lab.run(
        "trialyard", "export", "--trial", 4, "-o", "quickest"
    )  # the fourth best keeps its model
    for name, width in (("best", 8), ("quickest", 2)):
        assert load_model(lab.folder / name).module.in_features == width


@pytest.mark.slow
def test_the_report_draws_the_front(search, page):
    lab = search.lab
    lab.run("trialyard", "report")
    page.goto((lab.folder / "report.html").as_uri())
    expect(page.locator("#best-score")).to_have_text("0.8")
    drawn = page.locator("#front-chart").evaluate(
        "chart => chart.data.map(one => [one.name, one.x])"
    )
    assert dict(drawn) == {"breaks a limit": [9], "finished": [2], "front": [1, 3, 4, 5]}


def test_a_rerun_compares_the_score_of_a_search_with_several_goals(lab):
    script = """
        import os, nni

        x, luck = nni.get_next_parameter()["x"], int(os.environ.get("TRIALYARD_SEED", 0)) % 2
        nni.report_final_result({"acc": x + luck, "ms": x})
    """
    tuner = TUNER | {"classArgs": {"maximize": "acc", "minimize": "ms"}}
    config = lab.config(script, {"x": choice(1, 5)}, tuner=tuner, maxTrialNumber=2)
    lab.run("trialyard", "run", config, "--port", free_port())
    output = lab.run("trialyard", "rerun", "--seeds", 2, "--port", free_port()).stdout
    assert "is more than luck: 4," in output


def test_a_sweep_whose_limit_no_trial_meets_shows_the_nearest(lab):
    flags = ["--minimize", "loss", "--require", "ms <= 5", "--port", free_port()]
    command = ["echo", "loss: 1", "ms", "choice(9,7,8)"]
    output = lab.run("trialyard", "sweep", *flags, "--", *command, check=False)
    assert output.returncode == 1
    assert re.search(r"meets ms <= 5. The nearest is trial \d, with ms=7", output.stderr)
    assert "Best" not in output.stdout


def test_optimize_gives_the_front(lab):
    script = """
        import trialyard

        def objective(params):
            yield {"acc": params["x"] % 4}
            return {"size": params["x"]}

        result = trialyard.optimize(objective, {"x": [1, 3, 5]}, maximize=["acc"], minimize="size")
        print(list(result.front.x), result.best.parameters)
    """
    output = lab.run("python", lab.write("search.py", script)).stdout
    assert output.splitlines()[-1] == "[3, 1] {'x': 3}"


@pytest.mark.parametrize(
    ("arguments", "assessor", "problem"),
    [
        ({"maximize": ["a", "b"]}, {"name": "Medianstop"}, "assessor: sees only the score"),
        ({"minimize": "a", "optimize_mode": "maximize"}, None, "contradicts `minimize a`"),
        ({"maximize": "a", "require": ["b < c"]}, None, "require: 'b < c' is no limit"),
    ],
)
def test_a_config_that_cannot_honour_its_goals_is_refused(lab, arguments, assessor, problem):
    config = lab.config(tuner=TUNER | {"classArgs": arguments}, assessor=assessor)
    output = lab.run("trialyard", "check", config, check=False)
    assert (output.returncode, problem in output.stderr) == (2, True), output.stderr

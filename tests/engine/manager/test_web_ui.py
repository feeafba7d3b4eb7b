"""NNI's web UI in a real browser, with no network."""

import contextlib
import json
import sqlite3

import pytest
from playwright.sync_api import expect

from harness import choice, wait_for

expect.set_options(timeout=60_000)


def test_a_live_search_shows_its_trials_parameters_and_curves(lab, page):
    space = {"features": choice(24, 48), "lr": choice(0.05), "epochs": choice(3)}
    experiment = lab.start_shipped("digits", searchSpace=space, maxTrialNumber=2, assessor=None)
    trials = experiment.wait()
    page.goto(f"{experiment.url}/detail")

    for trial in trials:
        row = page.get_by_role("row").filter(has_text=trial.id)
        expect(row).to_contain_text("SUCCEEDED")
        expect(row).to_contain_text(f"{trial.final['default']:.6f}".rstrip("0"))
        row.locator("[data-icon-name=ChevronRight]").click()
        expect(page.get_by_text("features").locator("..").last).to_be_visible()
        assert str(trial.parameters["features"]) in page.locator(".openRow").last.inner_text()

    buttons = row.locator(".ms-Button--primary [data-icon-name]")
    symbols = buttons.evaluate_all("all => all.map(i => getComputedStyle(i, '::before').content)")
    assert len(set(symbols) - {"none", '"•"'}) == len(symbols) >= 3

    row.get_by_title("Intermediate").click()
    chart = page.locator(".ms-Dialog-main .echarts-for-react")
    expect(chart.locator("canvas")).to_be_visible()
    plotted = chart.evaluate(
        """element => {
            const fiber = Object.keys(element).find(key => /^__react(Fiber|Internal)/.test(key));
            let node = element[fiber];
            while (!node.memoizedProps.option) node = node.return;
            return node.memoizedProps.option.series[0].data;
        }"""
    )
    assert plotted == [metrics["default"] for metrics in trial.curve]
    assert len(plotted) == 3


# Trials by number: what each reports, how it ends, and the status that the page must give it.
CASES = [
    (2, "reports", "SUCCEEDED"),
    (0, "fails", "FAILED"),
    (9, "fails", "FAILED"),
    (1, "reports", "SUCCEEDED"),
    (2, "reports", "SUCCEEDED"),
    ("-inf", "reports", "DIVERGED"),
    ("nan", "is stopped", "DIVERGED"),
    (1, "is resumed", "SUCCEEDED"),
    (5, "waits", "RUNNING"),  # with its final result in
]
SCRIPT = f"""
    import os, time, nni

    nni.get_next_parameter()
    score, ending, _ = {CASES}[min(nni.get_sequence_id(), {len(CASES) - 1})]
    nni.report_intermediate_result(float(score))
    if ending == "is stopped" or ending == "is resumed" and not os.path.exists("resumed"):
        time.sleep(600)
    nni.report_final_result(float(score))
    time.sleep(600 if ending == "waits" else 0)
    assert ending != "fails"
"""
ASSESSOR = """
    from nni.assessor import AssessResult, Assessor

    class StopsDiverged(Assessor):
        def assess_trial(self, trial, curve):
            return AssessResult.Good if abs(curve[-1]) < 100 or curve[-1] < 0 else AssessResult.Bad
"""


def resumed_search(lab):
    """A live search of the CASES. Before its stop, it and one trial ran for 233 s more."""
    lab.write("stops.py", ASSESSOR)
    space = {
        "depth": choice(None, 3),
        "tag": choice(7),
        "lr": {"_type": "uniform", "_value": [0, 1]},
    }
    experiment = lab.create(
        SCRIPT,
        space,
        tuner={"name": "TPE", "classArgs": {"seed": 0}},  # which minimises
        assessor={"className": "stops.StopsDiverged", "codeDirectory": "."},
    )
    held = wait_for(lambda: [one for one in experiment.trials()[7:] if one.curve])[0]
    experiment.stop()
    with contextlib.closing(sqlite3.connect(experiment.folder / "db/nni.sqlite")) as db, db:
        db.execute("update ExperimentProfile set execDuration = execDuration + 233")
        earlier = "update TrialJobEvent set timestamp = timestamp - 233000 where trialJobId = ?"
        db.execute(earlier, [held.id])
    lab.write("resumed", "")
    experiment.resume()
    wait_for(lambda: [one for one in experiment.trials()[8:] if one.finals])
    return experiment


@pytest.mark.slow
def test_the_page_agrees_with_results_and_survives_its_input(lab, page):
    experiment = resumed_search(lab)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    ids = [trial.id for trial in experiment.trials()]
    check_overview(page, experiment, ids)
    check_table(page, experiment, ids)
    check_rerun(page, experiment, ids)
    assert errors == []


def check_overview(page, experiment, ids):
    page.goto(experiment.url)
    rows = page.locator(".bestTable .ms-DetailsRow")
    listed = experiment.lab.run("trialyard", "results", experiment.id, "--format", "json").stdout
    ranked = json.loads(listed)
    finished = [trial["id"] for trial in ranked if trial["status"] == "SUCCEEDED"]
    assert finished == [ids[number] for number in (3, 7, 0, 4)]
    expect(rows).to_contain_text(finished)
    expect(rows).to_have_count(4)
    expect(page.locator(".bestMetric")).to_contain_text("1.000000")
    seconds = next(trial["seconds"] for trial in ranked if trial["id"] == ids[7])
    assert experiment.get(f"trial-jobs/{ids[7]}")["seconds"] == seconds > 233
    expect(rows.nth(1)).to_contain_text(f"{int(seconds // 60)}m")

    page.get_by_role("button", name="Maximize").click()
    expect(rows).to_contain_text([ids[number] for number in (0, 4, 3, 7)])
    expect(page.locator(".bestMetric")).to_contain_text("2.000000")

    counts = " ".join(page.locator(".trialCount").inner_text().split())
    assert "Succeeded 4 9, 2 diverged Running 1 Stopped 0 Waiting 0 Failed 2" in counts
    assert int(page.locator(".circle-progress b").first.inner_text()) >= 3  # minutes
    assert "Infinity" not in page.locator("body").inner_text()
    page.get_by_text("Max duration").click()
    expect(page.locator("input.maxExperimentDuration")).to_have_value("")


def check_table(page, experiment, ids):
    page.goto(f"{experiment.url}/detail")
    rows = page.locator("#tableList .ms-DetailsRow")
    expect(rows).to_contain_text([status for *_, status in CASES])
    trials = experiment.trials()
    deep = [trial.id for trial in trials if trial.parameters["depth"] == 3]
    flat = [id_ for id_ in ids if id_ not in deep]
    assert deep
    assert flat
    for text, found in {
        "lr>abc": [],
        "depth:[null]": flat,
        "Default metric>abc": [],
        "depth:[3]": deep,
        "depth≠[3]": flat,
        "lr:[a,b]": [],
        "lr>.5": [trial.id for trial in trials if trial.parameters["lr"] > 0.5],
        "Status:[DIVERGED]": ids[5:7],
        "lr≠abc": ids,
    }.items():
        page.get_by_placeholder("Search").fill(text)
        page.get_by_role("button", name="Search", exact=True).click()
        expect(rows).to_have_count(len(found))
        if found:
            expect(rows).to_contain_text(found)
    for tab in ("Duration", "Intermediate result", "Hyper-parameter"):
        page.get_by_role("tab", name=tab).click()
    expect(page.locator(".parcoords")).to_contain_text("null")


def check_rerun(page, experiment, ids):
    page.get_by_title("Customized trial").first.click()
    expect(page.locator("input[name=lr]")).not_to_have_value("")
    page.locator("input[name=tag]").fill("7")
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_text("Submit successfully")).to_be_visible()
    experiment.request("DELETE", f"trial-jobs/{ids[-1]}").raise_for_status()
    first, *_, rerun = wait_for(lambda: (trials := experiment.trials())[9:] and trials[:10])
    assert rerun.parameters == first.parameters

"""NNI's web UI in a real browser, with no network."""

from playwright.sync_api import expect

from harness import choice

expect.set_options(timeout=60_000)


def test_a_live_search_shows_its_trials_parameters_and_curves(lab, page):
    space = {"features": choice(24, 48), "lr": choice(0.05), "epochs": choice(3)}
    experiment = lab.start_shipped("digits", searchSpace=space, maxTrialNumber=2)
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


def test_the_top_trials_follow_the_direction_and_leave_out_diverged_ones(lab, page):
    script = """
        import nni

        nni.report_final_result([3, -float("inf"), 1, float("nan"), 2][nni.get_sequence_id()])
    """
    tuner = {"name": "TPE", "classArgs": {}}  # which minimises
    experiment = lab.create(script, {"x": choice(*range(5))}, tuner=tuner, maxTrialNumber=5)
    ids = [trial.id for trial in experiment.wait()]
    page.goto(experiment.url)
    rows = page.get_by_role("row").filter(has_text="SUCCEEDED")
    expect(rows).to_contain_text([ids[2], ids[4], ids[0]])
    expect(rows).to_have_count(3)

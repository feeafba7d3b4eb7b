"""What a foreground search's pages show once it has ended."""

import json

import requests
from playwright.sync_api import expect

from harness import choice, free_port, wait_for
from tests.ui.pages import drawn, printed_address
from tests.ui.test_actions import GATED, only_experiment

# Headless Chromium hides no tab. This does what a page can notice of it.
SET_HIDDEN = """hidden => {
    Object.defineProperty(document, 'hidden', { value: hidden, configurable: true });
    window.shownFrame ??= requestAnimationFrame;
    window.requestAnimationFrame = hidden ? () => {} : shownFrame;
    document.dispatchEvent(new Event('visibilitychange'));
}"""


def start(lab, page, **more):
    """A search whose first and worst trial has ended, and whose page shows that."""
    config = lab.config(GATED, {"x": choice(1, 2, 3), **more})
    lab.write("report-0", ""), lab.write("end-0", "")
    run = lab.spawn("trialyard", "run", config, "--port", free_port())
    page.goto(address := printed_address(run))
    expect(page.locator("#best .value")).to_have_text("1")
    return run, address


def test_a_hidden_tab_gets_the_final_result_and_its_charts(lab, page):
    run, _ = start(lab, page)
    with page.expect_popup() as opened:
        page.get_by_role("link", name="NNI's page").click()
    expect(opened.value).to_have_title("Neural Network Intelligence")
    opened.value.close()

    page.evaluate(SET_HIDDEN, True)
    page.wait_for_event("request", lambda request: "hidden=true" in request.url)
    lab.write("all", "")
    run.communicate(timeout=120)
    wait_for(lambda: not lab.processes())
    # A parallel test's dashboard may take the port that is now free, and must not answer this page.
    page.route("**/*", lambda route: route.abort("connectionrefused"))
    page.evaluate(SET_HIDDEN, False)

    expect(page.locator("#connection")).to_contain_text("ended with its search")
    expect(page.locator("h1 .badge")).to_have_text("done")
    expect(page.locator("#best .value")).to_have_text("3")
    expect(page.get_by_role("link", name="NNI's page")).to_have_count(0)
    wait_for(lambda: any(3 in trace["y"] for trace in drawn(page, "#curves")))


def test_the_dashboard_alone_waits_for_a_page_that_is_away_which_claims_nothing(lab, page):
    run, address = start(lab, page, api_key=choice("made-up"))
    api = address.replace("/experiments", "/api/experiments")
    texts = {"x": "0", "api_key": '"***1"'}
    space = json.dumps({"x": choice(0, 1, 2, 3), "api_key": choice("***1")})
    assert requests.post(f"{api}/space", json={"space": space}).ok
    assert requests.post(f"{api}/queue", json=texts).ok

    page.context.set_offline(True)
    expect(page.locator("#connection")).to_contain_text("This page is out of date")
    expect(page.locator("h1 .badge")).to_be_hidden()
    lab.write("all", "")
    run.communicate(timeout=120)
    assert lab.processes("trialyard.ui")

    page.context.set_offline(False)
    expect(page.locator("#connection")).to_contain_text("ended with its search")
    expect(page.locator("h1 .badge")).to_have_text("done")
    wait_for(lambda: not lab.processes())
    assert {trial.parameters["api_key"] for trial in only_experiment(lab).trials} == {"made-up"}

"""Prediction intervals and costs, as predict, serve, evaluate and the report give them."""

import json

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from tests.serving.bundles import ORDERS, RELEASED, TESTS, trained
from trialyard import load_model
from trialyard.cli import commands
from trialyard.core.errors import InputError
from trialyard.report.page import write_report
from trialyard.results.experiment import Experiment
from trialyard.serving.app import build_app

BOUNDS = ["lower", "upper"]


def houses(count, seed, noise=1):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"area": rng.uniform(20, 200, count), "age": rng.uniform(0, 90, count)})
    return frame.assign(price=frame["area"] * (10 + noise * rng.normal(size=count))).round(3)


def customers(count, seed):
    rng = np.random.default_rng(seed)
    calls = rng.normal(size=count).round(4)
    leaves = rng.random(count) < 1 / (1 + np.exp(2 - 1.5 * calls))
    return pd.DataFrame({"calls": calls, "churn": np.where(leaves, "<b>yes", "no")})


@pytest.fixture(scope="module")
def prices(tmp_path_factory):
    folder = tmp_path_factory.mktemp("houses")
    return trained(folder, houses(2500, 0), target="price", test_share=0.1)


@pytest.fixture(scope="module")
def churn(tmp_path_factory):
    options = {"target": "churn", "cost": ("<b>yes=10",), "metric": "roc-auc"}
    return trained(tmp_path_factory.mktemp("churn"), customers(600, 0), **options)


@pytest.fixture
def trialyard(tmp_path, monkeypatch):
    """Run a command in this process, and return what it prints."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        words = [*map(str, arguments)]
        result = CliRunner().invoke(commands.build_app(), words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


def test_every_door_gives_the_same_bounds_and_they_hold(prices, trialyard, serve):
    model, new = load_model(prices), houses(2000, 1).set_axis(range(5, 2005))
    bounds = model.predict_interval(new, 0.8)
    is_inside = new["price"].between(bounds["lower"], bounds["upper"])
    by_fifth = is_inside.groupby(pd.qcut(new["area"], 5), observed=True).mean()
    assert by_fifth.tolist() == pytest.approx([0.8] * 5, abs=0.07)
    np.testing.assert_allclose(model.predict_interval(new[7:8], 0.8), bounds[7:8], rtol=1e-5)

    new.assign(lower="mine").to_csv("new.csv", index=False)
    trialyard("predict", prices, "new.csv", "--interval", 0.8, "--keep", "lower", "-o", "out.csv")
    printed = pd.read_csv("out.csv")
    assert [*printed] == ["input_lower", "prediction", *BOUNDS]
    np.testing.assert_allclose(printed[BOUNDS], bounds)
    np.testing.assert_allclose(printed["prediction"], model.predict(new))

    rows, plain, usual = new.to_dict("records"), serve(model), serve(model, level=0.8)
    for answer in (plain.post(json=rows, params={"interval": 0.8}), usual.post(json=rows)):
        np.testing.assert_allclose(pd.DataFrame(answer.json())[BOUNDS], bounds, rtol=1e-5)
    assert [*plain.post(json=rows[:1]).json()] == ["predictions"]
    narrow = usual.post(json=rows[:1], params={"interval": 0.5}).json()
    assert bounds["lower"].iloc[0] < narrow["lower"][0] < narrow["predictions"][0]
    for level in ("90", "nan", "wide"):
        assert plain.post(json=rows[:1], params={"interval": level}).status_code == 400


@pytest.mark.parametrize(
    ("bundle", "level", "message"),
    [
        (ORDERS, 0.9, "this model predicts classes"),
        (RELEASED / "image", 0.9, "this one is a network"),
        (
            TESTS / "tables/stored/version_4/bundle",
            0.9,
            "no prediction intervals, since an earlier release",
        ),
        (None, 90, "between 0 and 1, such as 0.9"),
        (None, 0, "between 0 and 1, such as 0.9"),
        (None, 0.99999, "give intervals up to a level of"),
    ],
)
def test_intervals_that_cannot_be_had_are_refused(prices, trialyard, bundle, level, message):
    model = load_model(bundle := bundle or prices)
    for use in (lambda: model.predict_interval([1], level), lambda: build_app(model, "m", level)):
        with pytest.raises(InputError, match=message) as caught:
            use()
        assert str(TESTS) not in str(caught.value)
    for command in (("predict", bundle, "a.csv"), ("evaluate", bundle, "a.csv"), ("serve", bundle)):
        with pytest.raises(InputError, match=message):
            trialyard(*command, "--interval", level)


def evaluated(trialyard, bundle, frame, *flags):
    frame.to_csv("new.csv", index=False)
    return json.loads(trialyard("evaluate", bundle, "new.csv", "--format", "json", *flags))


def test_evaluate_measures_the_coverage_of_the_rows_that_have_a_value(prices, trialyard):
    new = houses(1000, 2)
    bounds = load_model(prices).predict_interval(new)
    new.loc[::10, "price"] = np.nan
    found = evaluated(trialyard, prices, new)["coverage"]
    share = new["price"].between(bounds["lower"], bounds["upper"]).sum() / 900
    assert (found["level"], found["examples"], found["is_too_low"]) == (0.9, 900, False)
    assert found["share"] == pytest.approx(share) == pytest.approx(np.mean(found["fifths"]))
    assert found["widths"][4] > 3 * found["widths"][0]
    half = evaluated(trialyard, prices, new, "--interval", 0.5)["coverage"]
    assert half["share"] == pytest.approx(0.5, abs=0.06)


def test_evaluate_tells_when_intervals_no_longer_hold(prices, trialyard, page, tmp_path):
    mixed = pd.concat([houses(2500, 0), houses(2000, 3, noise=3)])  # training's rows hide nothing
    found = evaluated(trialyard, prices, mixed, "-o", tmp_path / "page.html")["coverage"]
    assert found["is_too_low"]
    assert found["share"] < 0.55
    printed = trialyard("evaluate", prices, "new.csv")
    assert f"{found['share']:.1%} of {found['examples']:,} new examples" in printed
    page.goto((tmp_path / "page.html").as_uri())
    expect(page.locator(".notice.bad").last).to_contain_text("hold fewer true values")
    shares = page.locator("#coverage td:nth-child(2)").all_inner_texts()
    assert shares == [f"{share:.1%}" for share in (found["share"], *found["fifths"])]


def test_evaluate_gives_the_expected_cost_of_the_decisions(churn, trialyard, page, tmp_path):
    new, model = customers(2000, 1), load_model(churn)
    costs = {}
    for threshold in (0.5, None):
        is_wrong = model.predict(new, threshold=threshold) != new["churn"]
        flags = ["--threshold", threshold] if threshold else ["-o", tmp_path / "page.html"]
        found = evaluated(trialyard, churn, new, *flags)
        costs[threshold] = found["scores"]["cost"]["value"]
        assert costs[threshold] == pytest.approx((is_wrong * (10 - 9 * new.churn.eq("no"))).mean())
    assert costs[None] < 0.6 * costs[0.5]
    assert (found["costs"], found["coverage"]) == ([[0, 10], [1, 0]], None)
    prices = "'<b>yes' predicted as 'no' costs 10"
    assert prices in trialyard("evaluate", churn, "new.csv")
    page.goto((tmp_path / "page.html").as_uri())
    expect(page.locator("#prices")).to_contain_text(prices)
    expect(page.locator(".tiles")).to_contain_text(f"Expected cost{costs[None]:.4f}")


def test_the_report_shows_the_coverage_and_the_cost(prices, churn, page, tmp_path):
    def open_report(bundle):
        experiment = Experiment("empty", tmp_path, {"trialCodeDirectory": str(bundle)}, [])
        write_report(experiment, tmp_path / "report.html")
        page.goto((tmp_path / "report.html").as_uri())
        return load_model(bundle).manifest

    coverage = open_report(prices)["table"]["coverage"]
    for column, split in ((2, "test"), (4, "validation")):
        shares = page.locator(f"#coverage td:nth-child({column})").all_inner_texts()
        assert shares == [
            f"{x:.1%}" for x in (coverage[split]["share"], *coverage[split]["fifths"])
        ]
    cost = open_report(churn)["scores"]["validation"]["cost"]
    expect(page.locator("#model-tiles")).to_contain_text(f"Expected cost{cost:.4f}")
    expect(page.locator("#prices")).to_contain_text("'<b>yes' predicted as 'no' costs 10")


def test_the_servers_page_shows_the_interval(prices, serve, page):
    client = serve(model := load_model(prices), level=0.8)
    page.goto(f"http://127.0.0.1:{client.port}/")
    page.get_by_label("area").fill("100")
    page.get_by_label("age").fill("10")
    page.get_by_role("button").click()
    [[lower, upper]] = model.predict_interval({"area": 100, "age": 10}, 0.8).to_numpy()
    expect(page.locator("#interval")).to_have_text(
        f"80% prediction interval: {lower:.6g} to {upper:.6g}"
    )

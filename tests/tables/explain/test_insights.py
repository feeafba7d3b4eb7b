"""What is measured of a model whose workings are known."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import precision_score, recall_score

from trialyard.data.sheets.column import Column
from trialyard.models.bundles.diagnostics import read_insights
from trialyard.tables.explain import importance
from trialyard.tables.explain.drift import profile_columns
from trialyard.tables.explain.importance import HeldOut
from trialyard.tables.explain.insights import write_insights
from trialyard.tables.schema import Schema

ROWS = 1000


@pytest.fixture
def draw():
    return np.random.default_rng(1)


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """On a clock that only predictions advance, so that the machine's speed changes nothing."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(importance, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def measure(
        columns, model, actual, classes=(), seconds=5, weights=None, clusters=None, **fields
    ):
        """`columns` has each name's kind and values."""
        described = [Column(name=name, kind=kind) for name, (kind, _) in columns.items()]
        values = [cells for _, cells in columns.values()]
        fields = {"target": "y", "header": [], "dropped": {}, "metric": "", "measured": ""} | fields
        weights = np.ones(len(actual)) if weights is None else weights

        def predict(altered, rows):
            clock.now += 0.03 + len(rows) * 1e-4
            return model(altered, rows).reshape(len(rows), -1)

        outputs = predict(values, np.arange(len(actual)))
        schema, clock.now = Schema(columns=described, **fields), 0.0
        rows = HeldOut(values, actual, weights, predict, clusters)
        write_insights(tmp_path, schema, list(classes), rows, actual, outputs, weights, seconds)
        assert clock.now <= max(seconds, 0.05)
        return read_insights(tmp_path)

    return measure


def numbers(table):
    return {f"x{at}": ("number", cells) for at, cells in enumerate(table)}


def two_classes(values, _):
    return np.c_[1 - values[0], values[0]]


def test_importance_and_dependence_are_those_of_the_cause(measure, draw):
    x = draw.normal(size=(3, 2 * ROWS))
    y = 3 * x[0] - x[1] + draw.normal(size=2 * ROWS)
    model = LinearRegression().fit(x.T[ROWS:], y[ROWS:])

    found = measure(numbers(x[:, :ROWS]), lambda v, _: model.predict(np.transpose(v)), y[:ROWS])

    strong, weak, idle = found.importance.columns
    assert [one.column for one in (strong, weak, idle)] == ["x0", "x1", "x2"]
    # A shuffle adds twice the term's variance to a squared error of 1.
    assert (strong.value, weak.value) == pytest.approx((19**0.5 - 1, 3**0.5 - 1), rel=0.1)
    assert 0 < weak.low < weak.value < weak.high < strong.low
    assert abs(idle.value) < 0.01
    losses = found.importance.unshuffled, found.importance.constant
    assert losses == pytest.approx((1, 11**0.5), rel=0.1)
    slopes = {
        one.column: np.polyfit(one.values, one.curves[0].means, 1)[0] for one in found.effects
    }
    assert slopes == pytest.approx({"x0": 3, "x1": -1}, rel=0.1)
    assert (found.calibration, found.trade_off) == (None, None)


def test_the_interval_holds_the_true_rise_95_times_in_100(measure, draw):
    held = 0
    for _ in range(200):
        x = draw.normal(size=(1, 300))
        y = x[0] + draw.normal(size=300)
        [rise] = measure(numbers(x), lambda v, _: v[0], y, seconds=0.15).importance.columns
        held += rise.low <= 3**0.5 - 1 <= rise.high
    assert 175 <= held <= 198


def test_each_altered_row_comes_with_its_origin_and_weights_count(measure, draw):
    x, group = draw.normal(size=(2, ROWS)), np.arange(ROWS) % 3

    def model(values, rows):
        return np.where(group[rows] == 0, values[0], values[1])

    weights = np.array([20.0, 1, 0])[group]
    found = measure(numbers(x), model, model(x, np.arange(ROWS)), weights=weights, metric="mae")

    assert (found.importance.loss, found.importance.unshuffled) == ("mae", 0)
    assert (found.rows, found.weighted) == (667, True)
    rises = {one.column: one.value * np.pi**0.5 / 2 for one in found.importance.columns}
    assert rises == pytest.approx({"x0": 20 / 21, "x1": 1 / 21}, rel=0.15)


def test_categories_blanks_and_the_parts_of_a_date(measure, draw):
    shop = draw.choice(
        np.array(["", "north", *"abcdefghij"], object), ROWS, p=[0.2] * 2 + [0.06] * 10
    )
    size = np.where(draw.random(ROWS) < 0.2, np.nan, draw.integers(0, 3, ROWS))
    day = draw.uniform(19000, 20000, ROWS)
    note = draw.choice(np.array(["late again", "fine"], object), ROWS)

    def model(values, _):
        shop, size, day, note = values
        dates = np.floor(day).astype(int).astype("datetime64[D]")
        by_date = 4 * ~np.is_busday(dates) + 3 * (day % 1 >= 0.5)
        return 5 * (shop == "north") + np.nan_to_num(size, nan=7) + by_date + 9 * (note == "fine")

    kinds = {"shop": "category", "size": "number", "day": "date", "note": "text"}
    values = [shop, size, day, note]
    columns = {name: (kind, v) for (name, kind), v in zip(kinds.items(), values, strict=True)}
    found = measure(columns, model, model(values, None))

    assert found.importance.columns[0].column == "note"
    effects = {one.axis: one for one in found.effects}
    assert set(effects) == {"category", "number", "weekday", "hour"}

    def raised(axis):
        means = np.array(effects[axis].curves[0].means)
        pairs = zip(effects[axis].values, (means - means.min()).round(6), strict=True)
        return {value: rise for value, rise in pairs if rise}

    assert (raised("category"), effects["category"].omitted) == ({"north": 5}, 4)
    assert raised("weekday") == {"Sat": 4, "Sun": 4}
    assert raised("hour") == dict.fromkeys(range(12, 24, 2), 3)
    [curve] = effects["number"].curves
    assert (raised("number"), curve.blank - curve.means[0]) == ({1: 1, 2: 2}, pytest.approx(7))


def test_the_categories_are_trainings_commonest_and_none_is_rare(measure, draw):
    def model(values, _):
        return 5.0 * (values[0] == "a")

    trained = np.repeat([*"abcdefghijk", "secret"], [*range(30, 19, -1), 4]).astype(object)
    held_out, columns = draw.choice(np.unique(trained), ROWS), [Column(name="x", kind="category")]
    for rows, expected in ((trained, [*"abcdefgh"]), (trained[[*range(59), -1]], ["a", "b"])):
        known = profile_columns(columns, [rows])
        insights = measure(
            {"x": ("category", held_out)}, model, model([held_out], 0), profile=known
        )
        assert insights.effects[0].values == expected


def test_rows_of_one_group_narrow_no_interval_of_importance(measure, draw):
    groups = np.arange(ROWS) % 10
    x = draw.normal(size=10)[groups]

    def width(**options):
        [rise] = measure(numbers([x]), lambda values, _: values[0], x, **options).importance.columns
        return rise.high - rise.low

    assert width(clusters=groups) > 2 * width()


def test_a_dates_trend_is_told_from_its_season(measure, draw):
    def model(values, _):
        months = values[0].astype(int).astype("datetime64[D]").astype("datetime64[M]").astype(int)
        return values[0] / 1000 + 4 * (months % 12 == 11)

    day = draw.integers(14000, 18000, ROWS).astype(float)
    trend, season = measure({"day": ("date", day)}, model, model([day], None)).effects

    assert np.polyfit(trend.values, trend.curves[0].means, 1)[0] == pytest.approx(1e-3, rel=0.2)
    assert season.values[np.argmax(season.curves[0].means)] == "Dec"


def test_of_many_classes_those_that_a_column_moves_are_kept(measure, draw):
    def model(values, _):
        odds = np.exp(np.outer(values[0], (np.arange(30) == 7) * 3.0 - (np.arange(30) == 22) * 3))
        return odds / odds.sum(1, keepdims=True)

    x = draw.normal(size=(1, ROWS))
    actual = np.array([draw.choice(30, p=row) for row in model(x, None)])
    found = measure(numbers(x), model, actual, [f"c{at}" for at in range(30)])

    curves = {curve.label: curve.means for curve in found.effects[0].curves}
    assert len(curves) == 5
    assert curves["c7"][-1] > 0.8 > 0.01 > curves["c22"][-1]
    assert (found.calibration.label, found.trade_off) == (None, None)
    assert found.calibration.error < 0.04


def test_calibration_and_the_threshold_of_a_rare_class(measure, draw):
    chances = draw.beta(0.2, 6, 20_000)
    actual = (draw.random(20_000) < chances).astype(int)
    weights = draw.uniform(1, 3, 20_000)
    given = {"classes": ["no", "yes"], "seconds": 0, "weights": weights, "positive": 1}

    true = measure(numbers([chances]), two_classes, actual, threshold=0.123, **given)
    inflated = measure(numbers([chances**0.5]), two_classes, actual, **given)

    assert true.calibration.error < 0.005
    assert inflated.calibration.error == pytest.approx(np.mean(chances**0.5 - chances), abs=0.005)
    assert sum(one.low <= one.predicted <= one.high for one in true.calibration.bins) >= 8
    assert true.calibration.bins[-1].predicted > 0.3
    assert all(one.high < one.predicted for one in inflated.calibration.bins[1:])
    trade, chosen = true.trade_off, chances >= 0.123
    at = trade.thresholds.index(trade.chosen)
    assert (trade.label, trade.chosen, true.importance) == ("yes", 0.123, None)
    assert [trade.precision[at], trade.recall[at]] == pytest.approx(
        [score(actual, chosen, sample_weight=weights) for score in (precision_score, recall_score)]
    )
    assert trade.flagged[at] == pytest.approx(np.average(chosen, weights=weights))


@pytest.mark.parametrize("seconds", [0.3, 1])
def test_the_few_causes_among_4000_columns_are_found_in_time(measure, draw, seconds):
    columns = numbers(draw.normal(size=(3999, ROWS)))
    columns["shop"] = ("category", draw.choice(np.array([*"abc"], object), ROWS))

    def model(values, _):
        return values[3000] + np.abs(values[17]) * 1.7 + 2 * (values[-1] == "b")

    actual = model([cells for _, cells in columns.values()], None)
    found = measure(columns, model, actual, seconds=seconds).importance

    assert {one.column for one in found.columns if one.low > 0} == {"x3000", "x17", "shop"}
    assert (found.others.column, found.others.value) == (None, 0)


def test_what_the_screening_misses_shows_among_the_other_columns(measure, draw):
    x = draw.choice([-1.0, 1], (2000, ROWS))
    found = measure(numbers(x), lambda v, _: v[5] * v[900], x[5] * x[900], seconds=1).importance
    assert found.others.low > 1


@pytest.mark.parametrize(
    ("cells", "seconds"),
    [([1, 2], 1), (range(500), 0.01), ([1e300, -1e300] * 9, 1), ([np.nan] * 20, 1)],
)
def test_what_cannot_be_measured_is_left_out(measure, cells, seconds):
    x = np.array([cells], float)
    found = measure(numbers(x), lambda v, _: v[0], np.ones(x.shape[1]), seconds=seconds)
    assert (found.rows, found.importance, found.effects) == (x.shape[1], None, [])

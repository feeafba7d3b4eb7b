"""Costs, relative errors and scorers steer a model, and are computed as scikit-learn does."""

import re
import shutil

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as reference

from tables.fits import model_of
from trialyard.core import metrics
from trialyard.core.errors import InputError
from trialyard.tables.measures import Scorer, cost_matrix, describe_costs


def churn(rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows).round(3)
    chance = 1 / (1 + np.exp(2 - 1.5 * x))
    return pd.DataFrame(
        {"x": x, "y": np.where(rng.random(rows) < chance, "left", "stayed")}
    ), chance


def amounts(rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 3, rows).round(3)
    return pd.DataFrame({"x": x, "y": (50 * np.exp(x) * rng.lognormal(0, 0.7, rows)).round(2)})


def scorer_file(tmp_path, scorer, labels=()):
    (tmp_path / "scorer").write_bytes(cloudpickle.dumps(Scorer(scorer, dict(labels))))
    return str(tmp_path / "scorer")


def test_costs_set_the_threshold_and_leave_the_probabilities(plan_of, tmp_path):
    plan = plan_of(churn(3000, 0)[0], 5, cost=("left=10",))
    assert (
        "Costs: an actual 'left' predicted as 'stayed' costs 10; "
        "an actual 'stayed' predicted as 'left' costs 1."
    ) in plan.lines
    model, (new, chance) = model_of(tmp_path, "linear"), churn(5000, 1)
    assert model.schema.threshold == pytest.approx(1 / 11)
    assert abs(model.predict_proba(new)[:, 0] - chance).mean() < 0.02

    def cost(says_left):
        return np.where(says_left, 1 - chance, 10 * chance).mean()

    assert cost(model.predict(new) == "left") < 1.01 * cost(chance >= 1 / 11)
    assert model.manifest["scores"]["validation"]["cost"] == pytest.approx(
        cost(chance >= 1 / 11), rel=0.12
    )
    assert plan.constant["validation"]["cost"] == pytest.approx(1 - chance.mean(), abs=0.03)


def test_of_several_classes_the_cheapest_is_predicted(plan_of, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=600).round(3)})
    frame["y"] = np.array([*"abc"])[np.digitize(frame["x"] + rng.normal(size=600), [-0.6, 0.6])]
    plan_of(frame, 1, cost=("a=4", "a:b=2", "c:b=0.5"), metric="log-loss")
    model = model_of(tmp_path, "linear")
    probabilities = model.predict_proba(frame)
    cheapest = (probabilities @ [[0, 2, 4], [1, 0, 1], [1, 0.5, 0]]).argmin(1)
    assert (model.predict(frame) == np.array([*"abc"])[cheapest]).all()
    assert (cheapest != probabilities.argmax(1)).mean() > 0.1
    assert "cost" in model.manifest["intervals"]["validation"]


def test_any_prices_are_read_back_whatever_the_labels():
    rng = np.random.default_rng(0)
    labels = ["Yes", "yes", "a=b", "<=50K", "10:30", "x y", "é", "1", "-1"]
    for _ in range(100):
        classes = rng.choice(labels, rng.integers(2, 6), replace=False).tolist()
        wanted = rng.integers(1, 9, (len(classes),) * 2) / 2 * (1 - np.eye(len(classes)))
        given = [f"{classes[a]}:{classes[b]}={wanted[a, b]}" for a, b in np.argwhere(wanted)]
        given += [f"{classes[0]}=99"]
        assert cost_matrix(rng.permutation(given).tolist(), classes) == wanted.tolist()


def test_costs_are_said_in_words():
    assert describe_costs(cost_matrix(["A=5", "b:c=2"], [*"abc"]), [*"abc"]) == (
        "Costs: missing 'a' costs 5; an actual 'b' predicted as 'c' costs 2; "
        "any other mistake costs 1."
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost": ("10",)}, "the classes are 'left'"),
        ({"cost": ("fn=10",)}, "takes ACTUAL=PRICE"),
        ({"cost": ("left=-1",)}, "a price of 0 or more"),
        ({"cost": ("left=nan",)}, "a price of 0 or more"),
        ({"cost": ("left=1,5",)}, "a price of 0 or more"),
        ({"cost": ("left=2", "LEFT=3")}, "two prices"),
        ({"cost": ("left:left=2",)}, "a right answer"),
        ({"cost": ("left=0",)}, "always predicting 'stayed' is free"),
        ({"cost": ("left=2",), "metric": "f1"}, "give one of them"),
        ({"cost": ("left=2",), "target": "x"}, "the target is an amount"),
        ({"metric": "cost"}, "give them with --cost"),
        ({"metric": "rmsle", "target": "x"}, "row 3, column 'x': '-0.132' is negative"),
        ({"metric": "mape", "target": "x"}, "row 5, column 'x': '0.0' is zero"),
    ],
)
def test_a_measure_that_cannot_be_meant_is_refused(read, options, message):
    frame = churn(100, 0)[0]
    frame.loc[3, "x"] = 0
    with pytest.raises(InputError, match=re.escape(message)):
        read(frame, **options)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("rmsle", reference.root_mean_squared_log_error),
        ("mape", reference.mean_absolute_percentage_error),
    ],
)
def test_a_relative_error_is_scikit_learns_and_steers_the_model(plan_of, tmp_path, name, function):
    new, found = amounts(4000, 1), {}
    for metric in ("rmse", name):
        plan = plan_of(amounts(1500, 0), 2, metric=metric)
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
        y_pred = model_of(tmp_path, "boosted").predict(new)
        found[metric] = function(new["y"], y_pred)
    best = 50 * np.exp(new["x"] - 0.7**2 * (name == "mape"))
    assert found[name] < min(1.05 * function(new["y"], best), 0.96 * found["rmse"])
    weights, y_true = new["x"].to_numpy(), new["y"].to_numpy()
    assert metrics.score(name, y_true, y_pred[:, None], None, weights) == pytest.approx(
        function(y_true, y_pred, sample_weight=weights)
    )
    y_train = amounts(1500, 0)["y"]
    constants = [function(y_train, np.full(1500, one)) for one in np.geomspace(20, 500, 60)]
    assert plan.constant["validation"][name] == pytest.approx(min(constants), rel=0.01)


def test_a_scorer_sets_a_classifiers_threshold(plan_of, tmp_path):
    """The labels are the user's own, in an order that is not the table's."""
    scorer = reference.make_scorer(reference.fbeta_score, beta=3, pos_label=True)
    labels = {"stayed": False, "left": True}
    plan_of(churn(2000, 0)[0], 2, scorer=scorer_file(tmp_path, scorer, labels))
    model, (new, _) = model_of(tmp_path, "linear"), churn(4000, 1)
    found = reference.fbeta_score(new["y"] == "left", model.predict(new) == "left", beta=3)
    assert model.schema.threshold < 0.15
    assert model.manifest["scores"]["validation"]["scorer"] == pytest.approx(found, abs=0.04)


def test_a_scorer_gets_the_probability_of_its_own_positive_class(tmp_path):
    frame, chance = churn(300, 0)
    scorer = Scorer(reference.get_scorer("roc_auc"), {"stayed": 0, "left": 1})
    y_true, outputs = (frame["y"] == "stayed").to_numpy(int), np.c_[chance, 1 - chance]
    found = scorer(["left", "stayed"], y_true, weights := np.arange(300.0), outputs, None)
    assert found == pytest.approx(
        reference.roc_auc_score(1 - y_true, chance, sample_weight=weights)
    )


def test_a_scorer_shifts_a_regression(plan_of, tmp_path):
    scorer = reference.make_scorer(reference.mean_pinball_loss, alpha=0.9, greater_is_better=False)
    plan_of(amounts(1500, 0), 2, scorer=scorer_file(tmp_path, scorer))
    new = amounts(4000, 1)
    below = (new["y"] <= model_of(tmp_path, "boosted").predict(new)).mean()
    assert below == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        (lambda model, X, y: X["x"] @ model.predict(X), "it reads X"),
        (reference.get_scorer("accuracy"), "continuous is not supported"),
    ],
)
def test_a_scorer_that_cannot_work_is_refused_before_the_search(read, tmp_path, scorer, message):
    with pytest.raises(InputError, match=f"cannot score this target: {message}"):
        read(amounts(100, 0), scorer=scorer_file(tmp_path, scorer))

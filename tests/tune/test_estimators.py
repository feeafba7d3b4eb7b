"""The scikit-learn estimators, through real searches."""

import copy
import importlib
import pickle
import signal
from pathlib import Path
from threading import Lock

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectFromModel
from sklearn.metrics import f1_score, make_scorer
from sklearn.model_selection import KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from harness import ROOT, Lab
from trialyard import TabularClassifier, TabularRegressor, load_model
from trialyard.core.errors import InputError

ROWS = 300
FINDINGS = ("metric_", "validation_scores_", "members_", "importances_", "feature_importances_")
IN_A_THREAD = """
    import pickle
    from concurrent.futures import ThreadPoolExecutor
    from pathlib import Path
    from trialyard import TabularClassifier

    X, y, weights = pickle.loads(Path("data.pickle").read_bytes())
    model = TabularClassifier(budget=10, metric="roc_auc")
    fitting = ThreadPoolExecutor().submit(model.fit, X, y, weights, groups=X["shop"])
    fitting.result().predict(X)
    Path("model.pickle").write_bytes(pickle.dumps(model))
"""


def parcels(seed=0):
    """10 sorts before 2 as text, and a feature has the name that a target gets."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "size": rng.normal(size=ROWS),
            "colour": pd.Categorical(rng.choice(["red", "blue", None], ROWS)),
            "target": rng.normal(size=ROWS),
            "shop": rng.integers(30, size=ROWS),
            "depot": pd.Categorical(rng.integers(3, size=ROWS)),
        },
        index=rng.permutation(ROWS),
    )
    merit = X["size"] + X["target"] + 2 * (X["colour"] == "red")
    return X, np.array([10, 2, -1], np.int16)[np.digitize(merit, [0, 1.5])]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("estimator"))
    X, y = parcels()
    y[:3] = 7  # a class of no weight
    (lab.folder / "data.pickle").write_bytes(pickle.dumps((X, y, y != 7)))
    (lab.folder / "tmp").mkdir()
    lab.env["TMPDIR"] = str(lab.folder / "tmp")
    yield lab, lab.run("python", lab.write("fit.py", IN_A_THREAD))
    lab.close()


@pytest.fixture(scope="module")
def model(fitted):
    return pickle.loads((fitted[0].folder / "model.pickle").read_bytes())


def test_a_fit_says_only_its_warnings_and_leaves_nothing(fitted, model):
    lab, output = fitted
    assert output.stdout == ""
    assert "UserWarning: Left out 3 rows with a 'sample_weight' of 0" in output.stderr
    assert len(output.stderr.splitlines()) == 2 * len(model.warnings_)
    left = {path.name for path in lab.folder.rglob("*")}
    assert left == {"home", "tmp", "data.pickle", "fit.py", "model.pickle"}
    assert lab.processes() == []


def test_labels_keep_their_type_and_order(model):
    X, y = parcels(seed=1)
    assert model.classes_.tolist() == [-1, 2, 7, 10]
    assert model.classes_.dtype == model.predict(X).dtype == np.int16
    assert model.score(X, y) > 0.8
    probabilities = model.predict_proba(X)
    assert (model.classes_[probabilities.argmax(1)] == y).mean() > 0.8
    assert probabilities.sum(1) == pytest.approx(np.ones(ROWS))
    assert not probabilities[:, 2].any()


def test_predicting_warns_of_what_the_command_notes(model, capsys):
    X = parcels(seed=1)[0][:1]
    for method in (model.predict, model.predict_proba):
        with pytest.warns(UserWarning, match="'size'|'colour'") as caught:
            method(X.assign(size="2 cm", colour="never seen"))
        assert [str(one.message) for one in caught] == [
            "The numbers in 'size' are read without their unit, 'cm'.",
            "Drift: 'colour' has an unseen category in 1 of 1 row: 'never seen'.",
        ]
        assert {one.filename for one in caught} == {__file__}
    assert capsys.readouterr().err == ""
    with pytest.raises(ValueError, match="'big' is not a number; correct it, or make it NaN"):
        model.predict(X.assign(size="big"))


def test_a_pandas_category_of_numbers_stays_one(model, tmp_path):
    columns = load_model(model.save(tmp_path)).manifest["table"]["columns"]
    assert {one["name"]: one["kind"] for one in columns}["depot"] == "category"


def test_columns_go_by_name_or_by_position(model):
    X, _ = parcels(seed=1)
    expected = model.predict_proba(X)
    assert (model.feature_names_in_.tolist(), model.n_features_in_) == (list(X), 5)
    for same in (X[["target", "depot", "colour", "size"]], X.to_numpy()):
        np.testing.assert_array_equal(model.predict_proba(same), expected)
    with pytest.raises(ValueError, match="X has 3 features"):
        model.predict(X.to_numpy()[:, :3])


def test_a_copy_and_a_saved_bundle_predict_the_same(model, tmp_path):
    X, _ = parcels(seed=1)
    bundle = load_model(model.save(tmp_path))
    np.testing.assert_array_equal(copy.deepcopy(model).predict_proba(X), model.predict_proba(X))
    assert bundle.predict(X).tolist() == model.predict(X).tolist()
    table = bundle.manifest["table"]
    assert table["metric"] == "roc-auc"
    assert table["dropped"] == {"shop": "the group", "sample_weight": "the weight"}
    with pytest.raises(InputError, match="overwrite=True"):
        model.save(tmp_path)
    model.save(tmp_path, overwrite=True)
    assert load_model(tmp_path).classes == bundle.classes


def test_a_clone_has_the_parameters_and_no_model(model, tmp_path):
    fresh = pickle.loads(pickle.dumps(clone(model)))
    assert fresh.get_params() == model.get_params()
    assert is_classifier(fresh)
    assert is_regressor(TabularRegressor())
    for use in (lambda: fresh.predict(parcels()[0]), lambda: fresh.save(tmp_path)):
        with pytest.raises(NotFittedError):
            use()
    for name in FINDINGS:
        with pytest.raises(NotFittedError):
            getattr(fresh, name)
    assert clone(TabularClassifier(cost={(2, 10): 5})).cost == {(2, 10): 5}


def test_it_tells_its_scores_and_members(model, tmp_path):
    manifest = load_model(model.save(tmp_path)).manifest
    scores, members = model.validation_scores_, model.members_
    assert model.metric_ == scores.index[0] == "roc-auc"
    assert scores["score"].to_dict() == manifest["scores"]["validation"]
    assert ((scores["low"] <= scores["score"]) & (scores["score"] <= scores["high"])).all()
    assert scores.loc["roc-auc", "constant_guess"] == pytest.approx(0.5)
    assert sorted(members["family"]) == sorted(x["family"] for x in manifest["table"]["members"])
    assert members["weight"].is_monotonic_decreasing
    assert members["weight"].sum() == pytest.approx(1)
    assert all(members["parameters"])


def test_it_tells_which_columns_matter(model):
    X, _ = parcels(seed=1)
    importances, causes = model.importances_, {"size", "target", "colour"}
    assert {*importances.index[:3]} == causes
    assert importances.loc["shop"].tolist() == [0, 0, 0]  # the group is no input
    assert model.feature_importances_.sum() == pytest.approx(1)
    selector = SelectFromModel(model, threshold=0.05, prefit=True)
    assert {*X.columns[selector.get_support()]} == causes


def test_it_explains_rows_with_the_labels_and_the_index_that_it_was_given(model):
    X = parcels(seed=1)[0][:15]
    reasons = model.explain(X)
    assert reasons.index.equals(X.index)
    np.testing.assert_array_equal(reasons["prediction"].to_numpy(), model.predict(X), strict=True)
    assert {*reasons["reason_1"]} <= {"size", "target", "colour"}


def test_an_estimator_that_a_release_pickled_tells_what_it_has():
    stored = ROOT / "tests/released/stored/objects.pickle"
    regressor, rows, predictions = pickle.loads(stored.read_bytes())["regressor"]
    X = pd.DataFrame(rows)
    assert regressor.validation_scores_.index[0] == regressor.metric_ == "rmse"
    assert regressor.members_["weight"].sum() == pytest.approx(1)
    assert {*regressor.importances_.index} == {*X}
    assert regressor.explain(X)["prediction"].tolist() == pytest.approx(predictions)
    assert clone(regressor).get_params() == regressor.get_params()
    with pytest.raises(ValueError, match="has no prediction intervals"):
        regressor.predict_interval(X)


def test_a_classifier_that_was_pickled_without_costs_has_none(model):
    state = {name: value for name, value in model.__getstate__().items() if name != "cost"}
    earlier = TabularClassifier.__new__(TabularClassifier)
    earlier.__setstate__(state)
    assert clone(earlier).cost is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_costs_set_the_decisions():
    X, y = parcels()
    y = np.random.default_rng(0).permutation(y)  # so that no row is sure
    model = TabularClassifier(budget=10, cost={2: 20, (10, -1): 3}).fit(X, y)
    costs = np.array([[0, 1, 1], [20, 0, 20], [3, 1, 0]])
    cheapest = model.classes_[(model.predict_proba(X) @ costs).argmin(1)]
    assert model.predict(X).tolist() == cheapest.tolist()
    assert (cheapest == 2).mean() > 0.9
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx((y == 2).mean(), abs=0.05)
    assert model.metric_ == model.validation_scores_.index[0] == "cost"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_regressor_follows_a_scorer_of_the_users_module_and_gives_intervals(
    tmp_path, monkeypatch
):
    (tmp_path / "stock.py").write_text(
        "def loss(actual, predicted):\n"
        "    return (abs(actual - predicted) * (1 + 8 * (actual > predicted))).mean()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    scorer = make_scorer(importlib.import_module("stock").loss, greater_is_better=False)
    rng = np.random.default_rng(0)
    X = pd.DataFrame({" two  spaces": rng.normal(size=2000)}, rng.permutation(2000))
    y = 3 * X.iloc[:, 0] + rng.normal(size=2000)
    model = TabularRegressor(budget=10, metric=scorer).fit(X[:1000], y[:1000])
    model, X, y = pickle.loads(pickle.dumps(model)), X[1000:], y[1000:]
    assert model.metric_ == "scorer"
    assert model.validation_scores_.loc["scorer", "score"] == pytest.approx(
        scorer(model, X, y), rel=0.15
    )
    assert (model.predict(X) > y).mean() == pytest.approx(0.9, abs=0.05)
    bounds = model.predict_interval(X, 0.9)
    assert y.between(bounds["lower"], bounds["upper"]).mean() == pytest.approx(0.9, abs=0.06)
    assert {*model.explain(X[:3])["reason_1"]} == {*model.importances_.index} == {*X}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_regressor_is_cross_validated_in_a_pipeline():
    rng = np.random.default_rng(0)
    X = np.c_[rng.permutation(ROWS), rng.normal(size=ROWS)]  # the first looks like an id
    y = X[:, 0] / 50 + X[:, 1]
    pipeline = make_pipeline(FunctionTransformer(sparse.csr_array), TabularRegressor(budget="10s"))
    results = cross_validate(pipeline, X, y, cv=KFold(2), error_score="raise")
    assert min(results["test_score"]) > 0.9


@pytest.mark.parametrize(
    ("estimator", "changes", "message"),
    [
        (TabularClassifier(budget=3), {}, "^budget must be from 10s"),
        (TabularClassifier(metric="rmse"), {}, "^metric rmse does not fit"),
        (TabularRegressor(metric=3), {}, "metric must be a name"),
        (TabularRegressor(metric="neg_log_loss"), {}, "^metric log-loss does not fit"),
        (TabularRegressor(metric="neg_rmse"), {}, "a scikit-learn scorer or its name also works"),
        (TabularClassifier(metric=f1_score), {}, "^metric is no scorer.*make_scorer"),
        (TabularClassifier(metric=make_scorer(f1_score, lock=Lock())), {}, "cannot be pickled"),
        (TabularClassifier(cost=10), {}, "^cost must be a dict"),
        (TabularClassifier(cost={"10": 2}), {}, "^cost names '10', and the labels of y are -1, 2"),
        (TabularClassifier(cost={(2, 10): -1}), {}, "^cost needs prices of 0 or more"),
        (TabularRegressor(), {"y": ["a"] * ROWS}, "y must hold numbers"),
        (TabularRegressor(), {"X": np.ones(ROWS)}, "reshape"),
        (TabularClassifier(), {"y": np.linspace(0, 1, ROWS)}, "use TabularRegressor"),
        (TabularClassifier(), {"y": ["a", None] * 150}, "y is missing at position 1"),
        (TabularClassifier(), {"y": ["a", "a "] * 150}, "only by spaces"),
        (TabularClassifier(), {"groups": [1, 2]}, "groups needs one value for each of the 300"),
        (TabularClassifier(time="sise"), {}, "^time='sise' is not a column of X; did you mean"),
    ],
)
def test_bad_input_is_a_value_error_that_names_the_argument(estimator, changes, message):
    X, y = parcels()
    with pytest.raises(ValueError, match=message):
        estimator.fit(**{"X": X, "y": y} | changes)


@pytest.mark.slow
def test_an_interrupted_fit_ends_its_search(lab):
    script = """
        from sklearn.datasets import load_iris
        from trialyard import TabularClassifier

        TabularClassifier(budget="10m", verbose=True).fit(*load_iris(return_X_y=True))
    """
    process = lab.spawn("python", lab.write("fit.py", script))
    assert any("Web UI" in line for line in process.stdout)
    folder = Path(lab.processes("trialyard.cli")[0].cwd())
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=120)[1]
    assert lab.processes() == []
    assert not folder.exists()

"""`trialyard evaluate`, against scikit-learn's metrics of what `predict` gives."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.datasets import load_diabetes, load_digits

from tables.samples import orders
from tests.serving.bundles import INPUTS, ORDERS, RELEASED
from trialyard import load_model
from trialyard.core.errors import InputError
from trialyard.serving.evaluation import evaluate_model
from trialyard.serving.labelled import ColumnFlags

NEW = orders(300, seed=5)


@pytest.fixture(scope="module")
def model():
    return load_model(ORDERS)


@pytest.fixture
def evaluate(model, tmp_path):
    def evaluate(frame, of=model, **columns):
        frame.to_csv(tmp_path / "new.csv", index=False)
        return evaluate_model(of, tmp_path / "new.csv", ColumnFlags(**columns))

    return evaluate


def test_the_command_gives_json_a_table_and_a_page(lab, model, page):
    NEW.assign(Colour="<b>Pink</b>").to_csv(lab.folder / "new.csv", index=False)
    printed = lab.run("trialyard", "evaluate", ORDERS, "new.csv", "--format", "json").stdout
    accuracy = json.loads(printed)["scores"]["accuracy"]
    expected = metrics.accuracy_score(NEW["Rating"], model.predict(lab.folder / "new.csv"))
    assert accuracy["value"] == pytest.approx(expected)
    assert accuracy["interval"][0] < expected < accuracy["interval"][1]
    assert accuracy["recorded"]["validation"] == model.manifest["scores"]["validation"]["accuracy"]

    printed = lab.run("trialyard", "evaluate", ORDERS, "new.csv", "-o", "page.html").stdout
    assert f"{expected:.4f}" in printed
    assert "Drift: 'Colour' has an unseen category in 300 of 300 rows" in printed
    page.goto((lab.folder / "page.html").as_uri())
    assert page.locator("#best-score").inner_text() == f"{expected:.4f}"
    assert "<b>pink</b>" in page.locator("main").inner_text()
    assert sum(map(int, page.locator(".matrix :is(.right, .wrong)").all_inner_texts())) == 300


def test_classes_and_mistakes_are_those_of_the_predictions(model, evaluate):
    weights = np.random.default_rng(0).integers(1, 9, len(NEW))
    found, predicted = evaluate(NEW.assign(w=weights), weight="w"), model.predict(NEW)
    expected = metrics.precision_recall_fscore_support(
        NEW["Rating"], predicted, labels=model.classes, sample_weight=weights
    )
    ours = [(one.precision, one.recall, one.f1) for one in found.classes]
    np.testing.assert_allclose(ours, np.transpose(expected[:3]))
    sureness = model.predict_proba(NEW).max(1) * (predicted != NEW["Rating"].to_numpy())
    worst, at = found.mistakes[0], sureness.argmax()
    assert (worst.place, worst.actual, worst.predicted) == (at + 2, NEW.Rating[at], predicted[at])


def test_rows_that_cannot_be_scored_are_counted_and_shift_no_other(evaluate):
    odd = NEW[:5].assign(Rating=["", "superb", "", "superb", "superb"])
    found, plain = evaluate(pd.concat([odd, NEW])), evaluate(NEW)
    assert found.scores["log-loss"].value == pytest.approx(plain.scores["log-loss"].value)
    assert "2 rows with no 'Rating'" in found.warnings[0]
    assert "3 rows with a label that training lacks ('superb')" in found.warnings[1]


def test_a_score_is_called_worse_only_when_it_is(evaluate):
    assert not any(score.is_worse for score in evaluate(NEW).scores.values())
    wrong = NEW["Rating"].map({"None": "so-so", "so-so": "Très bien", "Très bien": "None"})
    assert evaluate(NEW.assign(truth=wrong), target="truth").scores["accuracy"].is_worse


def test_copies_of_a_row_narrow_no_interval_once_they_are_a_group(evaluate):
    def width(frame, **columns):
        return np.ptp(evaluate(frame, **columns).scores["accuracy"].interval)

    copies = pd.concat([NEW] * 9)
    assert width(copies, group="Order ID") == pytest.approx(width(NEW))
    assert width(copies) < width(NEW) / 2


@pytest.mark.parametrize(
    ("frame", "columns", "message"),
    [
        (NEW.drop(columns="Rating"), {}, "lacks 'Rating'.*--target"),
        (NEW, {"target": "Ratings"}, "did you mean 'Rating'"),
        (NEW, {"target": "Colour"}, "one of the model's inputs"),
        (NEW.assign(Rating="other"), {}, "no row to score.*'other'"),
    ],
)
def test_what_cannot_be_scored_is_named(evaluate, frame, columns, message):
    with pytest.raises(InputError, match=message):
        evaluate(frame, **columns)


def test_one_row_is_scored_where_that_is_defined(evaluate):
    scores = evaluate(NEW[:1]).scores
    assert scores["accuracy"].value in (0, 1)
    assert (scores["accuracy"].interval, scores["roc-auc"].value) == (None, None)


def test_a_released_table_is_scored():
    model, path = load_model(RELEASED / "table"), INPUTS / "parcels.csv"
    expected = metrics.accuracy_score(pd.read_csv(path)["grade"], model.predict(path))
    assert evaluate_model(model, path, ColumnFlags()).scores["accuracy"].value == expected


def test_a_released_regression_is_scored_beside_its_recorded_error(evaluate):
    model, frame = load_model(RELEASED / "architecture"), load_diabetes(as_frame=True).frame
    found, errors = evaluate(frame, model), model.predict(frame) - frame["target"]
    assert found.scores["rmse"].value == pytest.approx((errors**2).mean() ** 0.5)
    assert found.scores["rmse"].recorded == {"validation": pytest.approx(28421.178**0.5)}
    assert found.mistakes[0].place == errors.abs().argmax() + 2


def test_a_released_network_is_scored_on_a_table_and_on_arrays(evaluate, tmp_path):
    model, (pixels, digits) = load_model(RELEASED / "network"), load_digits(return_X_y=True)
    expected = np.mean(model.predict(pixels).astype(int) == digits)
    np.savez(tmp_path / "new.npz", x=pixels, y=digits)
    for found in (
        evaluate(pd.DataFrame(pixels).add_prefix("p").assign(digit=digits), model, target="digit"),
        evaluate_model(model, tmp_path / "new.npz", ColumnFlags()),
    ):
        assert found.scores["accuracy"].value == pytest.approx(expected)


def test_a_mislabelled_image_is_shown_and_a_broken_one_named(lab, page):
    folder = shutil.copytree(INPUTS / "images", lab.folder / "photos/test")
    shutil.copy(folder / "down/0.png", folder / "plain/wrong.png")
    shutil.copy(folder / "down/0.png", folder / "loose.png")
    (folder / "across/broken.png").write_text("no picture")
    printed = lab.run("trialyard", "evaluate", RELEASED / "image", "photos", "-o", "p.html").stdout
    assert "Scored on 4 examples" in printed
    assert "1 file with no readable image: 'across/broken.png'" in printed
    assert "1 image in no folder of a known class: 'loose.png'" in printed
    page.goto((lab.folder / "p.html").as_uri())
    assert page.get_by_alt_text("plain/wrong.png").evaluate("image => image.naturalWidth") == 160

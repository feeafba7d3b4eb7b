"""Inputs as people have them."""

import csv
import os
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_diabetes
from torch import nn

from models.bundles.checks import check_scores
from trialyard import load_model, save_model
from trialyard.core.errors import InputError
from trialyard.data import load
from trialyard.data.sheets import dialect as limits
from trialyard.data.splits import Split
from trialyard.models import build
from trialyard.models.bundles.diagnostics import read_diagnostics
from trialyard.models.bundles.networks import rows as table_rows
from trialyard.models.bundles.networks.inputs import resize_bilinear


@pytest.fixture(scope="module")
def digits():
    return load("digits").test.inputs[:12].numpy()


def test_scores_and_residuals_are_those_of_the_predictions(digits_bundle, diabetes_bundle):
    assert check_scores(digits_bundle, "digits", size=12)["test"] > 0.8
    check_scores(diabetes_bundle, "diabetes")
    inputs, targets = load("diabetes").validation.tensors()
    residuals = read_diagnostics(diabetes_bundle)
    assert residuals.actual == targets[:, 0].tolist()
    assert residuals.predicted == pytest.approx(load_model(diabetes_bundle).predict(inputs))


@pytest.mark.parametrize(
    "spell",
    [
        lambda x: x[:, 0],
        lambda x: x.reshape(-1, 64).astype(">f8"),
        lambda x: x.transpose(0, 2, 3, 1),
        lambda x: np.asfortranarray(x),
        lambda x: 16 * x.reshape(-1, 64),
        lambda x: (16 * x).astype(np.uint8),
        lambda x: 255 * x,
        lambda x: (255 * x).round().astype(np.uint8),
        lambda x: (255 * x).round().astype(np.int64).repeat(3, 1).transpose(0, 2, 3, 1),
        lambda x: np.pad(x, ((0, 0), (0, 0), (0, 0), (2, 2))),
        lambda x: load("digits", size=12).test.tensors()[0][:12].numpy(),
    ],
)
def test_an_array_of_images_in_any_layout_and_scale(digits_bundle, digits, spell):
    model = load_model(digits_bundle)
    expected = model(load("digits", size=12).test.tensors()[0][:12]).softmax(1)
    np.save("inputs.npy", spell(digits))
    np.testing.assert_allclose(model.predict_proba("inputs.npy"), expected, atol=0.01)


def test_one_input_needs_no_batch_axis(digits_bundle, digits):
    model, image = load_model(digits_bundle), digits[3]
    for one in (image, image[0], image.ravel(), image.transpose(1, 2, 0), image[0].tolist()):
        np.testing.assert_allclose(model.predict_proba(one), model.predict_proba(digits[3:4]))


@settings(max_examples=60)
@given(st.lists(st.sampled_from([0, 1, 2, 3, 8, 12, 64]), max_size=4), st.sampled_from("fB?U"))
def test_any_array_is_predicted_or_refused(digits_bundle, shape, dtype):
    try:
        chances = load_model(digits_bundle).predict_proba(np.zeros(shape, dtype))
    except InputError as error:
        assert "inputs" in str(error)  # noqa: PT017
    else:
        assert chances.shape in ((1, 10), (shape[0], 10))


def test_a_folder_of_photos_reads_as_in_training(tmp_path, predict, trialyard):
    random, root = np.random.default_rng(0), tmp_path / "photos"
    for number in range(12):
        pixels = random.integers(256, size=(20 + 9 * number, 40, 3), dtype=np.uint8)
        image = Image.fromarray(pixels).convert(["RGB", "RGBA", "L", "P"][number % 4])
        path = root / ["train", "val"][number % 2] / "ab"[number // 6] / f"{number:02d}"
        path.parent.mkdir(parents=True, exist_ok=True)
        exif = Image.Exif()
        exif[0x0112] = 6  # turned by a quarter
        image.save(path.with_suffix(".JPG" if image.mode in ("RGB", "L") else ".png"), exif=exif)
    data = load(root, size=16)
    network = build("cnn", in_shape=data.shape, outputs=2)
    save_model(network, "bundle", data=data)
    for stray in ("Thumbs.db", "a/._01.png", "b/torn.jpg"):
        (root / "val" / stray).write_bytes(b"no image")
    (root / "val/a/loop").symlink_to(root / "val")

    rows = predict("bundle", root / "val")
    names = ["a/01.png", "a/03.png", "a/05.png", "b/07.png", "b/09.png", "b/11.png"]
    expected = network(data.validation.tensors()[0]).softmax(1)[:, 1].tolist()
    assert [row["file"] for row in rows] == names
    assert [float(row["probability_b"]) for row in rows] == pytest.approx(expected, abs=1e-6)
    assert "torn.jpg" in trialyard.stderr
    assert "Thumbs.db" in trialyard.stderr

    expected = network(data.train.tensors()[0]).softmax(1)[:, 1].tolist()  # in another order
    rows = [row for path in root.glob("train/*/*.JPG") for row in predict("bundle", path)]
    chances = sorted(float(row["probability_b"]) for row in rows)
    assert chances == pytest.approx(sorted(expected), abs=1e-6)
    with pytest.raises(InputError, match=r"torn\.jpg"):  # a list's results must line up with it
        load_model("bundle").predict([root / "val/a/01.png", root / "val/b/torn.jpg"])


@pytest.mark.parametrize(
    "write",
    [
        lambda table, path: table.to_csv(path),
        lambda table, path: table.iloc[:, ::-1].rename(columns=str.upper).to_csv(path, index=False),
        lambda table, path: table.to_csv(path, sep=";", decimal=",", encoding="utf-16"),
        lambda table, path: table.iloc[:, :10].to_csv(path, index=False, header=False),
        lambda table, path: table.iloc[:, :10].set_axis(range(10), axis=1).to_csv(path),
        lambda table, path: np.savetxt(path, table.iloc[:, :10]),
        lambda table, path: np.savetxt(path, table.iloc[:, :10], delimiter=",", newline=",\n"),
    ],
)
def test_a_table_of_numbers_as_people_save_it(diabetes_bundle, predict, write):
    table = load_diabetes(as_frame=True).frame[:9]
    model = load_model(diabetes_bundle)
    expected = model(load("diabetes").train.inputs[:9])[:, 0].tolist()
    write(table, "patients.csv")
    rows = predict(diabetes_bundle, "patients.csv")
    assert [float(row["prediction"]) for row in rows] == pytest.approx(expected, rel=1e-6)
    assert model.predict(table).tolist() == pytest.approx(expected, rel=1e-6)


def test_a_table_of_pixels_may_have_a_label_column(digits_bundle, digits, predict):
    table = pd.DataFrame(16 * digits.reshape(-1, 64), dtype=int).add_prefix("pixel")
    table.insert(0, "label", 7)
    table.to_csv("pixels.csv", index=False)
    predicted = [row["prediction"] for row in predict(digits_bundle, "pixels.csv")]
    assert predicted == load_model(digits_bundle).predict(digits).tolist()


@pytest.mark.parametrize("header", [True, False])
def test_a_large_plain_table_is_read_in_blocks(diabetes_bundle, trialyard, monkeypatch, header):
    table = load_diabetes(as_frame=True).frame
    table = table.iloc[:, ::-1] if header else table.iloc[:, :10]
    table.to_csv("patients.csv", index=header, header=header)
    whole = trialyard("predict", diabetes_bundle, "patients.csv")
    monkeypatch.setattr(table_rows, "STREAMED_BYTES", 20_000)
    monkeypatch.setattr(table_rows, "START_BYTES", 5_000)

    with monkeypatch.context() as lowered:
        lowered.setattr(limits, "MAX_ROWS", 100)  # of the reader that takes a file whole
        assert trialyard("predict", diabetes_bundle, "patients.csv") == whole

    table.iloc[400, 5] = np.nan
    table.to_csv("patients.csv", index=header, header=header)
    assert f"row {401 + header}," in trialyard("predict", diabetes_bundle, "patients.csv", code=2)


def test_a_network_for_any_size_reads_a_photo_with_odd_exif():
    model = nn.Sequential(nn.Conv2d(1, 2, (1, 2)), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    turned = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 4, b"72x")
    odd = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + resolution_as_text + bytes(4)
    image = Image.fromarray(np.arange(240, dtype=np.uint8).reshape(12, 20))
    image.save("odd.png", exif=odd)

    loaded = load_model(save_model(model, "bundle"))

    upright = image.transpose(Image.Transpose.ROTATE_270)
    assert loaded.manifest["preprocessing"]["any_size"]
    assert loaded.predict_proba("odd.png").tolist() == loaded.predict_proba(upright).tolist()


def test_pixels_of_an_unknown_scale_get_a_note(trialyard):
    Image.new("L", (8, 8)).save("image.png")
    for given_to_save, is_noted in (({}, True), ({"mean": 0.1, "std": 0.3}, False)):
        trialyard("predict", save_model(nn.Linear(64, 3), "bundle", **given_to_save), "image.png")
        assert ("give save_model mean= and std=" in trialyard.stderr) == is_noted


def test_several_numbers_get_a_column_each(predict):
    model, inputs = nn.Linear(2, 2), torch.rand(1, 2)
    np.save("inputs.npy", inputs)
    [row] = predict(save_model(model, "bundle", task="regression"), "inputs.npy")
    assert list(row) == ["prediction", "prediction_1"]
    assert list(map(float, row.values())) == pytest.approx(model(inputs)[0].tolist())


def test_labels_and_file_names_stay_text(predict):
    model = nn.Linear(64, 3)
    with torch.no_grad():
        model.bias[0] = 100
    Path("photos").mkdir()
    Image.new("L", (8, 8)).save("photos/@a,b.png")
    for label, written in (("=1+1", "'=1+1"), ("-1", "-1"), ('a "b",\nc', 'a "b",\nc')):
        save_model(model, "bundle", classes=[label, "x", "y"])
        [row] = predict("bundle", "photos")
        assert (row["file"], row["prediction"]) == ("'@a,b.png", written)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no file or folder"),
        (b"", "is empty"),
        (b"1,2,3\n4,5,6\n", "has 3 columns, and the model takes 10"),
        (b"age,sex\n1,2\n", "lacks the columns bmi, bp"),
        (b"1,5,1,1,1,1,1,1,1,1\n1,1,,1,1,1,1,1,1,1\n", "row 2, column 'column3'"),
        (np.ones((2, 9)), "shape (2, 9), and the model takes (N, 10)"),
        (np.pad(np.ones((600, 10)), ((0, 1), (0, 0)), constant_values=np.nan), "input 601 holds"),
        (np.array([{}]), "no array of numbers"),
    ],
)
def test_bad_input_is_one_line_and_keeps_the_old_output(
    diabetes_bundle, trialyard, content, message
):
    source = Path("inputs.npy" if isinstance(content, np.ndarray) else "inputs.csv")
    if content is not None:
        source.write_bytes(content) if isinstance(content, bytes) else np.save(source, content)
    Path("out.csv").write_text("earlier")
    [line] = trialyard("predict", diabetes_bundle, source, "-o", "out.csv", code=2).splitlines()
    assert message in line
    assert Path("out.csv").read_text() == "earlier"
    assert set(os.listdir()) <= {"out.csv", source.name}


def test_a_place_that_takes_no_bundle_is_bad_input(diabetes_bundle, trialyard):
    Path("file").touch()
    error = trialyard("export", diabetes_bundle, "-o", "file/model", "--force", code=2)
    assert "cannot write a bundle to file/model" in error


def test_normalised_pixels_and_the_input_as_output_are_refused(digits_bundle, digits, trialyard):
    np.save("inputs.npy", digits - 0.5)
    assert "from -0.5 to 0.5" in trialyard("predict", digits_bundle, "inputs.npy", code=2)
    error = trialyard("predict", digits_bundle, "inputs.npy", "-o", "./inputs.npy", code=2)
    assert "is the input" in error


def test_labels_with_line_ends_read_back_from_the_predictions(trialyard, tmp_path):
    labels = ["a\rb", "c\nd", "e\r\nf", "g\r"]
    save_model(nn.Linear(2, 4), "model", classes=labels, example=torch.zeros(1, 2))
    inputs = np.random.default_rng(0).normal(0, 9, (40, 2))
    np.save("inputs.npy", inputs)
    trialyard("predict", "model", "inputs.npy", "-o", "out.csv")
    with open("out.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["prediction", *(f"probability_{label}" for label in labels)]
    assert [row[0] for row in rows] == load_model("model").predict(inputs).tolist()


@pytest.mark.parametrize("size", [(12, 12), (5, 7), (40, 3), (4, 31), (1, 1)])
def test_images_are_resized_as_training_resized_them(size):
    images = torch.rand(2, 3, 9, 14)
    expected, _ = Split(images, torch.empty(2), (3, *size)).tensors()
    np.testing.assert_allclose(resize_bilinear(images.numpy(), *size), expected, atol=2e-6)

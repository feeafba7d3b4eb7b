import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata


def read(folder):
    return EventAccumulator(str(folder), {"scalars": 0, "histograms": 0}).Reload()


@pytest.fixture(scope="module")
def written(train, tmp_path_factory):
    """A trained model, its history, and the folder of its events."""
    folder = tmp_path_factory.mktemp("events")
    return *train("cnn", batch_size=63, tensorboard=folder), folder


def test_the_graph_inputs_and_weights_reach_tensorboard(written):
    model, _, folder = written
    events = read(folder)
    assert any("Conv2d" in node.name for node in events.Graph().node)
    [grid] = events.Images("inputs")
    assert (grid.width, grid.height) == (64, 64)
    for name, parameter in model.named_parameters():
        histograms = events.Histograms(f"weights/{name}")
        assert [histogram.step for histogram in histograms] == [0, 19, 38]
        assert histograms[-1].histogram_value.max == pytest.approx(parameter.max().item())


def test_each_step_has_its_loss_and_accuracy(written):
    _, history, folder = written
    events = read(folder)
    losses = [scalar.value for scalar in events.Scalars("step/loss")]
    assert sum(losses[19:]) / 19 == pytest.approx(history[1]["train_loss"], abs=1e-5)
    accuracies = events.Scalars("step/accuracy")
    assert [scalar.step for scalar in accuracies] == list(range(1, 39))
    assert accuracies[0].value < 0.3 < accuracies[-1].value <= 1


def test_the_embedding_is_labelled_with_the_predictions(written, digits):
    model, _, folder = written
    inputs, targets = digits.validation.tensors()
    rows = (folder / "00038/outputs/metadata.tsv").read_text().splitlines()
    pairs = zip(model(inputs).argmax(1).tolist(), targets.tolist(), strict=True)
    assert rows == ["predicted\tactual", *(f"{guess}\t{truth}" for guess, truth in pairs)]
    with Image.open(folder / "00038/outputs/sprite.png") as thumbnails:
        assert thumbnails.size == (18 * 32, 18 * 32)


def test_the_hyperparameters_stand_beside_the_result(written):
    _, history, folder = written
    events = read(folder)
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hyperparameters = metadata.parse_session_start_info_plugin_data(content).hparams
    assert hyperparameters["batch_size"].number_value == 63
    [result] = events.Scalars("result/val_accuracy")
    assert result.value == pytest.approx(history[-1]["default"])


def test_a_resumed_run_shows_each_step_once(train, tmp_path):
    options = {"output": tmp_path / "run", "tensorboard": tmp_path / "events"}
    train(**options)
    (tmp_path / "run/0002.pt").unlink()
    train(**options)
    assert [scalar.step for scalar in read(tmp_path / "events").Scalars("step/loss")] == list(
        range(1, 39)
    )


def test_a_trial_writes_its_curves_unasked_and_goes_on_after_a_resume(train, tmp_path, monkeypatch):
    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path))
    train(checkpoints=tmp_path / "checkpoints", epochs=2)
    _, history = train(checkpoints=tmp_path / "checkpoints", epochs=3)
    events = read(tmp_path / "tensorboard/curves")
    assert set(events.Tags()["scalars"]) == history[0].keys() - {"default"}
    points = events.Scalars("val_loss")
    assert [point.step for point in points] == [1, 2, 3]
    assert [point.value for point in points] == pytest.approx([one["val_loss"] for one in history])

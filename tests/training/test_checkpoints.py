import resource
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

from trialyard.core.errors import InputError, TrialyardError
from trialyard.data import load


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def noisy():
    convolution = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3)]
    return nn.Sequential(*convolution, nn.Flatten(), nn.Dropout(), nn.Linear(64, 10))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0},
        {"network": noisy, "augment": "shift_flip", "schedule": "cosine"},
        {"network": noisy, "momentum": 0},
        {"network": noisy, "optimizer": "adam", "lr": 0.01},
    ],
)
def test_a_resumed_run_equals_the_unbroken_one_exactly(train, tmp_path, capsys, options):
    unbroken, expected = train(epochs=3, **options)
    train(epochs=3, output=tmp_path, **options)
    assert "starting anew" in capsys.readouterr().err
    for lost in ("0002.pt", "0003.pt", "best.pt"):
        (tmp_path / lost).unlink()
    resumed, history = train(epochs=3, output=tmp_path, **options)
    assert f"resuming from {tmp_path / '0001.pt'}" in capsys.readouterr().err
    assert history == expected
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("lose_best", [False, True])
def test_a_longer_rerun_goes_on_and_keeps_the_best_loss(train, tmp_path, capsys, lose_best):
    _, first = train(epochs=3, output=tmp_path)
    if lose_best:
        (tmp_path / "best.pt").write_bytes(b"")
    _, history = train(epochs=4, lr=3, output=tmp_path)
    assert "lr was 0.05 and is now 3.0" in capsys.readouterr().err
    assert history[:3] == first
    assert history[3]["val_loss"] > first[2]["val_loss"]
    assert names(tmp_path) == ["0001.pt", "0002.pt", "0003.pt", "0004.pt", "best.pt"]
    assert torch.load(tmp_path / "best.pt", weights_only=True)["history"] == first


def test_a_shorter_rerun_trains_nothing(train, tmp_path, capsys):
    train(epochs=3, output=tmp_path)
    expected, _ = train(epochs=2)
    capsys.readouterr()
    model, history = train(epochs=2, output=tmp_path)
    assert (len(history), "epoch 2/2" in capsys.readouterr().err) == (2, False)
    assert torch.equal(model[1].weight, expected[1].weight)


@pytest.mark.parametrize("lost", [["0001.pt"], ["0001.pt", "best.pt"]])
def test_a_shorter_rerun_without_its_file_spares_the_longer_run(train, tmp_path, lost):
    train(epochs=3, output=tmp_path)
    for name in lost:
        (tmp_path / name).unlink()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match="this run ends with epoch 1"):
        train(epochs=1, output=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_search_keeps_only_the_latest_epoch(train, tmp_path):
    (tmp_path / ".0001.pt.0a1b2c3d.tmp").write_text("left by a killed run")
    train(epochs=3, checkpoints=tmp_path)
    assert names(tmp_path) == ["0003.pt"]


def test_an_epoch_cut_by_max_steps_is_not_saved_as_a_whole_one(train, tmp_path):
    train(max_steps=25, output=tmp_path)
    assert train(output=tmp_path)[1] == train()[1]


def test_torn_and_foreign_files_are_skipped_with_a_warning(train, tmp_path, capsys):
    _, expected = train(epochs=5, output=tmp_path)
    (tmp_path / "0005.pt").write_bytes((tmp_path / "0005.pt").read_bytes()[:9000])
    torch.save(nn.Linear(2, 2), tmp_path / "0004.pt")
    torch.save({"epoch": 3}, tmp_path / "0003.pt")
    assert train(epochs=5, output=tmp_path)[1] == expected
    messages = capsys.readouterr().err
    assert messages.count("warning: skipping") == 3
    assert f"resuming from {tmp_path / '0002.pt'}" in messages


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network": {"_name": "mlp", "features": 8}}, r"1.weight was \[16, 64\] and is \[8, 64\]"),
        ({"network": "cnn"}, "the architecture changed"),
        ({"optimizer": "adam"}, "the optimizer was sgd and is adam"),
    ],
)
def test_another_kind_of_run_is_refused(train, tmp_path, changes, message):
    train(epochs=1, output=tmp_path)
    with pytest.raises(InputError, match=message):
        train(output=tmp_path, **changes)


def test_other_data_of_the_same_shape_is_refused(train, tmp_path, digits):
    train(epochs=1, output=tmp_path)
    with pytest.raises(InputError, match="other classes"):
        train(data=load("fashion-mnist", size=8), output=tmp_path)
    with pytest.raises(InputError, match="the data was digits and is mnist"):
        train(data=replace(digits, name="mnist"), output=tmp_path)


def test_a_copied_image_folder_resumes_and_a_changed_one_does_not(train, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIALYARD_DATA", str(tmp_path / "cache"))
    for number in range(20):
        (folder := tmp_path / "photos" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), number).save(folder / f"{number}.png")
    _, first = train(data=load(tmp_path / "photos"), epochs=1, output=tmp_path / "run")
    copy = shutil.copytree(tmp_path / "photos", tmp_path / "copy", copy_function=shutil.copy)
    assert train(data=load(copy), lr=0.5, output=tmp_path / "run")[1][:1] == first
    (copy / "0/0.png").rename(copy / "0/renamed.png")  # which may put it in another split
    with pytest.raises(InputError, match="the data was 20 images with digest"):
        train(data=load(copy), output=tmp_path / "run")


def test_a_newer_version_is_refused_and_left_alone(train, tmp_path):
    torch.save({"format": "trialyard checkpoint", "version": 99}, tmp_path / "0001.pt")
    with pytest.raises(InputError, match="newer trialyard"):
        train(output=tmp_path)


def test_a_write_that_fails_midway_loses_no_earlier_file(train, tmp_path):
    train(epochs=1, output=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))  # as a full disk would
    try:
        with pytest.raises(TrialyardError, match="earlier checkpoints are intact"):
            train(epochs=2, output=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("through_autograd", [False, True])
def test_a_version_1_checkpoint_still_resumes(train, tmp_path, digits, through_autograd):
    def network():
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
        return model.append(nn.Identity()) if through_autograd else model

    fixture = Path(__file__).with_name("checkpoint_v1.pt")
    shutil.copy(fixture, tmp_path / "0001.pt")
    _, history = train(network, output=tmp_path)
    assert history[:1] == torch.load(fixture, weights_only=True)["history"]
    assert history[1] == pytest.approx(train(network)[1][1], abs=1e-4)

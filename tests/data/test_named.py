"""The named data sets that need no download, and their cache."""

import gzip
import json

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes, load_digits

from trialyard.core.errors import InputError, TrialyardError
from trialyard.data import download, load
from trialyard.data.splits import AUGMENTATIONS, Augmentation


def test_fashion_validates_on_the_last_5000_training_images():
    data = load("fashion-mnist")
    assert (len(data.train), len(data.validation), len(data.test)) == (55_000, 5_000, 10_000)
    assert (data.shape, data.outputs, data.classes[9]) == ((1, 28, 28), 10, "Ankle boot")
    published = gzip.decompress(
        download.FASHION_MNIST.fetch("train-images-idx3-ubyte.gz").read_bytes()
    )
    last = np.frombuffer(published[-5000 * 784 :], np.uint8).reshape(5000, 1, 28, 28)
    assert torch.equal(data.validation.tensors()[0], torch.tensor(last) / 255)
    assert (
        torch.cat([data.train.targets, data.validation.targets]).bincount().tolist() == [6000] * 10
    )


def test_digits_are_split_without_loss_or_overlap(cache):
    data = load("digits")
    found = []
    for split in (data.train, data.validation, data.test):
        inputs, targets = split.tensors()
        found += torch.cat([inputs.flatten(1) * 16, targets[:, None]], dim=1).tolist()
    assert sorted(found) == sorted(np.column_stack(load_digits(return_X_y=True)).tolist())


def test_diabetes_trains_on_the_first_four_fifths(cache):
    data = load("diabetes")
    assert (data.shape, data.outputs, data.classes, data.test) == ((10,), 1, (), None)
    assert data.validation.targets.flatten().tolist() == load_diabetes().target[353:].tolist()
    with pytest.raises(InputError, match="is a table"):
        load("diabetes", size=32)


def test_batches_follow_the_order_at_the_size_asked_for():
    split = load("Fashion_MNIST", size=32).train
    first, last = split.batches(2, torch.tensor([7, 3, 5]))
    assert (first[0].shape, last[0].shape) == ((2, 1, 32, 32), (1, 1, 32, 32))
    assert torch.equal(first[1], split.targets[[7, 3]])
    assert last[0].mean().item() == pytest.approx(split.inputs[5].numpy().mean() / 255, abs=0.01)


def test_an_unknown_name_suggests_one():
    with pytest.raises(InputError, match="did you mean 'digits'"):
        load("digit")


@pytest.mark.parametrize("length", [0, 10, 5000])
def test_a_damaged_cache_is_rebuilt(cache, length):
    expected = load("digits").train.tensors()[0]
    entry = cache / "v1/digits.pt"
    entry.write_bytes(entry.read_bytes()[:length])
    assert torch.equal(load("digits").train.tensors()[0], expected)


def test_a_cache_that_cannot_be_written_says_how_to_move_it(cache):
    cache.write_text("a file, not a folder")
    with pytest.raises(TrialyardError, match="TRIALYARD_DATA"):
        load("digits")


def test_processes_that_start_together_decode_once_and_map_the_same_file(cache, lab):
    script = lab.write(
        "together.py",
        """
        import json, multiprocessing, os, psutil
        from trialyard.data import catalog, load

        def counted(read=catalog.READERS["digits"]):
            os.write(2, b"decoding\\n")
            return read()

        def trial(_):
            start.wait()
            data = load("digits")
            mapped = [m.path for m in psutil.Process().memory_maps() if "digits.pt" in m.path]
            return data.train.tensors()[0].sum().item(), mapped

        catalog.READERS["digits"] = counted
        context = multiprocessing.get_context("fork")
        start = context.Barrier(4)
        with context.Pool(4) as pool:
            print(json.dumps(pool.map(trial, range(4), chunksize=1)))
        """,
    )
    output = lab.run("python", script)
    assert output.stderr.count("decoding") == 1
    expected = [load("digits").train.tensors()[0].sum().item(), [str(cache / "v1/digits.pt")]]
    assert json.loads(output.stdout) == [expected] * 4


def test_the_data_command(lab):
    assert "1,197 train, 300 validation, 300 test" in lab.run("trialyard", "data", "digits").stdout


@pytest.mark.parametrize(("flip", "columns"), [(False, {3, 4, 5}), (True, {2, 3, 4, 5})])
def test_each_image_of_a_batch_is_augmented_on_its_own(flip, columns):
    images = torch.zeros(300, 3, 8, 8)
    images[:, :, 2, 4] = torch.tensor([1.0, 2.0, 3.0])
    moved = Augmentation(1 / 8, flip)(images, torch.Generator().manual_seed(0))
    assert torch.equal(moved[:, 2], 3 * moved[:, 0])
    assert moved[:, 0].sum((1, 2)).tolist() == [1] * 300
    places = {(row, column) for _, row, column in moved[:, 0].nonzero().tolist()}
    assert places == {(row, column) for row in (1, 2, 3) for column in columns}


@pytest.mark.gpu
def test_augmentation_does_not_wait_for_the_gpu():
    images = torch.rand(64, 3, 8, 8)
    on_gpu = images.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        moved = AUGMENTATIONS["shift_flip"](on_gpu, torch.Generator().manual_seed(0))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert moved.cpu().equal(AUGMENTATIONS["shift_flip"](images, torch.Generator().manual_seed(0)))


def test_erasing_covers_one_patch_of_each_image_with_its_mean_colour():
    images = torch.rand(50, 3, 20, 40)
    erased = Augmentation(erase=0.25)(images, torch.Generator().manual_seed(0))
    changed = (erased != images).any(1)
    rows, columns = changed.any(2).sum(1), changed.any(1).sum(1)
    assert torch.equal(changed.sum((1, 2)), rows * columns)
    assert (rows.max(), columns.max()) == (5, 10)
    assert rows.min() >= 2  # a patch may reach over the edge
    means = images.mean((2, 3), keepdim=True)
    assert torch.equal(erased, torch.where(changed[:, None], means, images))

import io
import shutil
import struct

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from trialyard.core.errors import InputError
from trialyard.data import cache as data_cache
from trialyard.data import load
from trialyard.data.folder import stray_files, warn
from trialyard.data.image_files import read_image
from trialyard.data.splits import ImageFiles

pytestmark = pytest.mark.usefixtures("cache")


def fill(folder, count, green=0, size=(12, 10)):
    """Write plain images whose red value tells them apart, and whose bytes name their folder."""
    folder.mkdir(parents=True, exist_ok=True)
    (note := PngInfo()).add_text("folder", ascii(folder))
    for number in range(count):
        Image.new("RGB", size, (number, green, 0)).save(folder / f"{number}.png", pnginfo=note)


def colours(split):
    return [tuple(pixel) for pixel in (split.tensors()[0][:, :2, 0, 0] * 255).round().tolist()]


@pytest.fixture
def photos(tmp_path):
    fill(tmp_path / "photos/car", 20, green=0)
    fill(tmp_path / "photos/train", 30, green=1)
    return tmp_path / "photos"


def test_a_folder_of_classes_is_split_by_class_and_the_same_way_anywhere(photos):
    data = load(photos)
    assert (data.classes, data.shape) == (("car", "train"), (3, 10, 12))
    splits = (data.train, data.validation, data.test)
    assert [split.targets.bincount().tolist() for split in splits] == [[16, 24], [2, 3], [2, 3]]
    assert len({colour for split in splits for colour in colours(split)}) == 50
    assert [green for _, green in colours(data.train)] == data.train.targets.tolist()
    moved = load(str(photos.rename(photos.with_name("moved"))))
    assert colours(moved.validation) == colours(data.validation)


@pytest.mark.parametrize(
    ("folders", "counts"),
    [
        (["train", "val", "test"], [20, 20, 20]),
        (["Train", "Validation"], [20, 20, 0]),
        (["train", "test"], [18, 2, 20]),
        (["train"], [16, 2, 2]),
    ],
)
def test_given_splits_are_kept(tmp_path, folders, counts):
    for split in folders:
        fill(tmp_path / "set" / split / "a", 10)
        fill(tmp_path / "set" / split / "b", 10)
    data = load(tmp_path / "set")
    assert data.classes == ("a", "b")
    assert [len(split or ()) for split in (data.train, data.validation, data.test)] == counts


def test_copies_of_an_image_stay_in_one_split(photos):
    for path in list(photos.glob("*/*")):
        for copy in ("a", "z"):
            shutil.copyfile(path, path.with_stem(f"{copy} {path.stem}"))
    data = load(photos)
    splits = [colours(split) for split in (data.train, data.validation, data.test)]
    assert [(len(one), len(set(one))) for one in splits] == [(120, 40), (15, 5), (15, 5)]
    assert len(set().union(*splits)) == 50


def test_given_splits_are_not_scored_on_copies_from_another(photos, tmp_path, capsys):
    shutil.copytree(photos, tmp_path / "set/train")
    shutil.copytree(photos, tmp_path / "set/val")
    fill(tmp_path / "set/test/car", 4, green=7)
    shutil.copyfile(photos / "car/3.png", tmp_path / "set/test/car/again.png")
    data = load(tmp_path / "set")
    assert [len(split) for split in (data.train, data.validation, data.test)] == [45, 5, 4]
    assert not set(colours(data.train)) & {*colours(data.validation), *colours(data.test)}
    said = capsys.readouterr().err
    assert "left out 50 validation images" in said
    assert f"again.png copies {tmp_path}/set/train/car/3.png" in said


@pytest.mark.parametrize("other", ["test1/cat", "eval"])
def test_train_is_a_split_unless_it_holds_images_itself(tmp_path, capsys, other):
    for folder in ("train/cat", "train/dog", other):
        fill(tmp_path / "set" / folder, 10)
    assert load(tmp_path / "set").classes == load(tmp_path / "set").classes == ("cat", "dog")
    [warning] = capsys.readouterr().err.splitlines()
    assert f"ignoring {tmp_path / 'set' / other.removesuffix('/cat')}:" in warning


@pytest.mark.parametrize(
    "folders",
    [
        ["cat/images", "dog/images"],
        ["cat/tabby", "cat/manx", "dog/pug", "dog/collie"],
        ["train/cat/2023", "train/cat/2024", "train/dog/2023", "train/dog/2024"],
    ],
)
def test_a_class_may_have_subfolders(tmp_path, folders):
    for folder in folders:
        fill(tmp_path / "set" / folder, 3)
    assert load(tmp_path / "set").classes == ("cat", "dog")


def test_splits_as_they_are_published(tmp_path, capsys):
    for folder in ("train/train/Caf\u00e9", "train/train/Dog", "val/cafe\u0301", "val/DOG "):
        fill(tmp_path / "set" / folder, 10)
    fill(tmp_path / "set/test/unlabelled", 1)
    fill(tmp_path / "set/val", 1)
    data = load(tmp_path / "set")
    assert (data.classes, len(data.train), data.test) == (("Caf\u00e9", "Dog"), 20, None)
    assert data.validation.targets.bincount().tolist() == [10, 10]
    assert "test: its images are not sorted into the classes" in capsys.readouterr().err
    assert stray_files(tmp_path / "set") == ["test/unlabelled/0.png", "val/0.png"]


@pytest.mark.parametrize(("size", "shape"), [((600, 150), (3, 32, 128)), ((200, 150), (3, 64, 64))])
def test_long_images_of_one_size_are_not_cut_to_squares(tmp_path, size, shape):
    for label in "ab":
        fill(tmp_path / "set" / label, 3, size=size)
    assert load(tmp_path / "set").shape == shape


def test_stray_files_are_ignored_and_a_corrupt_image_is_named(photos, capsys):
    fill(photos / ".thumbnails", 2)
    fill(photos / "__MACOSX", 2)
    for stray in ("car/Thumbs.db", "car/._1.png", "notes.txt"):
        (photos / stray).write_text("stray")
    (photos / "car/3.png").write_bytes((photos / "car/3.png").read_bytes()[:45])
    data = load(photos)
    assert len(data.train) + len(data.validation) + len(data.test) == 49
    [warning] = capsys.readouterr().err.splitlines()
    assert "car/3.png" in warning


def test_an_edit_reaches_the_next_run_and_replaces_the_cache(photos, cache):
    load(photos)
    fill(photos / "car", 20, green=9, size=(40, 30))
    data = load(photos)
    assert data.shape == (3, 64, 64)
    assert {green for _, green in colours(data.train)} == {1, 9}
    assert len(list(cache.glob("v1/folder-*.pt"))) == 1


def test_a_streamed_folder_gives_the_batches_of_a_resident_one(photos, monkeypatch, tmp_path):
    resident = load(photos, size=8).train
    monkeypatch.setenv("TRIALYARD_DATA", str(tmp_path / "another cache"))
    monkeypatch.setattr(data_cache, "RESIDENT_BYTES", 1000)
    streamed = load(photos, size=8).train
    assert isinstance(streamed.inputs, ImageFiles)
    order = torch.randperm(40, generator=torch.Generator().manual_seed(0))
    batches = [list(split.batches(16, order)) for split in (streamed, resident)]
    torch.testing.assert_close(*batches, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "image", "grey"),
    [
        ("grey.BMP", Image.new("L", (9, 30), 100), 100),
        ("deep.png", Image.fromarray(np.full((9, 9), 100 * 256, np.uint16)), 100),
        ("floats.tif", Image.fromarray(np.full((9, 9), 100 / 255, np.float32)), 100),
        ("wide.tif", Image.fromarray(np.full((9, 9), 100 * 256, np.int32)), 100),
        ("shallow.tif", Image.fromarray(np.full((9, 9), 100, np.int32)), 100),
        ("clear.png", Image.new("RGBA", (9, 9), (0, 0, 0, 0)), 255),
        ("print.jpg", Image.new("CMYK", (90, 90), (155, 155, 155, 0)), 100),
        ("palette.gif", Image.new("RGB", (3, 3), (100, 100, 100)), 100),
        ("phone.avif", Image.new("RGB", (16, 16), (100, 100, 100)), 100),
    ],
)
def test_every_mode_keeps_its_colour(tmp_path, name, image, grey):
    image.save(tmp_path / name)
    pixels = read_image(str(tmp_path / name), (3, 4, 4))
    np.testing.assert_allclose(pixels, np.full((3, 4, 4), grey), atol=2)


def test_a_photo_is_turned_upright(tmp_path):
    image, exif = Image.fromarray(np.uint8([[255, 255], [0, 0]])), Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    image.save(tmp_path / "turned.png", exif=exif)
    assert read_image(str(tmp_path / "turned.png"), (1, 2, 2)).tolist() == [[[0, 255]] * 2]


def test_a_photo_with_odd_exif_is_still_read(tmp_path):
    turned = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 4, b"72x")
    odd = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + resolution_as_text + bytes(4)
    image = Image.fromarray(np.uint8([[255, 255], [0, 0]]))
    for exif, pixels in ((odd, [[0, 255]] * 2), (b"Exif\0\0garbage!", [[255, 255], [0, 0]])):
        image.save(tmp_path / "odd.png", exif=exif)
        assert read_image(str(tmp_path / "odd.png"), (1, 2, 2)).tolist() == [pixels]


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({".": 5}, r"two or more classes; found 0\. Images end in .*\.jpg"),
        ({"a": 1, "b": 1}, "too few images"),
        ({"train/cat": 3, "train/dog": 3, "val/cats": 1}, "did you mean 'cat'"),
        (
            dict.fromkeys(["training_set/a", "training_set/b", "test_set/a", "test_set/b"], 3),
            "training_set hold the same subfolders, so they look like splits",
        ),
    ],
)
def test_a_wrong_layout_is_explained(tmp_path, counts, message):
    for folder, count in counts.items():
        fill(tmp_path / "set" / folder, count)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "set")


def test_a_corrupt_image_is_named_again_when_the_cache_is_used(photos, capsys):
    (photos / "car/3.png").write_text("no image")
    load(photos)
    warn.cache_clear()  # as in a new process
    load(photos)
    assert ["car/3.png" in line for line in capsys.readouterr().err.splitlines()] == [True, True]


def test_the_folder_that_an_archive_adds_is_looked_through(photos):
    wrapper = photos.with_name("unpacked")
    wrapper.mkdir()
    photos.rename(wrapper / "photos")
    assert load(wrapper).classes == ("car", "train")


def test_a_shared_size_is_that_of_the_upright_images(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for label in "ab":
        fill(tmp_path / "set" / label, 3, size=(12, 10))
        Image.new("RGB", (10, 12)).save(tmp_path / "set" / label / "turned.jpg", exif=exif)
    assert load(tmp_path / "set").shape == (3, 10, 12)


def test_an_image_past_the_pixel_limit_is_refused_by_its_header(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 20000 20000 255 ")
    with pytest.raises(InputError, match=r"huge\.pgm has more than 178,956,970 pixels"):
        read_image(str(tmp_path / "huge.pgm"), (1, 4, 4))


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    kind=st.sampled_from(["bmp", "gif", "jpeg", "png", "ppm", "tiff", "webp"]),
    damage=st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=4),
    length=st.integers(0, 1000),
)
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_or_named(tmp_path, kind, damage, length):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (5, 4), "red").save(file, kind, exif=exif)
    content = bytearray(file.getvalue())
    for place, value in damage:
        content[place % len(content)] = value
    (tmp_path / "damaged").write_bytes(content[:length])
    try:
        outcome = read_image(str(tmp_path / "damaged"), (3, 2, 2)).shape
    except InputError as error:
        outcome = str(error)
    assert outcome == (3, 2, 2) or str(tmp_path / "damaged") in outcome

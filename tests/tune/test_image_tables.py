"""`tune --image`: reading and splitting a table of images, and training on it."""

import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.tune.swatches import saved, write_swatches
from trialyard import load_model
from trialyard.cli.tune import tune
from trialyard.core import metrics
from trialyard.core.errors import InputError
from trialyard.core.process import cache_folder
from trialyard.data.catalog import load_listed
from trialyard.data.image_files import read_listing, write_listing
from trialyard.models.bundles.diagnostics import read_mistakes
from trialyard.tables.options import Options
from trialyard.training import resolve
from trialyard.training.images.recipe import Recipe
from trialyard.training.images.training import build_network, train_and_score
from trialyard.tune.image_table import read_image_table
from trialyard.tune.images import ImageTask
from trialyard.tune.task import Budget, ImageOptions, Request

pytestmark = pytest.mark.usefixtures("cache")
HERE = Path(__file__).parent


@pytest.fixture
def rows(tmp_path):
    return write_swatches(tmp_path, 120)


@pytest.fixture
def read(tmp_path):
    def read(frame, **options):
        return read_image_table(saved(frame, tmp_path / "labels.csv"), "path", Options(**options))

    return read


def names(table):
    return {split: [row[1] for row in some] for split, some in table.listing.splits.items()}


def prepared(data, folder, capacity=None, options=None, **images):
    folder.mkdir(parents=True, exist_ok=True)
    request = Request(
        str(data), folder, Budget(10**6), options or Options(), ImageOptions(**images)
    )
    return ImageTask(request).prepare(capacity, request.folder / "prepared")


def trained(table, folder, monkeypatch, **settings):
    monkeypatch.setenv("NNI_OUTPUT_DIR", str(folder))
    write_listing(table.listing, folder / "images.json")
    settings = {"seconds": 3600, "width": 8, "batch_size": 16, "device": "cpu"} | settings
    recipe = Recipe(dataset=table.root, labels=folder / "images.json", **settings)
    return train_and_score(recipe, lambda _: None), load_model(folder / "trialyard-model")


def with_random_weights(name):
    """Where a Ray node keeps its copy, so that nothing is downloaded."""
    (folder := cache_folder() / "downloads/timm" / name).mkdir(parents=True)
    torch.manual_seed(0)
    save_file(timm.create_model(name).state_dict(), folder / "model.safetensors")
    return name


def test_paths_may_be_relative_absolute_or_from_windows(rows, read, tmp_path):
    (tmp_path / "pictures/3.png").rename(tmp_path / unicodedata.normalize("NFD", "pictures/é.png"))
    spelt = [r"pictures\0.png", str(tmp_path / "pictures/1.png"), " ./pictures/2.png "]
    rows.loc[:3, "path"] = [*spelt, "pictures/é.png"]
    table = read(rows)
    assert (table.root, table.warnings) == (str(tmp_path / "pictures"), [])
    assert {name: len(some) for name, some in names(table).items()} == {
        "train": 98,
        "validation": 10,
        "test": 12,
    }


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_any_kind_of_table_gives_the_same_splits(rows, read, tmp_path, suffix):
    other = tmp_path / f"labels.{suffix}"
    (rows.to_excel if suffix == "xlsx" else rows.to_parquet)(other, index=False)
    found = read_image_table(str(other), "PATH", Options())
    assert found.listing.splits == read(rows).listing.splits


def test_the_task_is_judged_as_for_tables(rows, read):
    rows["grade"] = rows["level"] // 100
    assert read(rows[["shade", "path"]]).listing.classes == ["dark", "light"]
    assert read(rows, target="level").listing.classes == []
    assert read(rows).listing.classes == [0, 1, 2]
    assert read(rows, task="regression").listing.classes == []
    assert read(rows, metric="mae").listing.classes == []


def test_there_may_be_more_classes_than_a_table_can_have(tmp_path, read):
    rows = write_swatches(tmp_path, 900).assign(shade=[f"c{n % 300}" for n in range(900)])
    assert len(read(rows).listing.classes) == 300


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("target", ["shade", "level"])
def test_no_group_and_no_file_is_on_both_sides(rows, read, tmp_path, target, seed):
    (tmp_path / "link").symlink_to(tmp_path / "pictures")
    again = rows[::8].assign(site=rows["site"][4::8].to_numpy())  # which ties two sites together
    again["path"] = again["path"].str.replace("pictures/", "link\\")
    both = pd.concat([rows, again])
    table = read(both, target=target, group="site", seed=seed)
    split_of = {name: split for split, some in names(table).items() for name in some}
    splits = both["path"].map(split_of)
    assert splits.nunique() == 3
    for tie in (both["site"], both["path"].str.extract(r"(\d+)")[0]):
        assert splits.groupby(tie.to_numpy()).nunique().max() == 1
    assert "lists 15 images more than once" in table.warnings[0]


def test_copies_of_a_file_are_in_one_split_and_not_in_the_test_table(rows, read, tmp_path):
    shutil.copytree(tmp_path / "pictures", tmp_path / "again")
    again = rows.assign(path=rows["path"].str.replace("pictures", "again"))
    table = read(pd.concat([rows, again]))
    splits = [{Path(name).name for name in some} for some in names(table).values()]
    assert [len(some) for some in splits] == [97, 11, 12]  # which are the 120, each once
    test = saved(pd.concat([again[:5], rows[100:]]), tmp_path / "test.csv")
    assert names(read(rows[:100], test=test))["test"] == rows["path"][100:].tolist()


def test_ids_with_like_labels_are_split_by_unasked(rows, read):
    rows["class_id"] = rows.index % 6
    rows["patient_id"], rows["shade"] = rows.index % 24, rows["class_id"].map("shade {}".format)

    def splits_a_patient(table):
        split_of = {name: split for split, some in names(table).items() for name in some}
        return rows["path"].map(split_of).groupby(rows["patient_id"]).nunique().max() > 1

    assert not splits_a_patient(table := read(rows, target="shade"))
    assert "for a new 'patient_id'" in table.warnings[0]
    assert splits_a_patient(read(rows, target="shade", split="random"))


def test_a_test_table_changes_nothing_else(rows, read, tmp_path):
    fresh = write_swatches(tmp_path / "later", 20, prefix="t", side=20)
    fresh.loc[0, "shade"], fresh.loc[1, "path"] = "purple", "../pictures/5.png"
    fresh.loc[2, "site"] = "s1"
    test = saved(fresh.rename(columns=str.upper), tmp_path / "later/test.csv")
    table, alone = read(rows, test=test, group="site"), read(rows, test_share=0, group="site")
    assert names(table) == names(alone) | {"test": fresh["path"][2:].tolist()}
    assert load_listed(table.root, None, table.listing).shape == (1, 12, 12)
    for warning, words in zip(
        table.warnings,
        ["labels.csv lists too: row 3", "lacks ('purple'): row 2", "1 of the 18 rows share"],
        strict=True,
    ):
        assert warning.startswith("test.csv: ")
        assert words in warning


def test_every_row_that_is_left_out_is_named_also_from_the_cache(rows, tmp_path):
    rows.loc[0, "path"], rows.loc[1, "shade"] = "", "NA"
    for number in range(10, 22):
        (tmp_path / f"pictures/{number}.png").unlink()
    (tmp_path / "pictures/30.png").write_text("no picture")
    data = saved(rows, tmp_path / "labels.csv")
    first, second = (prepared(data, tmp_path / name, image="path") for name in "ab")
    assert first.warnings == second.warnings
    said = "\n".join(first.warnings)
    assert "1 row with no 'path': row 2." in said
    assert "1 row with no 'shade': row 3 (pictures/1.png)." in said
    assert "12 rows with a missing image: row 12 (pictures/10.png), " in said
    assert f"1 broken image:\n  cannot read the image {tmp_path}/pictures/30.png" in said
    assert "105 images" in first.lines[0]
    listed = (tmp_path / "b/left_out.txt").read_text().splitlines()
    assert len(listed) == 15
    assert "labels.csv, row 23 (pictures/21.png) has a missing image" in listed


def test_a_folders_broken_images_are_counted_also_from_the_cache(photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")
    (folder / "lying/gone.png").symlink_to(tmp_path / "nowhere.png")
    for name in "ab":
        said = "\n".join(prepared(folder, tmp_path / name, pretrained="none").warnings)
        assert "Left out 2 broken images" in said
        assert said.count("lying/gone.png: ") == said.count("lying/broken.jpg: ") == 1


def test_an_edited_table_or_image_is_not_served_from_the_cache(rows, read, tmp_path):
    def loaded():
        table = read(rows, target="level", test_share=0)
        data = load_listed(table.root, None, table.listing)
        return {
            file.name: (target.item(), pixels.max().item())
            for split in (data.train, data.validation)
            for file, pixels, target in zip(split.files, *split.tensors(), strict=True)
        }

    assert loaded()["pictures/0.png"][0] == rows["level"][0]
    rows.loc[0, "level"] = 999
    assert loaded()["pictures/0.png"][0] == 999
    Image.new("L", (12, 12), 255).save(tmp_path / "pictures/0.png")
    assert loaded()["pictures/0.png"] == (999, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"image": "pth"}, "--image 'pth' is not a column of labels.csv; did you mean 'path'"),
        ({"image": "site"}, "row 2, column 'site': 's0' is no file, nor is any other"),
        ({"target": "path"}, "--target and --image cannot both be 'path'"),
        ({"target": "shade", "metric": "rmse", "task": "classification"}, "does not fit"),
        ({"target": "shade", "task": "regression"}, "'dark' is not a number"),
        ({"target": "huge"}, "give it in another unit"),
        ({"target": "shade", "group": "same"}, "--group 'same' leaves too few rows"),
        ({"weight": "level"}, "--weight does not go with --image"),
        ({"test": "nowhere.csv"}, "is not a file"),
        ({"image": None, "size": 32}, "name their column with --image"),
    ],
)
def test_a_wrong_request_is_explained_and_leaves_nothing(rows, tmp_path, flags, message):
    data = saved(rows.assign(same="a", huge=rows["level"] * 1e40), tmp_path / "labels.csv")
    with pytest.raises(InputError, match=message):
        tune(data, output=tmp_path / "model", **{"image": "path"} | flags)
    assert not (tmp_path / "model").exists()


def test_a_cluster_is_refused_where_it_would_not_get_the_images(rows, tmp_path):
    data = saved(rows, tmp_path / "labels.csv")
    with pytest.raises(InputError, match="move the images into a folder of their own"):
        prepared(data, tmp_path / "pictures/model/work", capacity=1, image="path")


@pytest.mark.parametrize(("offset", "unit"), [(5e6, 1000), (0, -1e-9)])
def test_numbers_are_learnt_and_scored_in_their_own_units(
    rows, read, tmp_path, monkeypatch, offset, unit
):
    table = read(rows.assign(amount=offset + unit * rows["level"]))
    result, model = trained(table, tmp_path / "0", monkeypatch, metric="mae", epochs=30, flip=True)
    assert result["default"] == result["val_mae"] < 20 * abs(unit)
    for split, prefix in (("validation", "val"), ("test", "test")):
        paths, _, actual = zip(*table.listing.splits[split], strict=True)
        errors = model.predict([Path(table.root, path) for path in paths]) - np.array(actual)
        found = {"rmse": np.sqrt(np.mean(errors**2)), "mae": np.mean(abs(errors))}
        for name, value in found.items():
            expected = pytest.approx(value, rel=1e-3, abs=0)
            assert result[f"{prefix}_{name}"] == expected
            assert model.manifest["scores"][split][name] == expected
    shown = [one.mistake for one in read_mistakes(tmp_path / "0")]
    sizes = [abs(one.predicted - one.actual) for one in shown]
    assert (len(sizes), sizes) == (12, sorted(sizes, reverse=True))
    assert sizes[0] >= 0.999 * max(abs(errors))


def test_intervals_go_by_the_groups_and_the_tuned_metric_is_recorded(
    rows, read, tmp_path, monkeypatch
):
    rng = np.random.default_rng(0)
    frame = rows.assign(site=np.arange(len(rows)) // 2, shade=rng.choice(["a", "b"], len(rows)))
    table = read(frame, group="site", target="shade")
    result, model = trained(table, tmp_path / "0", monkeypatch, metric="f1", epochs=0)
    assert model.manifest["scores"]["validation"]["f1"] == pytest.approx(result["default"])
    paths, names, actual = map(np.array, zip(*table.listing.splits["validation"], strict=True))
    chances = model.predict_proba([Path(table.root, path) for path in paths])
    losses = -np.log(chances[np.arange(len(actual)), actual.astype(int)])
    sites = frame.set_index("path")["site"][names].to_numpy()
    expected = metrics.interval("log-loss", lambda kept: losses[kept].mean(), sites)
    assert model.manifest["intervals"]["validation"]["loss"] == pytest.approx(expected, abs=1e-4)
    assert model.manifest["settings"]["group"] == "site"


def test_a_pretrained_network_predicts_numbers(rows, read, tmp_path, monkeypatch):
    table = read(rows.assign(amount=5e6 + 1000 * rows["level"]))
    settings = {"pretrained": with_random_weights("test_resnet.r160_in1k"), "size": 32}
    result, model = trained(table, tmp_path / "0", monkeypatch, metric="r2", epochs=0, **settings)
    assert min(result["default"], result["test_r2"]) > 0.9
    predicted = model.predict([tmp_path / path for path in rows["path"]])
    assert np.mean(abs(predicted - 5e6 - 1000 * rows["level"])) < 15_000


def test_a_wrong_label_is_the_worst_mistake(rows, read, tmp_path, monkeypatch):
    fresh = write_swatches(tmp_path, 10, prefix="t", seed=1)
    fresh.loc[4, "shade"] = "light"
    (tmp_path / "pictures/t2.png").write_text("no picture")  # so that positions and names differ
    table = read(rows, test=saved(fresh, tmp_path / "test.csv"))
    trained(table, tmp_path / "0", monkeypatch, epochs=20)
    [shown] = read_mistakes(tmp_path / "0")
    assert (shown.split, shown.mistake.place) == ("test", "pictures/t4.png")
    assert (shown.mistake.actual, shown.mistake.predicted) == ("light", "dark")


def test_a_named_data_set_has_pictures_of_its_mistakes_too(tmp_path, monkeypatch):
    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path))
    train_and_score(Recipe(dataset="digits", epochs=0, width=8, device="cpu"), lambda _: None)
    shown = read_mistakes(tmp_path)
    assert len({one.picture for one in shown}) == 12
    assert all(one.mistake.actual != one.mistake.predicted for one in shown)


@pytest.mark.slow
def test_a_network_of_a_fixed_size_gets_its_size_and_its_normalisation(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    name = with_random_weights("vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    data = saved(write_swatches(tmp_path, 10), tmp_path / "labels.csv")
    search = prepared(data, tmp_path, options=Options(test_share=0), image="path", pretrained=name)
    recipe = resolve(Recipe, argv=search.command[1:])  # as a trial reads it
    data = load_listed(recipe.dataset, recipe.size, read_listing(recipe.labels))
    assert data.shape == (1, 224, 224)
    model, published = build_network(recipe, data.shape, 2), timm.get_pretrained_cfg(name)
    for part in ("mean", "std"):
        assert getattr(model, part).flatten().tolist() == pytest.approx(getattr(published, part))


def test_a_stored_listing_and_stored_mistakes_still_open(tmp_path):
    stored = HERE / "images-v1/images.json"
    write_swatches(tmp_path, 12)
    data = load_listed(tmp_path / "pictures", None, read_listing(stored))
    assert (data.classes, len(data.train), len(data.validation)) == (("dark", "light"), 8, 2)
    assert data.test.targets.tolist() == [int(one.path[-5]) % 2 for one in data.test.files]
    assert read_mistakes(stored.parent)[0].mistake.place == "pictures/t4.png"
    (newer := tmp_path / "newer.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(InputError, match="from a newer trialyard"):
        read_listing(newer)


def test_version_2_of_a_listing_opens_with_its_groups():
    listing = read_listing(HERE / "images-v2/images.json")
    assert (listing.group, listing.groups) == ("patient", {"test": {"1.png": 0}})
    assert [row[0] for row in listing.splits["test"]] == ["1.png"]

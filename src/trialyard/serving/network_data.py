"""Read a network's data for `predict` and `evaluate`: tables of images, folders and arrays.

Only commands use this module, so a request to the server can never name a file.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from trialyard.core.errors import InputError
from trialyard.core.text import counted, say
from trialyard.data.image_files import SPLIT_FOLDERS, SUFFIXES, visible_files
from trialyard.data.sheets.arrays import TEXT
from trialyard.data.sheets.cell_text import listed
from trialyard.data.sheets.reading import from_frame, read_table
from trialyard.data.sheets.table import Table
from trialyard.models.bundles.manifest import file_hashes
from trialyard.models.bundles.model import Batch, Model
from trialyard.models.bundles.networks.inputs import SkippableFiles, read_arrays
from trialyard.models.bundles.networks.model import NetworkModel
from trialyard.models.bundles.networks.rows import TARGETS, numbers_of
from trialyard.serving.labelled import ColumnFlags, Labelled, label_rows, unweighted
from trialyard.tables.prepare.columns import (
    find_column,
    find_images,
)
from trialyard.tables.prepare.target import class_numbers, drop_rows


class ImageRows:
    """A table that lists image files.

    It loses each row without a result, and `warnings` say why.
    """

    def __init__(self, model: Model, source: Path, column: str) -> None:
        self.table = read_table(source, model.dialect, [column])
        self.warnings: list[str] = []
        self.images = find_images(self.table, column, source, self.warnings)
        self._model = model

    def batches(self) -> Iterator[tuple[Batch, list[int]]]:
        """Yield each batch of results with the numbers of its rows."""
        paths = SkippableFiles(self.images["path"].tolist())
        waiting = iter(self.images["path"].items())
        for batch in self._model.batches(paths):
            rows = [next(row for row, x in waiting if x == path) for path in batch.files or ()]
            yield replace(batch, files=self.images["name"].loc[rows].tolist()), rows
        is_broken = self.images["path"].isin(paths.unreadable).to_numpy()
        drop_rows(self.table, is_broken, "a broken image", self.warnings)


def predicted_rows(model: Model, source: Path, column: str, keep: Sequence[str]) -> Iterator[Batch]:
    listed = ImageRows(model, source, column)
    names = [find_column(listed.table, "--keep", typed) for typed in keep]
    cells = listed.table.frame[names].astype(TEXT).fillna("")
    for batch, rows in listed.batches():
        yield replace(batch, kept=cells.loc[rows].to_dict("list"))
    for note in (*listed.table.notes, *listed.warnings):
        say(note)


def labelled_for_network(model: NetworkModel, source: Path, columns: ColumnFlags) -> Labelled:
    if columns.image is not None:
        return _of_listed_images(model, source, columns.image, columns)
    if source.is_dir():
        columns.refuse(source)
        return _of_images(model, source)
    if source.suffix.lower() in (".npy", ".npz", *SUFFIXES):
        columns.refuse(source, "target")
        inputs, table, target = _of_arrays(source, columns.target)
    else:
        table = read_table(source, model.dialect, model.preprocessing.columns or (), True)
        target = _target(table, columns.target)
        others = [table.find(typed) for typed in columns[1:] if typed]
        frame = table.frame.drop(columns=[target, *filter(None, others)])
        inputs = numbers_of(replace(table, frame=frame), model.preprocessing)
    outputs = np.concatenate([batch.values for batch in model.batches(inputs)])
    return _of_rows(model, table, outputs, target, columns)


def _of_listed_images(
    model: NetworkModel, source: Path, image: str, columns: ColumnFlags
) -> Labelled:
    rows, settings = ImageRows(model, source, image), model.manifest["settings"]
    for role in ("target", "group"):
        if getattr(columns, role) is None and isinstance(usual := settings.get(role), str):
            columns = columns._replace(**{role: rows.table.find(usual)})
    target = _target(rows.table, columns.target)
    outputs = np.concatenate([batch.values for batch, _ in rows.batches()])
    result = _of_rows(model, rows.table, outputs, target, columns)
    images = rows.images.loc[result.places]
    result.places, result.files = images["name"], dict(images[["name", "path"]].to_numpy())
    result.hashes = file_hashes(images["path"])
    result.warnings = [*rows.warnings, *result.warnings]
    return result


def _of_rows(
    model: NetworkModel, table: Table, outputs: np.ndarray, target: str, columns: ColumnFlags
) -> Labelled:
    if not model.classes and outputs.shape[1] > 1:
        raise InputError(f"this model predicts {outputs.shape[1]} numbers, and evaluate scores one")
    classes = _as_written(table.frame[target], model, table.notes)
    return label_rows(table, outputs, target, columns, classes)


def _target(table: Table, typed: str | None) -> str:
    if typed is not None:
        return find_column(table, "--target", typed)
    for name in filter(None, map(table.find, TARGETS)):
        return name
    raise InputError(
        f"{table.name} has no column named {', '.join(TARGETS)}; name the true values with "
        f"--target, one of {listed(table.frame.columns)}"
    )


def _as_written(labels: pd.Series, model: NetworkModel, notes: list[str]) -> list[str]:
    """Return the model's classes, or their numbers if that is how the data has them."""
    names = [*map(str, model.classes)]
    numbers = [*map(str, range(len(names)))]
    if (class_numbers(labels, names) >= 0).any() or (class_numbers(labels, numbers) < 0).all():
        return names
    notes.append(f"The labels are read as class numbers, where 0 is {names[0]!r}.")
    return numbers


def _of_arrays(source: Path, typed: str | None) -> tuple[np.ndarray, Table, str]:
    arrays = read_arrays(source) if source.suffix.lower() == ".npz" else {}
    if len(arrays) != 2:
        raise InputError(
            f"{source} must hold inputs and true values; save them with numpy.savez(FILE, x=, y=)"
        )
    names = Table(source.name, pd.DataFrame(columns=list(arrays)))
    y_true = arrays.pop(target := _target(names, typed))
    [inputs] = arrays.values()
    if not inputs.ndim or y_true.shape not in ((len(inputs),), (len(inputs), 1)):
        raise InputError(f"{source} has inputs of {inputs.shape} and true values of {y_true.shape}")
    return inputs, from_frame(pd.DataFrame({target: y_true.ravel()}), source.name), target


def _of_images(model: NetworkModel, folder: Path) -> Labelled:
    if not model.classes:
        raise InputError(f"this model predicts numbers, which the folders of {folder} do not give")
    warnings: list[str] = []
    splits = {SPLIT_FOLDERS.get(one.name.lower()): one for one in folder.iterdir() if one.is_dir()}
    unseen = splits.get("test") or splits.get("validation")
    if unseen and unseen.name not in model.classes:
        folder = unseen
        warnings.append(f"Only the images in {folder} are scored.")
    batches = list(model.batches(folder))
    files = np.array([name for batch in batches for name in batch.files or ()])
    found = {os.path.relpath(path, folder) for path in visible_files(folder, followlinks=True)}
    if broken := sorted(found - {*files}):
        count = counted(len(broken), "file")
        warnings.append(f"Left out {count} with no readable image: {listed(broken)}.")
    labels = pd.Series([name.split(os.sep)[0] if os.sep in name else "" for name in files])
    y_true = class_numbers(labels, _as_written(labels, model, warnings))
    if not (is_known := y_true >= 0).any():
        raise InputError(
            f"{folder} needs a subfolder of images for some of {listed(model.classes)}"
        )
    if strays := files[~is_known].tolist():
        count = counted(len(strays), "image")
        warnings.append(f"Left out {count} in no folder of a known class: {listed(strays)}.")
    outputs = np.concatenate([batch.values for batch in batches])[is_known]
    paths = {name: str(folder / name) for name in files.tolist()}
    names = files[is_known]
    hashes = file_hashes(paths[name] for name in names.tolist())
    return Labelled(outputs, unweighted(y_true[is_known]), names, warnings, paths, hashes)

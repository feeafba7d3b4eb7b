"""A table's bundle, loaded: it predicts from files, DataFrames and arrays, and gives reasons."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialyard.core.errors import InputError, suggest
from trialyard.core.text import counted, printable, say
from trialyard.data.sheets.arrays import as_texts
from trialyard.data.sheets.cell_text import find_name, listed, quoted
from trialyard.data.sheets.table import Table
from trialyard.models.bundles.manifest import Manifest, damaged
from trialyard.models.bundles.model import Batch, Decision, Model, Reasons, note
from trialyard.tables.encoder import ENCODER_FILE, CachedFeatures, Encoder, Features
from trialyard.tables.ensemble import apply_blend
from trialyard.tables.explain.drift import BACKGROUND, DriftDetector, profile_columns
from trialyard.tables.explain.importance import ShapleyExplainer
from trialyard.tables.inputs import InputRows, read_row_chunks, read_rows
from trialyard.tables.intervals import INTERVALS_FILE, Intervals
from trialyard.tables.learners import load_bagged_model
from trialyard.tables.schema import ENCODERS_1, VERSION, Blend, Schema
from trialyard.tables.timeseries import read_trend


class Members:
    """The models of some folds; with none named, those of all.

    `encodings` names the folder of each fold's encoder and trend, if it is not the bundle's.
    """

    def __init__(
        self,
        folder: Path,
        schema: Schema,
        classes: int,
        folds: list[int],
        encodings: Mapping[int, Path] | None = None,
    ) -> None:
        self._columns, homes = schema.columns, encodings or dict.fromkeys(folds, folder)
        self._trends = {fold: read_trend(home) for fold, home in homes.items()}
        self._encoders: dict[int, Any]
        if (folder / ENCODER_FILE).exists() and schema.version > 1:
            loaded = {one: Encoder.load(one, schema.columns) for one in {*homes.values()}}
            self._encoders = {fold: loaded[home] for fold, home in homes.items()}
        else:
            from trialyard.tables.version_1 import load_encoders

            self._encoders = dict(enumerate(load_encoders(folder, schema.columns)))
        self._bags = [
            load_bagged_model(folder / one.file, folds, classes) for one in schema.members
        ]
        self._blend = schema.blend or Blend(shares=[one.weight for one in schema.members])
        self._weights = [1] * len(self._encoders)
        if schema.has_refit:
            self._weights[-1] = len(folds) - 1

    def outputs(self, values: Sequence[Any]) -> np.ndarray:
        """Blend the members, each of which is the mean of its folds."""
        return self.outputs_and_features(values)[0]

    def outputs_and_features(self, values: Sequence[Any]) -> tuple[np.ndarray, Features]:
        outputs, last = [], None
        for fold, one in self._encoders.items():
            if one is not last:
                features, last = CachedFeatures(**vars(one.encode(values))), one
            outputs.append(self._of_fold(fold, values, features))
        return apply_blend(self._blend, np.average(outputs, 0, self._weights)), features

    def outputs_by_fold(self, values: Sequence[Any], folds: np.ndarray) -> np.ndarray:
        """Predict each row with the models of its own fold."""
        parts = []
        for fold in np.unique(folds):
            own = [cells[folds == fold] for cells in values]
            parts.append(self._of_fold(fold, own, self._encoders[fold].encode(own)))
        order = np.argsort(folds, kind="stable").argsort()
        return apply_blend(self._blend, np.concatenate(parts, 1)[:, order])

    def _of_fold(self, fold: int, values: Sequence[Any], features: Features) -> np.ndarray:
        outputs = np.array([bag.outputs(fold, features) for bag in self._bags])
        if trend := self._trends.get(fold):
            outputs += trend.at(trend.clock.times(self._columns, values))[:, None]
        return outputs


class Predictor:
    """Loads and checks a bundle, and computes its outputs from the values of its columns."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        version = (manifest.table or {}).get("version")
        if isinstance(version, int) and version > VERSION:
            raise InputError(f"the bundle {folder} is from a newer trialyard; upgrade to use it")
        saved_with = _other_scikit_learn(manifest)
        try:
            self.schema = schema = Schema.model_validate(manifest.table)
            encoding = ENCODERS_1 if ENCODERS_1 in manifest.files else ENCODER_FILE
            for name in (encoding, *(member.file for member in schema.members)):
                if name not in manifest.files:
                    raise ValueError(f"the manifest does not list {name}")
            self._members = Members(folder, schema, len(manifest.classes), schema.folds)
            self.intervals = Intervals.load(folder) if INTERVALS_FILE in manifest.files else None
            self._try_out(len(manifest.classes))
        except ModuleNotFoundError:
            raise
        except Exception as error:  # the libraries have no error type for a bad file
            raise _unusable(folder, error, saved_with) from None
        if saved_with:
            say(f"{folder} was saved with scikit-learn {saved_with}; predictions may differ here.")

    def outputs(self, values: Sequence[Any]) -> np.ndarray:
        """Return probabilities or a column of numbers.

        `values` are as `Table.values` gives them.
        """
        return self._members.outputs(values)

    def batch(self, values: Sequence[Any], level: float | None) -> Batch:
        """Return the outputs, and with a `level` their prediction intervals."""
        outputs, features = self._members.outputs_and_features(values)
        if level is None or not self.intervals:
            return Batch(outputs)
        return Batch(outputs, bounds=self.intervals.bounds(outputs[:, 0], features, level))

    def _try_out(self, classes: int) -> None:
        """Predict a blank row, so that a bundle that cannot work says so as it loads."""
        number, text = np.array([np.nan]), np.array([""], object)
        values = [number if one.has_numbers else text for one in self.schema.columns]
        highest = self.intervals.highest_level if self.intervals else 0
        if self.batch(values, highest if highest > 0 else None).values.shape != (1, classes or 1):
            raise ValueError("it has no models")


def _other_scikit_learn(manifest: Manifest) -> str | None:
    """Return the version that saved the bundle, if that is another one, and if it matters."""
    saved = manifest.versions.get("scikit-learn", "")
    if ENCODERS_1 not in manifest.files or not re.fullmatch(r"[\w.+]{1,30}", saved):
        return None
    return None if saved == metadata.version("scikit-learn") else saved


def _unusable(folder: Path, error: Exception, saved_with: str | None) -> InputError:
    cause = repr(str(error).strip().partition("\n")[0][:200])
    if not saved_with:
        return damaged(folder, cause)
    return InputError(
        f"the bundle {folder} does not load with scikit-learn {metadata.version('scikit-learn')} "
        f"({cause}); to get the one that saved it: pip install scikit-learn=={saved_with}"
    )


BATCH_CELLS, MIN_BATCH_ROWS = 500_000, 100
EXPLAINED_AT_ONCE = 1_000  # rows
REASONS = 3
MAX_DRIFT_NOTES = 8


class TableModel(Model):
    """The model of a table's bundle. `Model` documents its public methods."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        self.batch_cells = BATCH_CELLS
        self.drift_observer: Callable[[DriftDetector], None] | None = None  # gets each input's
        self._predictor = Predictor(folder, manifest)
        self.schema = schema = self._predictor.schema
        self._decision = Decision(
            schema.class_weights, schema.positive, schema.threshold, schema.costs
        )

    def read(self, inputs: Any) -> InputRows:
        return read_rows(inputs, self.schema, self.classes, self.dialect)

    def outputs(self, rows: InputRows, level: float | None = None) -> Batch:
        """Return the results for all rows, with no notes on stderr."""
        parts = _parts(rows, self._batch_rows)
        return joined([self._predictor.batch(values, level) for _, values in parts])

    def check_level(self, level: float) -> float:
        if self.classes:
            raise InputError(
                "prediction intervals are for numbers, and this model predicts classes; "
                "their probabilities tell how sure it is"
            )
        if not self._predictor.intervals:
            raise InputError(
                "this model has no prediction intervals, since an earlier release of trialyard "
                "made it; train it again to get them"
            )
        return self._predictor.intervals.check(level)

    def drift_in(self, rows: InputRows) -> DriftDetector:
        drift = DriftDetector(self.schema.columns, self.schema.profile)
        return drift.add(rows.values, rows.table.frame.index.to_numpy())

    def batches(self, inputs: Any) -> Iterator[Batch]:
        return self.detailed_batches(inputs, self._decision)

    def detailed_batches(
        self,
        inputs: Any,
        decision: Decision,
        keep: Sequence[str] = (),
        explain: bool = False,
        level: float | None = None,
    ) -> Iterator[Batch]:
        level = None if level is None else self.check_level(level)
        chunks: Iterable[InputRows] = [inputs]
        if not isinstance(inputs, InputRows):
            chunks = read_row_chunks(inputs, self.schema, self.classes, self.dialect)
        drift, explainer, said = DriftDetector(self.schema.columns, self.schema.profile), None, 0
        for rows in chunks:
            table = rows.table
            kept = dict(_column_to_keep(rows, typed) for typed in keep)
            for text in table.notes[said:]:
                note(text)
            said = len(table.notes)
            drift.add(rows.values, table.frame.index.to_numpy())
            explainer = explainer or (self._explainer(rows) if explain else None)
            for part, values in _parts(rows, EXPLAINED_AT_ONCE if explain else self._batch_rows):
                batch = self._predictor.batch(values, level)
                batch = replace(batch, kept={k: _written(v.iloc[part]) for k, v in kept.items()})
                if explainer:
                    outputs = batch.values
                    explained = decision(outputs) if self.classes else np.zeros(len(outputs), int)
                    effects = explainer.effects(values, explained)
                    batch = replace(batch, reasons=self._reasons(rows, part, effects))
                yield batch
        if self.drift_observer:
            self.drift_observer(drift)
        for text in _last_notes(table, drift, bool(keep)):
            note(text)

    def explain(self, inputs: Any, *, threshold: float | None = None) -> pd.DataFrame:
        decision, parts = self.decision(threshold), []
        for batch in self.detailed_batches(inputs, decision, explain=True):
            reasons = dict(column for one in batch.reasons for column in one.columns())
            parts.append(pd.DataFrame({"prediction": self.predictions(batch, decision), **reasons}))
        return _indexed_like(inputs, pd.concat(parts, ignore_index=True))

    def predict_interval(self, inputs: Any, level: float = 0.9) -> pd.DataFrame:
        batches = self.detailed_batches(inputs, self._decision, level=self.check_level(level))
        frame = pd.DataFrame(joined([*batches]).bounds, columns=["lower", "upper"])
        return _indexed_like(inputs, frame)

    @property
    def _batch_rows(self) -> int:
        return max(self.batch_cells // (len(self.schema.columns) + 10), MIN_BATCH_ROWS)

    def _explainer(self, rows: InputRows) -> ShapleyExplainer:
        columns, profiles = self.schema.columns, self.schema.profile
        if not profiles:
            is_enough = len(rows.table.frame) >= BACKGROUND
            profiles = profile_columns(columns, rows.values) if is_enough else {}
            other = "the input's other rows" if is_enough else "a blank row"
            note(
                f"This bundle has no profile of its training data, so reasons compare with {other}."
            )
        return ShapleyExplainer(self._predictor.outputs, columns, profiles)

    def _reasons(self, rows: InputRows, part: slice, effects: np.ndarray) -> list[Reasons]:
        names = np.array([column.name for column in self.schema.columns], object)
        frame, each = rows.table.frame.iloc[part], np.arange(len(effects))
        cells = np.array([_written(frame[rows.names[name]]) for name in names], object)
        reasons = []
        for rank, at in enumerate((-abs(effects)).argsort(1, kind="stable").T[:REASONS], 1):
            counts = abs(effects[each, at]) > 0.01 * abs(effects).max(1) + 1e-12
            reasons.append(
                Reasons(
                    rank,
                    np.where(counts, names[at], ""),
                    np.where(counts, cells[at, each], ""),
                    np.where(counts, effects[each, at], np.nan),
                )
            )
        return reasons


def joined(batches: Sequence[Batch]) -> Batch:
    """Join the values and the bounds of consecutive batches."""
    values = np.concatenate([batch.values for batch in batches])
    bounds = [batch.bounds for batch in batches if batch.bounds is not None]
    return Batch(values, bounds=np.concatenate(bounds) if bounds else None)


def _indexed_like(inputs: Any, frame: pd.DataFrame) -> pd.DataFrame:
    has_index = isinstance(inputs, pd.DataFrame | pd.Series) and len(inputs) == len(frame)
    return frame.set_axis(inputs.index) if has_index else frame


def _last_notes(table: Table, drift: DriftDetector, keeps_ids: bool) -> Iterator[str]:
    """Yield the notes that only the whole input can show."""
    if table.skipped and not keeps_ids:
        yield (
            f"With {counted(table.skipped, 'row')} skipped, the predictions do not line up "
            f"with {table.name} by position; --keep COLUMN carries an id into the output."
        )
    found = drift.findings()
    for one in found[:MAX_DRIFT_NOTES]:
        first = f" The first is row {one.first}." if one.first and one.count < one.rows else ""
        yield f"Drift: {one.message}{first}"
    if more := dict.fromkeys(one.column for one in found[MAX_DRIFT_NOTES:]):
        yield f"Drift: there is more in {listed(more)}."


def _parts(rows: InputRows, size: int) -> Iterator[tuple[slice, list[Any]]]:
    for start in range(0, len(rows.values[0]), size):
        part = slice(start, start + size)
        yield part, [cells[part] for cells in rows.values]


def _column_to_keep(rows: InputRows, typed: str) -> tuple[str, pd.Series]:
    """Find a column of `--keep`, by the input's own name or else by that of training."""
    names = rows.names | {name: name for name in rows.table.frame.columns}
    if (name := find_name(typed, list(rows.table.frame)) or find_name(typed, list(names))) is None:
        hint = suggest(typed, map(printable, names))[:600]
        raise InputError(f"--keep {quoted(typed)} is not a column of {rows.table.name}; {hint}")
    return name, rows.table.frame[names[name]]


def _written(cells: pd.Series) -> list[str]:
    return as_texts(cells).tolist()

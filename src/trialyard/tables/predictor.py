"""The numbers of a table's bundle: from the values of its columns to its outputs."""

import re
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from trialyard.core.errors import InputError
from trialyard.core.text import say
from trialyard.models.bundles.manifest import Manifest, damaged
from trialyard.tables import encoder
from trialyard.tables.blend import blended
from trialyard.tables.features import Features, SharedFeatures
from trialyard.tables.learners.bag import load_bag
from trialyard.tables.schema import ENCODERS_1, VERSION, Blend, Schema
from trialyard.tables.trends import read_trend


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
        if (folder / encoder.FILE).exists() and schema.version > 1:
            loaded = {one: encoder.Encoder.load(one, schema.columns) for one in {*homes.values()}}
            self._encoders = {fold: loaded[home] for fold, home in homes.items()}
        else:
            from trialyard.tables.version_1.features import load_encoders

            self._encoders = dict(enumerate(load_encoders(folder, schema.columns)))
        self._bags = [load_bag(folder / one.file, folds, classes) for one in schema.members]
        self._blend = schema.blend or Blend(shares=[one.weight for one in schema.members])

    def outputs(self, values: Sequence[Any]) -> np.ndarray:
        """From the mean of each member's folds."""
        outputs, last = [], None
        for fold, one in self._encoders.items():
            if one is not last:
                features, last = SharedFeatures(**vars(one.encode(values))), one
            outputs.append(self._of_fold(fold, values, features))
        return blended(self._blend, np.mean(outputs, 0))

    def outputs_by_fold(self, values: Sequence[Any], folds: np.ndarray) -> np.ndarray:
        """Each row's from the models of its own fold."""
        parts = []
        for fold in np.unique(folds):
            own = [cells[folds == fold] for cells in values]
            parts.append(self._of_fold(fold, own, self._encoders[fold].encode(own)))
        order = np.argsort(folds, kind="stable").argsort()
        return blended(self._blend, np.concatenate(parts, 1)[:, order])

    def _of_fold(self, fold: int, values: Sequence[Any], features: Features) -> np.ndarray:
        outputs = np.array([bag.outputs(fold, features) for bag in self._bags])
        if trend := self._trends.get(fold):
            outputs += trend.at(trend.clock.times(self._columns, values))[:, None]
        return outputs


class Predictor:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        version = (manifest.table or {}).get("version")
        if isinstance(version, int) and version > VERSION:
            raise InputError(f"the bundle {folder} is from a newer trialyard; upgrade to use it")
        saved_with = _other_scikit_learn(manifest)
        try:
            self.schema = schema = Schema.model_validate(manifest.table)
            encoding = ENCODERS_1 if ENCODERS_1 in manifest.files else encoder.FILE
            for name in (encoding, *(member.file for member in schema.members)):
                if name not in manifest.files:
                    raise ValueError(f"the manifest does not list {name}")
            self._members = Members(folder, schema, len(manifest.classes), schema.folds)
            self._try_out(len(manifest.classes))
        except ModuleNotFoundError:
            raise
        except Exception as error:  # the libraries have no error type for a bad file
            raise _unusable(folder, error, saved_with) from None
        if saved_with:
            say(f"{folder} was saved with scikit-learn {saved_with}; predictions may differ here.")

    def outputs(self, values: Sequence[Any]) -> np.ndarray:
        """Probabilities, or a column of numbers. `values` are as `Table.values` gives them."""
        return self._members.outputs(values)

    def _try_out(self, classes: int) -> None:
        """Predict a blank row, so that a bundle that cannot work says so as it loads."""
        number, text = np.array([np.nan]), np.array([""], object)
        values = [number if one.has_numbers else text for one in self.schema.columns]
        if self.outputs(values).shape != (1, classes or 1):
            raise ValueError("it has no models")


def _other_scikit_learn(manifest: Manifest) -> str | None:
    """The version that saved the bundle, if that is another one, and if it matters."""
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

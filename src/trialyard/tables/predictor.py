"""The numbers of a table's bundle: from the values of its columns to its outputs."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import sklearn

from trialyard.bundles.manifest import Manifest, damaged
from trialyard.errors import InputError
from trialyard.sheets.reading import from_frame
from trialyard.tables import features, storage
from trialyard.tables.families import outputs_of
from trialyard.tables.schema import ENCODERS, VERSION, Schema
from trialyard.text import say


class Predictor:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder, self._manifest, self.classes = folder, manifest, manifest.classes
        version = (manifest.table or {}).get("version")
        if isinstance(version, int) and version > VERSION:
            raise InputError(f"the bundle {folder} is from a newer trialyard; upgrade to use it")
        try:
            self.schema = Schema.model_validate(manifest.table)
            self._encoders = self._load(ENCODERS)
            self._members = [(self._load(one.file), one.weight) for one in self.schema.members]
            self._try_out()
        except Exception as error:  # skops and scikit-learn have no error type for a bad file
            raise self._unusable(error) from None
        if (saved := self._saved_with()) != sklearn.__version__:
            say(f"{folder} was saved with scikit-learn {saved}; predictions may differ here.")

    def outputs(self, values: Sequence[Any]) -> np.ndarray:
        """Probabilities, or a column of numbers. `values` are as `Table.values` gives them."""
        return self._outputs(features.blocks(self.schema.columns, values))

    def _outputs(self, parts: list[features.Block], check: bool = False) -> np.ndarray:
        shares = []
        for fold, encoders in enumerate(self._encoders):
            inputs = features.encode(encoders, parts, slice(None))
            for estimators, weight in self._members:
                if check:
                    storage.check_trees(estimators[fold], inputs.shape[1])
                shares.append(weight * outputs_of(estimators[fold], inputs, len(self.classes)))
        return np.sum(shares, 0) / len(self._encoders)

    def _load(self, name: str) -> list[Any]:
        if name not in self._manifest.files:
            raise ValueError(f"the manifest does not list {name}")
        return storage.load(self._folder / name)

    def _try_out(self) -> None:
        """Predict a blank row, so that a bundle that cannot work says so as it loads."""
        columns = self.schema.columns
        blank = from_frame(pd.DataFrame({"blank": [""]}), "")
        empty = {column.kind: column for column in columns}
        values = {kind: blank.values(column, "blank") for kind, column in empty.items()}
        parts = features.blocks(columns, [values[column.kind] for column in columns])
        if self._outputs(parts, check=True).shape != (1, len(self.classes) or 1):
            raise ValueError("it has no models")

    def _saved_with(self) -> str:
        saved = self._manifest.versions.get("scikit-learn", "")
        return saved if re.fullmatch(r"[\w.+]{1,30}", saved) else sklearn.__version__

    def _unusable(self, error: Exception) -> InputError:
        saved = self._saved_with()
        cause = repr(str(error).strip().partition("\n")[0][:200])
        if saved == sklearn.__version__:
            return damaged(self._folder, cause)
        return InputError(
            f"the bundle {self._folder} does not load with scikit-learn {sklearn.__version__} "
            f"({cause}); to get the one that saved it: pip install scikit-learn=={saved}"
        )

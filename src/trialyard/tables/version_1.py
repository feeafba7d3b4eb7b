"""Read the encoders and models of version 1, which are scikit-learn's own objects."""

import copy
import importlib
import io
import json
import re
import sys
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import HashingVectorizer

from trialyard.data.sheets.cell_text import IDEOGRAPHS
from trialyard.data.sheets.column import Column
from trialyard.tables.encoder import Features
from trialyard.tables.schema import ENCODERS_1

Block = tuple[str, Any]  # what it holds, and an array or sparse matrix with a row for each row


@dataclass
class FoldEncoder:
    """One fold's encoders, which turn columns into a matrix of numbers."""

    columns: Sequence[Column]
    encoders: list[Any]  # one for each block

    def encode(self, values: Sequence[Any]) -> Features:
        pairs = zip(self.encoders, _blocks(self.columns, values), strict=True)
        parts = [encoder.transform(block).clip(-1e6, 1e6) for encoder, (_, block) in pairs]
        return Features.of_matrix(np.nan_to_num(np.concatenate(parts, 1, dtype="f4")))


def load_encoders(folder: Path, columns: Sequence[Column]) -> list[FoldEncoder]:
    return [FoldEncoder(columns, one) for one in load_objects(folder / ENCODERS_1)]


def _blocks(columns: Sequence[Column], values: Sequence[Any]) -> list[Block]:
    """Group the columns' values, as `Table.values` gives them, by the encoder that takes them."""
    dense: dict[str, list[np.ndarray]] = {"numbers": [], "categories": [], "many": []}
    texts: list[Block] = []
    for column, cells in zip(columns, values, strict=True):
        if column.kind == "number":
            dense["numbers"].append(np.asarray(cells).clip(-1e100, 1e100))
        elif column.kind == "date":
            dense["numbers"] += _calendar(np.asarray(cells))
        elif column.kind == "text":
            texts.append(("words", _word_counts(cells)))
        else:
            # Hashes are faster than strings to encode and to store.
            codes, distinct = pd.factorize(cells)
            hashes = pd.util.hash_array(np.asarray(distinct, object)).view(np.int64)[codes]
            dense["categories"].append(hashes)
            dense["many"] += [hashes] * column.many
    return [(kind, np.column_stack(parts)) for kind, parts in dense.items() if parts] + texts


def _calendar(days: np.ndarray) -> list[np.ndarray]:
    """Return the time, the season as a circle, the days of month and week, and the hour."""
    season = 2 * np.pi * days / 365.2425
    dates = np.floor(np.nan_to_num(days)).astype(np.int64).astype("datetime64[D]")
    of_month = np.where(np.isnan(days), np.nan, (dates - dates.astype("datetime64[M]")).astype(int))
    weekday = (np.floor(days) + 3) % 7
    return [days, np.sin(season), np.cos(season), of_month, weekday, (days % 1 * 24).round(3)]


def _word_counts(texts: Any) -> Any:
    word = rf"[{IDEOGRAPHS}]|[^\W{IDEOGRAPHS}]+"
    counter = HashingVectorizer(
        token_pattern=word, n_features=2**13, alternate_sign=False, norm=None, dtype=np.float32
    )
    codes, distinct = pd.factorize(texts)
    return counter.transform(distinct.tolist())[codes]


# Fitted estimators on disk, without pickle: skops builds only the types that it is told.

# Beyond scikit-learn's estimators and numpy's arrays, which skops trusts by itself.
TRUSTED = [
    "numpy.arcsinh",  # skops may know these two only by their private names
    "numpy.random.Generator",
    "numpy.dtype",
    "sklearn.model_selection._split.KFold",
    "sklearn.tree._tree.Tree",  # see `_check_trees` for these two
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
]
_PRIVATE_MODULE = re.compile(r"^((?:numpy|scipy)(?:\.\w+)*?)\.(?:_\w+|core|mtrand)(?:\..*)?$")


def _import_skops() -> ModuleType:
    """Import skops without one adapter of scikit-learn, which takes seconds to import torch."""
    adapter = "sklearn.externals.array_api_compat.torch"
    sys.modules.setdefault(adapter, None)  # type: ignore[arg-type]
    try:
        return importlib.import_module("skops.io")
    finally:
        if sys.modules[adapter] is None:
            del sys.modules[adapter]


_skops = _import_skops()


@dataclass
class Estimator:
    """A fitted estimator of scikit-learn, as a learner."""

    fitted: Any
    classes: int
    is_checked: bool = False

    def outputs(self, features: Features) -> np.ndarray:
        """Predict a column for each class, also one that training lacked, or one of numbers."""
        inputs = features.numbers
        if not self.is_checked:
            _check_trees(self.fitted, inputs.shape[1])
            self.is_checked = True
        if not self.classes:
            return self.fitted.predict(inputs).astype(float).reshape(-1, 1)
        probabilities = np.zeros((len(inputs), self.classes))
        probabilities[:, self.fitted.classes_] = self.fitted.predict_proba(inputs)
        return probabilities / probabilities.sum(1, keepdims=True)


def load_learners(path: Path, classes: int) -> list[Estimator]:
    return [Estimator(one, classes) for one in load_objects(path)]


def load_objects(path: Path) -> list[Any]:
    content = io.BytesIO()
    _copy_with_public_names(path, content)  # early files have private ones
    with warnings.catch_warnings(action="ignore"):  # the caller tells of another version, once
        return [_unpacked(one) for one in _skops.load(content, trusted=TRUSTED)]


def _copy_with_public_names(source: Path, target: BinaryIO) -> None:
    """Copy a file with public names for NumPy's modules, since its private ones move."""

    def with_public_name(node: dict[str, Any]) -> dict[str, Any]:
        if isinstance(module := node.get("__module__"), str):
            node["__module__"] = _PRIVATE_MODULE.sub(r"\1", module)
        return node

    with (
        zipfile.ZipFile(source) as old,
        zipfile.ZipFile(target, "w") as new,
    ):
        for name in old.namelist():
            content = old.read(name)
            if name == "schema.json":
                content = json.dumps(json.loads(content, object_hook=with_public_name)).encode()
            new.writestr(name, content)


def _unpacked(estimator: Any) -> Any:
    """Restore boosted trees, which are stored as one array."""
    if hasattr(estimator, "_predictors"):
        first, nodes, sizes = estimator._predictors
        trees = [copy.copy(first) for _ in sizes.flat]
        for tree, some in zip(trees, np.split(nodes, sizes.cumsum()[:-1]), strict=True):
            tree.nodes = some
        width = sizes.shape[1]
        estimator._predictors = [trees[at : at + width] for at in range(0, len(trees), width)]
    return estimator


def _check_trees(estimator: Any, features: int) -> None:
    """Check each tree's indices, since scikit-learn would follow a wrong one into stray memory."""
    for member in getattr(estimator, "estimators_", ()):
        tree = member.tree_
        is_leaf = tree.children_left == -1
        _check(is_leaf, tree.children_left, tree.children_right, tree.feature, features)
    for trees in getattr(estimator, "_predictors", ()):
        for nodes in (tree.nodes for tree in trees):
            if nodes["is_categorical"].any():
                raise ValueError("a tree has a kind of split that trialyard never makes")
            is_leaf = nodes["is_leaf"] != 0
            _check(is_leaf, nodes["left"], nodes["right"], nodes["feature_idx"], features)


def _check(
    is_leaf: np.ndarray, left: np.ndarray, right: np.ndarray, feature: np.ndarray, features: int
) -> None:
    place, count = np.arange(len(is_leaf)), len(is_leaf)
    leads_on = (place < left) & (left < count) & (place < right) & (right < count)
    if not count or not (is_leaf | (leads_on & (feature >= 0) & (feature < features))).all():
        raise ValueError("a tree points outside itself")

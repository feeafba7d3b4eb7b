"""Fitted estimators on disk, without pickle: skops builds only the types that it is told."""

import copy
import importlib
import io
import json
import re
import sys
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np

from trialyard.tables.features import Features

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
    """skops walks through all of scikit-learn, where one adapter takes seconds to import torch."""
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
    fitted: Any
    classes: int
    is_checked: bool = False

    def outputs(self, features: Features) -> np.ndarray:
        """A column for each class, also one that its training rows lacked, or one of numbers."""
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
    return [Estimator(one, classes) for one in load(path)]


def load(path: Path) -> list[Any]:
    content = io.BytesIO()
    _copy_with_public_names(path, content)  # early files have private ones
    with warnings.catch_warnings(action="ignore"):  # the caller tells of another version, once
        return [_unpacked(one) for one in _skops.load(content, trusted=TRUSTED)]


def _copy_with_public_names(source: Path, target: BinaryIO) -> None:
    """skops names an object by the module that defines it, and NumPy's private modules move."""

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
    """Boosted trees are stored as one array."""
    if hasattr(estimator, "_predictors"):
        first, nodes, sizes = estimator._predictors
        trees = [copy.copy(first) for _ in sizes.flat]
        for tree, some in zip(trees, np.split(nodes, sizes.cumsum()[:-1]), strict=True):
            tree.nodes = some
        width = sizes.shape[1]
        estimator._predictors = [trees[at : at + width] for at in range(0, len(trees), width)]
    return estimator


def _check_trees(estimator: Any, features: int) -> None:
    """scikit-learn follows a tree's indices unchecked, so a wrong one would read stray memory."""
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

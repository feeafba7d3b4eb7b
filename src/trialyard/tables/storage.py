"""Fitted estimators on disk, without pickle: skops, which builds only the types that it is told."""

import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from skops import io

from trialyard.files import atomic_write

_TREE = "sklearn.tree._tree.Tree"
_BOOSTED_TREE = "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor"
# Beyond scikit-learn's estimators and numpy's arrays, which skops trusts by itself.
TRUSTED = [
    _TREE,
    _BOOSTED_TREE,
    "numpy.dtype",
    "sklearn.model_selection._split.KFold",
]


def save(path: Path, fitted: list[Any]) -> None:
    with atomic_write(path) as file:
        io.dump(fitted, file, compression=zipfile.ZIP_DEFLATED, compresslevel=1)


def load(path: Path) -> list[Any]:
    with warnings.catch_warnings(action="ignore"):  # the caller reports a change of version, once
        return list(io.load(path, trusted=TRUSTED))


def check_trees(estimator: Any, features: int) -> None:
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

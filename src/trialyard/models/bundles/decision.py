"""How a classifier's probabilities become a class."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Real

import numpy as np

from trialyard.core import metrics
from trialyard.core.errors import InputError
from trialyard.models.bundles.manifest import Label


@dataclass(frozen=True)
class Decision:
    class_weights: list[float] = field(default_factory=list)
    positive: int | None = None  # of two classes, the one that a threshold is for
    threshold: float | None = None

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """A class number for each row."""
        return metrics.decide(probabilities, self.class_weights, self.sought, self.threshold)

    @property
    def sought(self) -> int:
        """`positive`, or else the rarer class, which has the larger weight, or else the second."""
        if self.positive is not None:
            return self.positive
        return 0 if self.class_weights and self.class_weights[0] > self.class_weights[1] else 1

    def at(self, threshold: float | None, classes: Sequence[Label]) -> "Decision":
        """With a user's threshold, if there is one."""
        if threshold is None:
            return self
        if len(classes) != 2:
            what = f"has {len(classes)}" if classes else "predicts numbers"
            raise InputError(f"a threshold chooses between two classes, and this model {what}")
        if not isinstance(threshold, Real) or not 0 <= threshold <= 1:
            raise InputError(
                f"the threshold is a probability of {classes[self.sought]!r}, from 0 to 1; "
                f"got {threshold!r}"
            )
        return replace(self, threshold=float(threshold))

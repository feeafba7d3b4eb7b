"""A tuner and an assessor for NNI, and what they know of search spaces and scores."""

from typing import TYPE_CHECKING

from trialyard.core.imports import export_lazily

if TYPE_CHECKING:
    from trialyard.search.assessor import Assessor
    from trialyard.search.tuner import Tuner

__all__ = ["Assessor", "Tuner"]

export_lazily(__name__, {"Assessor": ".assessor", "Tuner": ".tuner"})

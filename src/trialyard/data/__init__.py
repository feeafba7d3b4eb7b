"""Named data sets and image folders as train, validation and test splits, and tables' files."""

from typing import TYPE_CHECKING

from trialyard.core.imports import export_lazily

if TYPE_CHECKING:
    from trialyard.data.catalog import load
    from trialyard.data.splits import Data

__all__ = ["Data", "load"]

export_lazily(__name__, {"Data": ".splits", "load": ".catalog"})

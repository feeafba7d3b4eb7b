"""Named data sets and image folders, as train, validation and test splits."""

from trialyard.data.catalog import load
from trialyard.data.splits import Data

__all__ = ["Data", "load"]

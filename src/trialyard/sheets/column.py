"""How to read one column. Bundles store it, so that new files are read like the first."""

from typing import Literal

from pydantic import BaseModel


class Column(BaseModel):
    name: str
    kind: Literal["number", "category", "date", "text"]
    typical: float | None = None  # a number's mean size, which tells 1,234 from 1.234 later
    unit: str | None = None  # that every number had, or ""; None where that was not recorded
    order: str | None = None  # of a date's day and month, if the training file showed one
    many: bool = False  # whether a category has so many values that it is also target-encoded

    @property
    def has_numbers(self) -> bool:
        """Whether its values are floats, as a date's are too, with NaN for a blank."""
        return self.kind in ("number", "date")

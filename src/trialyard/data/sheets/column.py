"""How a column is read. Bundles store this, so that new files are read like the first one."""

from typing import Literal

from pydantic import BaseModel


class Notation(BaseModel):
    """How training wrote a column's numbers. None is what an older bundle did not record."""

    decimal: str | None = None  # point or comma
    unit: str | None = None  # that the numbers had, or ""
    currencies: str = ""  # their signs
    percent: bool = False  # whether they had a percent sign
    multiples: bool = False  # whether 5m was 5,000,000
    clock: bool | None = None  # whether they were times like 14:30
    whole: bool = False  # whether none had a fraction
    typical: float = 0  # their mean size
    smallest: float = 0  # size
    largest: float = 0


class Column(BaseModel):
    """A column's name and kind, and what training learnt about how it is written."""

    name: str
    kind: Literal["number", "category", "date", "text"]
    notation: Notation | None = None  # of a number
    order: str | None = None  # of a date's day and month, if the training file showed one
    dotted: bool = False  # whether that order is also that of dates like 01.02.2024
    answers: bool = False  # whether a category's Y and N, or T and F, mean yes and no
    names_groups: bool = False  # such as patients, whom a bundle must not list
    many: bool = False  # whether a category has so many values that their frequency is a feature

    @property
    def has_numbers(self) -> bool:
        """Whether its values are floats, as a date's are too, with NaN for a blank."""
        return self.kind in ("number", "date")

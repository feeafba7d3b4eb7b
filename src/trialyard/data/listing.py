"""The images that a table lists, with their labels and splits, as `tune` stores them for trials."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trialyard.core.errors import InputError
from trialyard.core.files import atomic_write

VERSION = 2  # 1 had no groups

Row = tuple[str, str, float]  # a path below the images' folder, the table's cell, and the target


@dataclass(frozen=True)
class Listing:
    table: str  # its path
    image: str  # the names of its two columns
    target: str
    classes: Sequence[str | float]  # a target is a place in these, or if there are none, a number
    splits: dict[str, list[Row]]
    group: str | None = None  # the column of `--group`
    groups: dict[str, dict[str, int]] = field(default_factory=dict)  # by split, and by cell


def write_listing(listing: Listing, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(json.dumps({"version": VERSION, **vars(listing)}).encode())


def read_listing(path: Path) -> Listing:
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("version") > VERSION:
            raise InputError(f"{path} is from a newer trialyard; upgrade to use it")
        return Listing(**fields)
    except OSError as error:
        problem = error.strerror
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError):
        problem = "it is no list of images from trialyard tune"
    raise InputError(f"cannot read {path}: {problem}; run trialyard tune on the table again")

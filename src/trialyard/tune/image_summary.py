"""What `tune` says of the images that it has read, and of those that it has not."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from trialyard.core.files import atomic_write
from trialyard.core.text import counted, printable
from trialyard.data.catalog import known_name
from trialyard.data.folder import stray_files
from trialyard.data.sheets.cell_text import listed
from trialyard.data.splits import Data, unreadable_images
from trialyard.tune.search import LEFT_OUT

if TYPE_CHECKING:
    from trialyard.tune.image_table import ImageTable

FEW_TO_VALIDATE = 30
MOST_NAMED = 10


def describe(data: Data, table: "ImageTable | None") -> list[str]:
    channels, height, width = data.shape
    splits = {"train": data.train, "validate": data.validation, "test": data.test}
    uses = ", ".join(f"{len(split):,} to {use}" for use, split in splits.items() if split)
    total = sum(len(split or ()) for split in splits.values())
    first = (
        f"{data.name}: {total:,} images, as {width}x{height} pixels in "
        f"{'grey' if channels == 1 else 'colour'}; {uses}."
    )
    if table:
        return [first, *table.lines]
    lines = [first, f"Classification into {data.outputs:,} classes: {_listed(data.classes)}."]
    if not known_name(data.name) and (strays := stray_files(Path(data.name))):
        lines.append(f"Ignored {counted(len(strays), 'other file')}: {_listed(strays)}.")
    return lines


def left_out_warnings(data: Data, table: "ImageTable | None", folder: Path) -> list[str]:
    """They name the first few of each cause, and a file in `folder` gets them all."""
    warnings, broken = list(table.warnings if table else ()), unreadable_images(data)
    if broken:
        warnings += [f"Left out {counted(len(broken), 'broken image')}:"]
        warnings += [f"  {reason}" for reason in broken[:MOST_NAMED]]
    if lines := [*(table.left_out if table else ()), *broken]:
        with atomic_write(folder / LEFT_OUT) as file:
            file.writelines(f"{printable(line)}\n".encode() for line in lines)
        warnings.append(f"Left out {len(lines):,} in all; {LEFT_OUT} beside the model lists them.")
    return warnings


def score_warnings(data: Data) -> list[str]:
    warnings = []
    counts = data.train.targets.bincount(minlength=data.outputs).tolist() if data.classes else []
    if empty := [name for name, count in zip(data.classes, counts, strict=True) if not count]:
        warnings.append(f"no training image of {_listed(empty)} can be read")
    if len(data.validation) < FEW_TO_VALIDATE:
        warnings.append(
            f"with {counted(len(data.validation), 'image')} to validate, scores are rough"
        )
    return warnings


def _listed(names: Iterable[str]) -> str:
    return listed(names, MOST_NAMED, show=str)

"""From a table of image files and their labels to the listing that trials read."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from trialyard.core import metrics
from trialyard.core.errors import InputError
from trialyard.core.text import counted
from trialyard.data.image_files import Listing, Row, find_copies
from trialyard.data.sheets.cell_text import listed, quoted
from trialyard.data.sheets.reading import read_table
from trialyard.data.sheets.table import Table
from trialyard.tables.options import Options
from trialyard.tables.prepare import summary
from trialyard.tables.prepare.columns import (
    GROUP,
    Roles,
    find_column,
    find_images,
    find_roles,
    group_numbers,
    read_row_metadata,
    with_detected,
)
from trialyard.tables.prepare.dataset import check_test_file, require_tested
from trialyard.tables.prepare.leakage import find_dependence, is_named_as_id
from trialyard.tables.prepare.splits import TEST_FROM_GROUPS, Splitter, connected_groups
from trialyard.tables.prepare.target import (
    Target,
    as_labels,
    drop_rows,
    drop_unlabelled,
    drop_unscorable,
    known_targets,
    read_target,
)

TEST_SHARE = 0.1  # as of a folder
MAX_CLASSES = 100_000
SMALLEST, LARGEST, FINEST = 1e-30, 1e30, 1e-5  # what a network's 32 bits hold, with room to spare


@dataclass
class _Rows:
    """One table. `images` has the `name`, `path`, `file`, `group` and `target` of each row."""

    table: Table
    images: pd.DataFrame
    warnings: list[str]


@dataclass
class ImageTable:
    """A table of images, read and split."""

    root: str  # the folder that holds all of the images
    listing: Listing
    lines: list[str]  # what was understood
    warnings: list[str]
    left_out: list[str]  # a line for each row


def read_image_table(data: str, image: str, options: Options) -> ImageTable:
    check_test_file(data, options.test)
    rows = _open(data, image, options.target, options)
    table, warnings = rows.table, rows.warnings
    roles = _roles(table, options)
    drop_unlabelled(table, roles.target, warnings)
    task = options.task or metrics.task_of(metrics.known_metric(options.metric))
    target = read_target(table, roles.target, task, options.merge_labels, warnings, MAX_CLASSES)
    if not target.classes:
        _check_numbers(target.values, roles.target, warnings)
    if not roles.group and not options.split:
        roles = with_detected(table, roles, _find_group(table, roles, target, options.seed), ())
        warnings += summary.detected_split_warnings(roles)
    images = _completed(rows, roles, target.values)
    _warn_of_repeats(images, warnings)
    splits = _split(images, target, roles, options, warnings)
    lines = [*table.notes, summary.target_line(roles.target, target)]
    if roles.group:
        lines.append(f"No {quoted(roles.group)} is divided between training and scoring.")
    left_out = _left_out(table)
    if options.test:
        test = _test_rows(options.test, rows, roles, target, options)
        splits["test"] = test.images
        lines += [f"{test.table.name}: {note}" for note in test.table.notes]
        warnings += [f"{test.table.name}: {warning}" for warning in test.warnings]
        left_out += _left_out(test.table)

    folders = {os.path.dirname(path) for some in splits.values() for path in some["path"]}
    root = os.path.commonpath(list(folders))
    listing = Listing(
        table=os.path.abspath(os.path.expanduser(data)),
        image=str(table.subject),
        target=roles.target,
        classes=as_labels(target.classes),
        splits={name: _stored(some, root) for name, some in splits.items()},
        group=roles.group,
        groups={name: _groups(some) for name, some in splits.items() if roles.group},
    )
    return ImageTable(root, listing, lines, warnings, left_out)


def _open(source: str, image: str, target: str | None, options: Options) -> _Rows:
    table = read_table(source, options.dialect, [image, *filter(None, [target])])
    warnings: list[str] = []
    return _Rows(table, find_images(table, image, source, warnings), warnings)


def _roles(table: Table, options: Options) -> Roles:
    column = str(table.subject)
    if options.target and find_column(table, "--target", options.target) == column:
        raise InputError(f"--target and --image cannot both be {quoted(column)}")
    if table.frame.shape[1] == 1:
        raise InputError(f"{table.name} has no column of labels beside {quoted(column)}")
    return find_roles(table, options)


def _find_group(table: Table, roles: Roles, target: Target, seed: int) -> str | None:
    """Name a column of ids whose rows have like targets, unless it only numbers the classes."""
    names = filter(is_named_as_id, table.frame.columns.drop([roles.target, str(table.subject)]))
    ids = {name: table.texts(name) for name in names}
    ids = {name: one for name, one in ids.items() if one.nunique() >= 2 * len(target.classes)}
    return find_dependence([], [], ids, target, None, seed)[0]


def _completed(rows: _Rows, roles: Roles, targets: np.ndarray) -> pd.DataFrame:
    """Add the file, the group and the target to the rows that are still in the table."""
    images = rows.images = rows.images.loc[rows.table.frame.index]
    images["file"] = pd.Series(_originals(images["path"]), images.index, object)
    images[GROUP] = read_row_metadata(rows.table, roles, rows.warnings)[GROUP]
    images["target"] = targets
    return images


def _originals(paths: Iterable[str]) -> list[str]:
    """Name each file so that every spelling of it, a link to it and a copy of it are the same."""
    real = [*map(os.path.realpath, paths)]
    copies = find_copies(real)
    return [copies.get(path, path) for path in real]


def _check_numbers(values: np.ndarray, name: str, warnings: list[str]) -> None:
    if not SMALLEST <= (size := abs(values).max()) <= LARGEST:
        raise InputError(
            f"the target {quoted(name)} reaches {size:g}, and a network's numbers must reach "
            f"{SMALLEST:g} to {LARGEST:g}; give it in another unit"
        )
    if values.std() < FINEST * size:
        warnings.append(
            f"A network's numbers have seven digits, and {quoted(name)} varies only in the last "
            f"of them or beyond. Subtract {values.min():.15g} from it for a better model."
        )


def _warn_of_repeats(images: pd.DataFrame, warnings: list[str]) -> None:
    repeats = images[images["file"].duplicated()]
    if len(repeats):
        warnings.append(
            f"The table lists {counted(repeats['file'].nunique(), 'image')} more than once: "
            f"{listed(repeats['name'].unique(), 5)}. Each one's rows stay in one split."
        )
    distinct = images.drop_duplicates(["file", "target"])
    if len(differing := distinct["name"][distinct["file"].duplicated()].unique()):
        warnings.append(f"The rows of {listed(differing, 5)} have different targets.")


def _units(images: pd.DataFrame) -> np.ndarray:
    """Number the rows so that those which a group or a file ties together share a number."""
    return connected_groups(group_numbers(images), pd.factorize(images["file"])[0])


def _split(
    images: pd.DataFrame, target: Target, roles: Roles, options: Options, warnings: list[str]
) -> dict[str, pd.DataFrame]:
    units = _units(images)
    share = 0.0 if options.test else options.test_share
    if share is None:
        share = TEST_SHARE if units.max() + 1 >= TEST_FROM_GROUPS else 0
    splitter = Splitter(target, options.seed, units)
    splits = splitter.split(1, splitter.test_size(share))
    # Where a tenth has a single class there are several folds, and a network has time for one.
    scorable = (one for one in splits.folds if splitter.can_score(replace(splits, folds=[one])))
    if not (fold := next(scorable, None)):
        raise InputError(summary.unscorable_error(splits, target, roles))
    warnings += summary.pinned_class_warnings(splits, target, roles)
    parts = zip(("train", "validation", "test"), (*fold, splits.test), strict=True)
    return {name: images.iloc[np.sort(rows)] for name, rows in parts if len(rows)}


def _test_rows(
    source: str, trained: _Rows, roles: Roles, target: Target, options: Options
) -> _Rows:
    rows = _open(source, str(trained.table.subject), roles.target, options)
    table, warnings, merge = rows.table, rows.warnings, options.merge_labels
    group = table.find(roles.group) if roles.group else None
    own = Roles(find_column(table, "--target", roles.target), group, None, [])
    known = trained.images["file"]
    files = pd.Series(_originals([*known, *rows.images["path"]])[len(known) :], dtype=object)
    is_seen = files.isin(set(known)).to_numpy()
    drop_rows(table, is_seen, f"an image that {trained.table.name} lists too", warnings)
    drop_unscorable(table, own.target, target.classes, merge, warnings)
    require_tested(table, warnings)
    groups = _completed(rows, own, known_targets(table, own.target, target.classes, merge))[GROUP]
    if roles.group and not group:
        warnings.append(f"There is no {quoted(roles.group)}, so it is taken that its rows are new.")
    if shared := (groups.isin(trained.images[GROUP].unique()) & (groups != "")).sum():
        warnings.append(
            f"{shared:,} of the {len(groups):,} rows share their {quoted(group)} with training "
            "rows, so the test score may be too high."
        )
    return rows


def _left_out(table: Table) -> list[str]:
    return [f"{table.name}, {row} has {having}" for row, having in table.left_out]


def _groups(images: pd.DataFrame) -> dict[str, int]:
    return dict(zip(images["name"], group_numbers(images).tolist(), strict=True))


def _stored(images: pd.DataFrame, root: str) -> list[Row]:
    paths = [path.removeprefix(root).lstrip(os.sep) for path in images["path"]]
    return list(zip(paths, images["name"].tolist(), images["target"].tolist(), strict=True))

"""The column that `--image` names: from each row's cell to its file."""

import os
import unicodedata
from pathlib import Path

import pandas as pd

from trialyard.core.errors import InputError
from trialyard.data.sheets import cell_text
from trialyard.data.sheets.cell_text import quoted
from trialyard.data.sheets.table import Table
from trialyard.tables.roles import find_column
from trialyard.tables.target import drop_rows


def find_images(table: Table, typed: str, source: str | Path, warnings: list[str]) -> pd.DataFrame:
    """Each row's `name`, as written, and its `path`. Rows without a file leave the table.

    `source` is the table's own file.
    """
    table.subject = column = find_column(table, "--image", typed)
    is_blank = (table.texts(column, cell_text.NEVER_A_LABEL) == "").to_numpy()
    drop_rows(table, is_blank, f"no {quoted(column)}", warnings)
    if table.frame.empty:
        raise InputError(f"{table.name} has no row with a file in {quoted(column)}")
    folder = os.path.realpath(Path(source).expanduser().parent)
    names = table.frame[column].astype("str").str.strip()
    # Objects, since the folder's name need not be Unicode.
    paths = pd.Series([_find(folder, name) for name in names], names.index, object)
    if (is_missing := paths.isna().to_numpy()).all():
        raise InputError(
            f"{table.where(column, is_missing)} is no file, nor is any other in that column; "
            f"--image takes paths that are absolute, or relative to {folder}"
        )
    drop_rows(table, is_missing, "a missing image", warnings)
    return pd.DataFrame({"name": names, "path": paths})[~is_missing]


def _find(folder: str, name: str) -> str | None:
    """The table may be from Windows, and the files from a Mac, which takes accents apart."""
    slashed = name.replace("\\", "/")
    forms = (unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
    for spelling in dict.fromkeys([name, slashed, *forms]):
        if "\0" not in spelling:
            path = os.path.normpath(os.path.join(folder, os.path.expanduser(spelling)))
            if os.path.isfile(path):
                return path
    return None

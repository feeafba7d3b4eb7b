"""Finds an experiment's folder."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

from trialyard.core.layout import DATABASE, NAS_IDENTITY, experiments_home
from trialyard.errors import InputError
from trialyard.text import printable

MOST_LISTED = 20


class Known(NamedTuple):
    started: float
    folder: Path
    name: str


def find_folder(exp: str | Path | None) -> Path:
    """`exp` is a folder, an id or a name; None means the latest experiment."""
    if exp is not None and _last_written(given := Path(os.path.expanduser(exp))):
        return given.resolve()
    known = known_experiments()
    if exp is None and known:
        return next(iter(known.values())).folder
    if exp is None:
        raise InputError("there is no experiment yet; start one with `trialyard run CONFIG`")
    if str(exp) in known:
        return known[str(exp)].folder
    if named := folders_named(str(exp)):
        return named[0]
    problem = f"unknown experiment {str(exp)!r}"
    if os.path.isdir(given):
        problem = f"{str(exp)!r} is not an experiment's folder, since it has no {DATABASE}"
    elif entry := _listing().get(str(exp)):
        problem = f"the folder of {str(exp)!r} is no longer in {entry.get('logDir')}"
    raise InputError(f"{problem}. {_describe(known)}")


def folders_named(name: str) -> list[Path]:
    """The latest first."""
    return [known.folder for known in known_experiments().values() if known.name == name]


def known_experiments() -> dict[str, Known]:
    """Those that NNI lists or that lie in its default folder, the latest first."""
    entries: dict[str, dict[str, Any]] = {}
    with contextlib.suppress(OSError):
        entries = {path.name: {} for path in experiments_home().iterdir() if path.name != "_latest"}
    known = {}
    for id_, entry in (entries | _listing()).items():
        places = (
            Path(entry.get("logDir") or experiments_home(), id_).expanduser(),
            experiments_home() / id_,
        )
        if folder := next(filter(_last_written, places), None):
            started, listed = _last_written(folder), entry.get("startTime")
            if isinstance(listed, int | float):
                started = min(started, listed / 1000)  # `nnictl view` lists an old one anew
            known[id_] = Known(started, folder, str(entry.get("experimentName") or ""))
    return dict(sorted(known.items(), key=lambda item: item[1].started, reverse=True))


def _listing() -> dict[str, dict[str, Any]]:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        listed = json.loads((experiments_home() / ".experiment").read_bytes())
        return {id_: entry for id_, entry in listed.items() if isinstance(entry, dict)}
    return {}


def _last_written(folder: Path) -> float:
    """Zero for anything but an experiment's folder."""
    for mark in (DATABASE, NAS_IDENTITY):
        with contextlib.suppress(OSError, ValueError):
            return max((folder / mark).stat().st_mtime, 1)  # an archive may date its files 0
    return 0


def _describe(known: dict[str, Known]) -> str:
    if not known:
        return "No experiment is known here; give one's folder."
    lines = [
        printable(f"  {id_}  {time.strftime('%Y-%m-%d %H:%M', time.localtime(started))}  {name}")
        for id_, (started, _, name) in list(known.items())[:MOST_LISTED]
    ]
    if older := list(known)[MOST_LISTED:]:
        lines.append(printable(f"  and before those: {', '.join(older)}"))
    return "\n".join(["The known ones, latest first:", *map(str.rstrip, lines)])

"""Errors that users see as one message, without a traceback."""

import difflib
import errno
import re
import sys
from collections.abc import Collection, Iterable

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # a full disk, a quota, or a limit on files


class TrialyardError(Exception):
    """The work failed for a reason that the message names."""

    exit_code = 1


class InputError(TrialyardError, ValueError):
    """A file, flag or parameter is wrong."""

    exit_code = 2


def suggest(typed: object, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: the nearest known one, or all."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(str(typed).lower(), by_lower_case, n=1)
    if nearest:
        return f"did you mean {by_lower_case[nearest[0]]!r}?"
    return f"use one of {', '.join(by_lower_case.values())}"


def plain_name(name: str) -> str:
    """Return a name without case and punctuation, so that CIFAR10 equals cifar-10."""
    return re.sub(r"[-_\s]", "", name.lower())


def one_of(flag: str, typed: str | None, known: Collection[str]) -> str | None:
    """Return the known name that `typed` means, whatever its case and punctuation."""
    if typed is None:
        return None
    for name in known:
        if plain_name(name) == plain_name(typed):
            return name
    raise InputError(f"{flag} {typed!r} is not known; {suggest(typed, known)}")


def install_command(extra: str) -> str:
    """Return the command that installs one of our extras into the running Python.

    It names the extra's libraries, since trialyard is not on PyPI and its clone may be gone.
    """
    import shlex
    from importlib import metadata, util

    declared = (line.partition(";") for line in metadata.requires("trialyard") or ())
    wanted = [
        name.strip() for name, _, marker in declared if re.search(f"['\"]{extra}['\"]", marker)
    ]
    if util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *wanted])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *wanted])  # as uv tool

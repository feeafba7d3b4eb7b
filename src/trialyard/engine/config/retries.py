"""How often a trial runs again after it has died for a reason outside its parameters.

NNI's config has no place for the number, so a variable gives it and a file keeps it for a resume.
"""

import json
import os
from pathlib import Path

from trialyard.core.errors import InputError
from trialyard.core.files import write_output

VARIABLE = "TRIALYARD_RETRIES"
DEFAULT = 2
FILE = "retries.json"  # in the experiment's folder
VERSION = 1


def given_retries() -> int | None:
    if not (text := os.environ.get(VARIABLE, "").strip()):
        return None
    if not text.isdecimal():
        raise InputError(f"{VARIABLE} must be a whole number from 0 up, not {text!r:.60}")
    return int(text)


def settle_retries(experiment: Path) -> int:
    """The variable's number, which is stored, or else the one that was stored before."""
    path = experiment / FILE
    if (given := given_retries()) is not None:
        write_output(path, [json.dumps({"version": VERSION, "retries": given}).encode()])
        return given
    if not path.exists():
        return DEFAULT
    try:
        stored = json.loads(path.read_bytes())
        version, retries = int(stored["version"]), int(stored["retries"])
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{path} is damaged; delete it, or set {VARIABLE}") from None
    if version > VERSION:
        raise InputError(f"{path} has version {version}; upgrade trialyard")
    return retries

"""The software that a search ran on, recorded each time that it starts or resumes."""

import contextlib
import json
import platform
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.files import atomic_write

VERSIONS_FILE = "versions.json"
VERSIONS_VERSION = 1
PACKAGES = (
    "trialyard",
    "nni",
    "torch",
    "torchvision",
    "pytorch-lightning",
    "scikit-learn",
    "numpy",
)


def record_start(folder: Path, cores: int) -> None:
    """Never stops a search: without the record, a report says that the versions are unknown."""
    versions = {"Python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    system = f"{platform.system()} {platform.machine()}"
    start = {"time": time.time(), "system": system, "cores": cores, "versions": versions}
    with contextlib.suppress(OSError, InputError):
        stored = {"version": VERSIONS_VERSION, "starts": [*read_starts(folder), start]}
        with atomic_write(folder / VERSIONS_FILE) as file:
            file.write(json.dumps(stored, indent=1).encode())


def read_starts(folder: Path) -> list[dict[str, Any]]:
    """Oldest first. Empty for an experiment of stock NNI, or if the record is damaged."""
    try:
        stored = json.loads((folder / VERSIONS_FILE).read_bytes())
        if stored["version"] <= VERSIONS_VERSION:
            keys = {"time": float, "system": str, "cores": int, "versions": dict}
            return [{key: kind(one[key]) for key, kind in keys.items()} for one in stored["starts"]]
    except (OSError, ValueError, LookupError, TypeError):
        return []
    raise InputError(f"{folder / VERSIONS_FILE} has version {stored['version']}; upgrade trialyard")

"""A search's last status before it was stopped."""

import contextlib
import json
from pathlib import Path

from trialyard.core.files import SEARCH_STATUS, atomic_write
from trialyard.core.status import SearchStatus

STATUS_VERSION = 1


def read_last_status(folder: Path) -> SearchStatus | None:
    """Stock NNI and trialyard 0.1 store none."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads((folder / SEARCH_STATUS).read_bytes())
        if stored["version"] == STATUS_VERSION:
            return SearchStatus(stored["status"])
    return None


def write_last_status(folder: Path, status: SearchStatus) -> None:
    with contextlib.suppress(OSError), atomic_write(folder / SEARCH_STATUS) as file:
        file.write(json.dumps({"version": STATUS_VERSION, "status": status}).encode())

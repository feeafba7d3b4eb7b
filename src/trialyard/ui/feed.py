"""Lets a page ask for only what has changed since it last asked."""

import secrets
from typing import Any


class Feed:
    """Values by section and key. None stands for one that is gone."""

    def __init__(self) -> None:
        self._name, self._version = secrets.token_hex(4), 0
        self._entries: dict[tuple[str, str], tuple[int, Any]] = {}  # the latest change last

    def put(self, section: str, values: dict[str, Any]) -> None:
        for key, value in values.items():
            if self._entries.get((section, key), (0, None))[1] != value:
                self._version += 1
                self._entries.pop((section, key), None)
                self._entries[section, key] = self._version, value

    def since(self, cursor: str) -> dict[str, Any]:
        """Another feed's cursor, as from before a restart, gets everything."""
        name, _, version = cursor.partition("-")
        is_ours = name == self._name and version.isdecimal()
        known, changes = int(version) if is_ours else 0, dict[str, dict[str, Any]]()
        for (section, key), (changed, value) in reversed(self._entries.items()):
            if changed <= known:
                break
            changes.setdefault(section, {})[key] = value
        return {"cursor": f"{self._name}-{self._version}", "isWhole": not is_ours, **changes}

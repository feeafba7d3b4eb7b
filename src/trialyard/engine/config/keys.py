"""Checks the keys of one section of a config against NNI's class for that section."""

import dataclasses
import typing
from typing import Any

from nni.experiment.config import utils

from trialyard.core.errors import suggest
from trialyard.engine.config.findings import Findings

_IN_WORDS = {
    int: "a whole number",
    str: "text",
    bool: "true or false",
    list: "a list",
    dict: "a mapping",
}


def checked_section(
    section: dict[Any, Any], schema: Any, prefix: str, findings: Findings
) -> dict[str, Any]:
    """The section's usable settings under their usual spelling; NNI ignores case and `_`."""
    hints = typing.get_type_hints(schema)
    fields = {
        utils.case_insensitive(field.name): field.name for field in dataclasses.fields(schema)
    }
    settings = {}
    for key, value in section.items():
        field = fields.get(utils.case_insensitive(str(key)))
        if field is None:
            hint = suggest(key, map(utils.camel_case, fields.values()))
            findings.error(f"{prefix}{key}", f"unknown key; {hint}")
        elif value is None:
            continue
        elif expected := _mismatch(value, hints[field]):
            findings.error(f"{prefix}{key}", f"must be {expected}, not {value!r:.60}")
        else:
            settings[utils.camel_case(field)] = value
    return settings


def _mismatch(value: Any, hint: Any) -> str | None:
    """What the value should have been, or None if it fits."""
    options = typing.get_args(hint) if typing.get_origin(hint) is typing.Union else [hint]
    kinds: list[Any] = [typing.get_origin(option) or option for option in options]
    kinds = [dict if dataclasses.is_dataclass(kind) else kind for kind in kinds]
    if isinstance(value, dict | list) and type(value) in kinds:
        return None  # a section, which is checked by itself
    if utils.is_instance(value, hint) and not (isinstance(value, bool) and int in kinds):
        return None
    return " or ".join(_IN_WORDS[kind] for kind in kinds if kind in _IN_WORDS) or str(hint)

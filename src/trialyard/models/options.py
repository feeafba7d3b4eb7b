"""Reads one typed value as it was meant, be it a network's option or a trial's parameter."""

import contextlib
import json
from typing import Any

from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError

from trialyard.core.errors import InputError

KINDS = {
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "string": "text",
    "array": "a list",
    "object": "a JSON object",
    "null": "null",
}
BOUNDS = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "exclusiveMaximum": "below",
}


def read_value(name: str, value: Any, annotation: Any) -> Any:
    """`value` as `annotation` has it: tuners give 512.0 for 512, and flags and YAML give text."""
    try:
        adapter = TypeAdapter(annotation)
    except PydanticSchemaGenerationError:  # a class of the user's own: nothing to check it by
        return value
    readings = [value]
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            readings.insert(0, json.loads(value))
        readings.append(value.strip().lower())
    for reading in readings:
        with contextlib.suppress(ValidationError):
            result = adapter.validate_python(reading)
            if isinstance(result, bool) or not isinstance(reading, bool):  # true is no number
                return result
    raise InputError(f"{name} must be {allowed(annotation)}, got {value!r}")


def allowed(annotation: Any) -> str:
    """What `annotation` accepts, in words."""
    try:
        return _describe(TypeAdapter(annotation).json_schema())
    except (RuntimeError, TypeError):  # pydantic has no JSON schema for it
        return str(annotation)


def _describe(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_describe, schema["anyOf"]))
    if "enum" in schema:
        return f"one of {', '.join(map(str, schema['enum']))}"
    bounds = " and ".join(
        f"{words} {schema[key]:,.10g}" for key, words in BOUNDS.items() if key in schema
    )
    kind = KINDS.get(schema.get("type", ""), "a value")
    return f"{kind}, {bounds}" if bounds else kind

"""The OpenAPI description of `POST /predict`, from what a bundle's model takes."""

import datetime
from typing import Any

from trialyard.data.sheets.column import Column
from trialyard.models.bundles.manifest import Manifest, Preprocessing
from trialyard.models.bundles.model import Model
from trialyard.tables.explain.drift import RARE
from trialyard.tables.schema import Schema

Json = dict[str, Any]

_FILE = {"type": "string", "format": "binary"}
_ERROR = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}


def operation(model: Model, level: float | None) -> Json:
    """Describe the route. `level` is that of the intervals which it gives unasked."""
    manifest = model.manifest
    if manifest["kind"] == "table":
        row, takes_images = _table_row(Schema.model_validate(manifest["table"])), False
    else:
        from trialyard.models.bundles.networks.inputs import image_shape  # with Pillow

        steps = Preprocessing.model_validate(manifest["preprocessing"])
        row, takes_images = _network_row(steps), bool(image_shape(steps))
    bodies = {"application/json": _list_of(row) | {"minItems": 1}, "text/csv": {"type": "string"}}
    if takes_images:
        files = {"type": "object", "properties": {"images": _list_of(_FILE)}}
        bodies |= {"image/*": _FILE, "multipart/form-data": files}
    threshold = {
        "name": "threshold",
        "in": "query",
        "description": f"Choose {model.positive_class!r} from this probability on",
        "schema": {"type": "number", "minimum": 0, "maximum": 1},
    }
    default = {} if level is None else {"default": level}
    interval = {
        "name": "interval",
        "in": "query",
        "description": "Add `lower` and `upper`, which hold the true value with this probability",
        "schema": {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1, **default},
    }
    has_intervals = bool(level or (manifest["table"] or {}).get("coverage"))
    target = Manifest.model_validate(manifest).target
    return {
        **({"summary": f"Predicts {target}", "x-target": target} if target else {}),
        "parameters": [threshold] * (len(model.classes) == 2) + [interval] * has_intervals,
        "requestBody": {
            "required": True,
            "content": {kind: {"schema": schema} for kind, schema in bodies.items()},
        },
        "responses": {
            "200": _response("One result for each input, in order", _answer(model, has_intervals)),
            "4XX": _response("What is wrong with the request", _ERROR),
            "503": _response("Other requests fill the server's memory; try again", _ERROR),
        },
    }


def _table_row(schema: Schema) -> Json:
    properties = {}
    for column in schema.columns:
        types = {"number": ["number"], "category": ["string", "number", "boolean"]}
        properties[column.name] = {
            "type": [*types.get(column.kind, ["string"]), "null"],
            "description": column.kind,
            "examples": _examples(column, schema),
        }
    return {"type": "object", "properties": properties, "required": list(properties)}


def _examples(column: Column, schema: Schema) -> list[Any]:
    if not (profile := schema.profile.get(column.name)):
        return []
    if not profile.quantiles:
        return [one for one in dict.fromkeys(profile.background) if one not in ("", RARE)]
    median = profile.quantiles[len(profile.quantiles) // 2]
    if column.kind == "date":
        return [str(datetime.date(1970, 1, 1) + datetime.timedelta(median))]
    return [float(f"{median:.6g}")]


def _network_row(steps: Preprocessing) -> Json:
    if steps.columns:
        properties = {name: {"type": "number"} for name in steps.columns}
        return {"type": "object", "properties": properties, "required": steps.columns}
    schema: Json = {"type": "number"} if steps.shape else {"type": "array"}
    for size in reversed(steps.shape or ()):
        schema = _list_of(schema) | ({} if steps.any_size else {"minItems": size, "maxItems": size})
    return schema


def _answer(model: Model, has_intervals: bool) -> Json:
    if not model.classes:
        properties = {"predictions": _list_of({"type": ["number", "array"]})}
    else:
        chances = {str(label): {"type": "number"} for label in model.classes}
        properties = {
            "predictions": _list_of({"enum": model.classes}),
            "probabilities": _list_of({"type": "object", "properties": chances}),
        }
    notes = _list_of({"type": "string"}) | {"description": "What was assumed, or is unusual"}
    bounds = dict.fromkeys(("lower", "upper") * has_intervals, _list_of({"type": "number"}))
    return {
        "type": "object",
        "properties": properties | bounds | {"notes": notes},
        "required": list(properties),
    }


def _list_of(items: Json) -> Json:
    return {"type": "array", "items": items}


def _response(description: str, schema: Json) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}

"""The web application of `trialyard serve`: its routes, its queue and its OpenAPI description."""

import asyncio
import contextlib
import datetime
import json
import re
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from fastapi import FastAPI, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from trialyard.core.errors import InputError, TrialyardError, suggest
from trialyard.data.sheets.cell_text import quoted
from trialyard.data.sheets.column import Column
from trialyard.models.bundles.manifest import Manifest, Preprocessing
from trialyard.models.bundles.model import Batch, Decision, Model, collected_notes
from trialyard.serving.bodies import (
    BATCH_CELLS,
    MAX_BYTES,
    MAX_IMAGES,
    BodyReader,
    Check,
    Upload,
)
from trialyard.tables.explain.drift import RARE
from trialyard.tables.schema import Schema

MAX_BUFFERED_BYTES = 256 * 2**20  # of all bodies that are being received, waiting or in work
SMALL_BYTES, RESERVED_BYTES = 2**18, 16 * 2**20  # that last part is only for bodies this small

UPLOAD_SECONDS = 60
STALL_SECONDS = 10  # without a byte of the body
IDLE_SECONDS = 30  # to send the headers, or to read an answer
LAST_REQUEST_SECONDS = 60  # after a stop signal

STATIC = Path(__file__).with_name("static")
PARAMETERS = ("threshold",)
_FORM, _JSON, _CSV = "multipart/form-data", "application/json", "text/csv"
# A clause that names a flag, or quoted text, which is the user's and so is passed over.
_FLAG_CLAUSE = re.compile(
    r"""(?<!\w)('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    r"|(?:;|, or) (?:(?!, or )[^;'])*?(?<![\w-])--([a-z-]+)[^;]*?(?=;|\.?$)"
)
_REMEDIES = {"decimal": "; write it like 1234.5", "date-order": "; write it like 2024-12-31"}

Outputs = Callable[[BodyReader], np.ndarray]


def build_app(model: Model, name: str) -> FastAPI:
    version = metadata.version("trialyard")
    app = FastAPI(title=name, version=version, docs_url=None, redoc_url=None)  # these use a CDN
    uploads, worker, is_table = Uploads(), Worker(), model.manifest["kind"] == "table"
    if is_table:
        model.batch_cells = BATCH_CELLS  # type: ignore[attr-defined]

    def answer(outputs: Outputs, decision: Decision, check: Check) -> Response:
        with collected_notes() as notes:
            values = outputs(BodyReader(model, is_table, check))
        result = {"predictions": model.predictions(Batch(values), decision).tolist()}
        if labels := [*map(str, model.classes)]:
            result["probabilities"] = [dict(zip(labels, x, strict=True)) for x in values.tolist()]
        if notes:
            result["notes"] = [*map(_without_flags, notes)]
        return _as_json(result)

    @app.post("/predict", openapi_extra=operation(model))
    async def predict(request: Request) -> Response:
        _check_parameters(request)
        decision, kind = model.decision(_threshold(request)), _content_type(request)
        async with uploads.body_of(request) as body:
            outputs = await _outputs_of(request, kind, body)
            return await worker.run(partial(answer, outputs, decision), request)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    for refused in (TrialyardError, HTTPException, ClientDisconnect):
        app.add_exception_handler(refused, _refusal)
    page = StaticFiles(directory=STATIC, html=True)
    for path in ("/", "/page.js"):
        app.add_route(path, page, ["GET", "HEAD"], include_in_schema=False)  # type: ignore[arg-type]
    return app


def _check_parameters(request: Request) -> None:
    for name in request.query_params:
        if name not in (*PARAMETERS, "token"):
            raise InputError(f"there is no parameter {quoted(name)}; {suggest(name, PARAMETERS)}")
        if len(request.query_params.getlist(name)) > 1:
            raise InputError(f"the parameter {quoted(name)} is given more than once")


def _threshold(request: Request) -> float | None:
    text = request.query_params.get("threshold")
    try:
        return None if text is None else float(text)
    except ValueError:
        raise InputError(f"the threshold is a number from 0 to 1; got {text!r}") from None


def _content_type(request: Request) -> str:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind in (_FORM, _JSON, _CSV) or kind.startswith("image/"):
        return kind
    if kind == "text/tab-separated-values":
        return _CSV
    raise HTTPException(
        415, f"Content-Type must be {_JSON}, {_CSV}, image/* or {_FORM}; got {kind!r}"
    )


async def _outputs_of(request: Request, kind: str, body: bytes) -> Outputs:
    """Choose how to read the body, and leave the work on it to the caller."""
    if kind == _JSON:
        return lambda reader: reader.of_json(body)
    if kind == _CSV:
        return lambda reader: reader.of_csv(body)
    files = await _files_in(request, body) if kind == _FORM else [("the body", body)]
    if len(files) == 1 and files[0][0].lower().endswith((".csv", ".tsv")):
        return lambda reader: reader.of_csv(files[0][1])
    return lambda reader: reader.of_images(files)


async def _files_in(request: Request, body: bytes) -> list[Upload]:
    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    async with Request(request.scope, receive).form(max_files=MAX_IMAGES) as form:
        parts = form.multi_items()
        files = [(x.filename or "", await x.read()) for _, x in parts if not isinstance(x, str)]
    if not files:
        raise InputError("the form has no file")
    for name, value in parts:
        if name in PARAMETERS and isinstance(value, str):
            raise InputError(f"{name} is no field of the form; add ?{name}= to the address")
    return files


def _without_flags(message: str) -> str:
    """Take out the remedies that only a command offers, since a request has no flags."""
    return _FLAG_CLAUSE.sub(lambda found: found[1] or _REMEDIES.get(found[2], ""), message)


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _as_json({"error": error.detail}, error.status_code, error.headers)
    return _as_json({"error": _without_flags(str(error))}, 400)


def _as_json(
    content: dict[str, Any], status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


# Receives requests' bodies, within limits on their time and on the memory that they all tak


class Uploads:
    """Receives the bodies of one event loop's requests, within limits on time and memory."""

    def __init__(self) -> None:
        self._buffered = 0

    @contextlib.asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytes]:
        """Yield the whole body, which counts as buffered until the block ends."""
        _check_size(int(request.headers.get("content-length", 0)))
        pieces, size = list[bytes](), 0
        try:
            async for piece in _in_time(request):
                pieces.append(piece)
                size += len(piece)
                self._buffered += len(piece)
                _check_size(size)  # a body may come in chunks, with no length ahead of it
                self._check_room(size)
            pieces[:] = [b"".join(pieces)]
            yield pieces[0]
        finally:
            pieces.clear()  # an error's traceback would keep them
            self._buffered -= size

    def _check_room(self, size: int) -> None:
        reserved = RESERVED_BYTES if size > SMALL_BYTES else 0
        if self._buffered > MAX_BUFFERED_BYTES - reserved:
            held = f"the server holds {MAX_BUFFERED_BYTES >> 20} MiB of requests at most"
            raise HTTPException(503, f"{held}; try again shortly", {"Retry-After": "5"})


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        most = MAX_BYTES >> 20
        raise HTTPException(413, f"a request may have {most} MiB; send it in parts")


async def _in_time(request: Request) -> AsyncIterator[bytes]:
    pieces, now = request.stream(), asyncio.get_running_loop().time
    deadline = now() + UPLOAD_SECONDS
    while True:
        try:
            async with asyncio.timeout_at(min(deadline, now() + STALL_SECONDS)):
                piece = await anext(pieces, None)
        except TimeoutError:
            problem = (
                f"a body must arrive within {UPLOAD_SECONDS} s, with no pause of {STALL_SECONDS} s"
            )
            raise HTTPException(408, problem, {"Connection": "close"}) from None
        if piece is None:
            return
        yield piece


# Works on one request at a time, and on none whose client has gone.

T = TypeVar("T")


class Worker:
    """Works on one request at a time, and on none whose client has gone.

    With one thread, requests share nothing of the model, and /health still answers.
    """

    def __init__(self) -> None:
        self._thread, self._turn = ThreadPoolExecutor(1), asyncio.Lock()

    async def run(self, work: Callable[[Check], T], request: Request) -> T:
        """Return the result of `work`, for a request whose body has been received."""
        is_gone, is_begun = threading.Event(), False

        def check() -> None:
            if is_gone.is_set():
                raise ClientDisconnect

        async def in_turn() -> T:
            nonlocal is_begun
            async with self._turn:
                is_begun = True
                return await asyncio.wrap_future(self._thread.submit(work, check))

        result = asyncio.ensure_future(in_turn())
        hang_up = asyncio.ensure_future(request.receive())  # no other message follows a body
        try:
            await asyncio.wait([result, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            is_gone.set()
        if not is_begun:
            result.cancel()
            raise ClientDisconnect
        return await result


# The OpenAPI description of `POST /predict`, from what a bundle's model takes.

Json = dict[str, Any]

_FILE = {"type": "string", "format": "binary"}
_ERROR = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}


def operation(model: Model) -> Json:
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
    target = Manifest.model_validate(manifest).target
    return {
        **({"summary": f"Predicts {target}", "x-target": target} if target else {}),
        "parameters": [threshold] * (len(model.classes) == 2),
        "requestBody": {
            "required": True,
            "content": {kind: {"schema": schema} for kind, schema in bodies.items()},
        },
        "responses": {
            "200": _response("One result for each input, in order", _answer(model)),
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


def _answer(model: Model) -> Json:
    if not model.classes:
        properties = {"predictions": _list_of({"type": ["number", "array"]})}
    else:
        chances = {str(label): {"type": "number"} for label in model.classes}
        properties = {
            "predictions": _list_of({"enum": model.classes}),
            "probabilities": _list_of({"type": "object", "properties": chances}),
        }
    notes = _list_of({"type": "string"}) | {"description": "What was assumed, or is unusual"}
    return {
        "type": "object",
        "properties": properties | {"notes": notes},
        "required": list(properties),
    }


def _list_of(items: Json) -> Json:
    return {"type": "array", "items": items}


def _response(description: str, schema: Json) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}

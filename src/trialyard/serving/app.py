"""The web application of `trialyard serve`."""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message

from trialyard.core.errors import InputError, TrialyardError, suggest
from trialyard.data.sheets.cell_text import quoted
from trialyard.models.bundles.model import Batch, Decision, Model, collected_notes
from trialyard.serving.bodies import Reader, Upload
from trialyard.serving.limits import BATCH_CELLS, MOST_IMAGES
from trialyard.serving.openapi import operation
from trialyard.serving.uploads import Uploads
from trialyard.serving.worker import Check, Worker

STATIC = Path(__file__).with_name("static")
PARAMETERS = ("threshold",)
_FORM, _JSON, _CSV = "multipart/form-data", "application/json", "text/csv"
# A clause that names a flag, or quoted text, which is the user's and so is passed over.
_FLAG_CLAUSE = re.compile(
    r"""(?<!\w)('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    r"|(?:;|, or) (?:(?!, or )[^;'])*?(?<![\w-])--([a-z-]+)[^;]*?(?=;|\.?$)"
)
_REMEDIES = {"decimal": "; write it like 1234.5", "date-order": "; write it like 2024-12-31"}

Outputs = Callable[[Reader], np.ndarray]


def build_app(model: Model, name: str) -> FastAPI:
    version = metadata.version("trialyard")
    app = FastAPI(title=name, version=version, docs_url=None, redoc_url=None)  # these use a CDN
    uploads, worker, is_table = Uploads(), Worker(), model.manifest["kind"] == "table"
    if is_table:
        model.batch_cells = BATCH_CELLS  # type: ignore[attr-defined]

    def answer(outputs: Outputs, decision: Decision, check: Check) -> Response:
        with collected_notes() as notes:
            values = outputs(Reader(model, is_table, check))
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

    async with Request(request.scope, receive).form(max_files=MOST_IMAGES) as form:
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

"""The web application of `trialyard serve`."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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

from trialyard.bundles.decision import Decision
from trialyard.bundles.model import Batch, Model
from trialyard.errors import InputError, TrialyardError
from trialyard.serving.bodies import Reader
from trialyard.serving.openapi import operation

MOST_BYTES = 32 * 2**20
MOST_IMAGES = 256
LAST_REQUEST_SECONDS = 60
STATIC = Path(__file__).with_name("static")


def build_app(model: Model, name: str) -> FastAPI:
    version = metadata.version("trialyard")
    app = FastAPI(title=name, version=version, docs_url=None, redoc_url=None)  # these use a CDN
    # One request at a time: the models share nothing then, and /health still answers.
    reader, worker = Reader(model), ThreadPoolExecutor(1)

    def answer(outputs: Callable[[], np.ndarray], decision: Decision) -> Response:
        values = outputs()
        result = {"predictions": model.predictions(Batch(values), decision).tolist()}
        if labels := [*map(str, model.classes)]:
            result["probabilities"] = [dict(zip(labels, x, strict=True)) for x in values.tolist()]
        return _as_json(result)

    @app.post("/predict", openapi_extra=operation(model))
    async def predict(request: Request) -> Response:
        decision = model.decision(_threshold(request))
        outputs = await _outputs_of(_limited(request), reader)
        return await asyncio.wrap_future(worker.submit(answer, outputs, decision))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    for refused in (TrialyardError, HTTPException, ClientDisconnect):
        app.add_exception_handler(refused, _refusal)
    page = StaticFiles(directory=STATIC, html=True)
    for path in ("/", "/page.js"):
        app.add_route(path, page, ["GET", "HEAD"], include_in_schema=False)  # type: ignore[arg-type]
    return app


def _threshold(request: Request) -> float | None:
    text = request.query_params.get("threshold")
    try:
        return None if text is None else float(text)
    except ValueError:
        raise InputError(f"the threshold is a number from 0 to 1; got {text!r}") from None


def _limited(request: Request) -> Request:
    """A body may come in chunks, with no length ahead of it."""
    too_large = HTTPException(413, f"a request may have {MOST_BYTES >> 20} MiB; send it in parts")
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    size = 0

    async def receive() -> Message:
        nonlocal size
        message = await request.receive()
        if (size := size + len(message.get("body", b""))) > MOST_BYTES:
            raise too_large
        return message

    return Request(request.scope, receive)


async def _outputs_of(request: Request, reader: Reader) -> Callable[[], np.ndarray]:
    """Receives the body, and leaves the work on it to the caller."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind == "multipart/form-data":
        async with request.form(max_files=MOST_IMAGES) as form:
            files = [one for _, one in form.multi_items() if not isinstance(one, str)]
            uploads = [(one.filename or "", await one.read()) for one in files]
        if not uploads:
            raise InputError("the form has no file")
        if len(uploads) == 1 and uploads[0][0].lower().endswith((".csv", ".tsv")):
            return partial(reader.of_csv, uploads[0][1])
        return partial(reader.of_images, uploads)
    if kind == "application/json":
        return partial(reader.of_json, await request.body())
    if kind in ("text/csv", "text/tab-separated-values"):
        return partial(reader.of_csv, await request.body())
    if kind.startswith("image/"):
        return partial(reader.of_images, [("the body", await request.body())])
    kinds = "application/json, text/csv, image/* or multipart/form-data"
    raise HTTPException(415, f"Content-Type must be {kinds}; got {kind!r}")


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _as_json({"error": error.detail}, error.status_code)
    return _as_json({"error": str(error)}, 400)


def _as_json(content: dict[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")

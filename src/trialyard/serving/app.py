"""The web application of `trialyard serve`: its routes and its queue."""

import asyncio
import contextlib
import json
import re
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from trialyard.core.errors import InputError, TrialyardError, suggest
from trialyard.core.text import printable
from trialyard.data.sheets.cell_text import quoted
from trialyard.models.bundles.model import Batch, Decision, Model, collected_notes
from trialyard.serving.bodies import (
    BATCH_CELLS,
    MAX_BYTES,
    MAX_IMAGES,
    BodyReader,
    Check,
    Upload,
)
from trialyard.serving.monitoring import Monitor, identity
from trialyard.serving.openapi import operation

MAX_BUFFERED_BYTES = 256 * 2**20  # of all bodies that are being received, waiting or in work
SMALL_BYTES, RESERVED_BYTES = 2**18, 16 * 2**20  # that last part is only for bodies this small

UPLOAD_SECONDS = 60
STALL_SECONDS = 10  # without a byte of the body
IDLE_SECONDS = 30  # to send the headers, or to read an answer
LAST_REQUEST_SECONDS = 60  # after a stop signal

STATIC = Path(__file__).with_name("static")
PARAMETERS = ("threshold", "interval")
_FORM, _JSON, _CSV = "multipart/form-data", "application/json", "text/csv"
# A clause that names a flag, or quoted text, which is the user's and so is passed over.
_FLAG_CLAUSE = re.compile(
    r"""(?<!\w)('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    r"|(?:;|, or) (?:(?!, or )[^;'])*?(?<![\w-])--([a-z-]+)[^;]*?(?=;|\.?$)"
)
_REMEDIES = {"decimal": "; write it like 1234.5", "date-order": "; write it like 2024-12-31"}

CLIENT_CLOSED = 499  # nginx's status for a request that its client gave up

Outputs = Callable[[BodyReader], list[Batch]]


def build_app(model: Model, name: str, level: float | None = None) -> FastAPI:
    """Build the application. `level` is that of the intervals for a request that names none."""
    name, version = printable(name), metadata.version("trialyard")
    app = FastAPI(title=name, version=version, docs_url=None, redoc_url=None)  # these use a CDN
    uploads, worker, is_table = Uploads(), Worker(), model.manifest["kind"] == "table"
    if is_table:
        model.batch_cells = BATCH_CELLS  # type: ignore[attr-defined]
    if level is not None:
        model.check_level(level)
    about = identity(model, name)
    # The requirements that an earlier release wrote into a bundle lack this library.
    monitor = Monitor(model, about) if find_spec("prometheus_client") else None

    def answer(outputs: Outputs, decision: Decision, level: float | None, check: Check) -> Response:
        with collected_notes() as notes:
            batches = outputs(BodyReader(model, is_table, check, level))
        values = np.concatenate([batch.values for batch in batches])
        result = {"predictions": model.predictions(Batch(values), decision).tolist()}
        if labels := [*map(str, model.classes)]:
            result["probabilities"] = [dict(zip(labels, x, strict=True)) for x in values.tolist()]
        if bounds := [batch.bounds for batch in batches if batch.bounds is not None]:
            result["lower"], result["upper"] = np.concatenate(bounds).T.tolist()
        if notes:
            result["notes"] = [*map(_without_flags, notes)]
        if monitor:
            monitor.count_predictions(result["predictions"])
        return _as_json(result)

    @app.post("/predict", openapi_extra=operation(model, level))
    async def predict(request: Request) -> Response:
        _check_parameters(request)
        decision, asked = (
            model.decision(_number(request, "threshold")),
            _number(request, "interval"),
        )
        own_level = level if asked is None else model.check_level(asked)
        kind = _content_type(request)
        async with uploads.body_of(request) as body:
            outputs = await _outputs_of(request, kind, body)
            return await worker.run(partial(answer, outputs, decision, own_level), request)

    @app.get("/health")
    async def health() -> dict[str, str | None]:
        """Tell that the server is up, and which model it has."""
        return {"status": "ok", **about}

    @app.get("/metrics", response_class=PlainTextResponse)
    def metrics(request: Request) -> Response:
        """Give the requests, their latency and the inputs' drift in Prometheus' text format."""
        if not monitor:
            raise HTTPException(501, "this needs a library; run: pip install prometheus-client")
        content, media_type = monitor.exposition(request.headers.get("accept", ""))
        return Response(content, media_type=media_type)

    if monitor:
        app.add_middleware(monitor.timed)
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


def _number(request: Request, name: str) -> float | None:
    text = request.query_params.get(name)
    try:
        return None if text is None else float(text)
    except ValueError:
        raise InputError(f"the {name} is a number from 0 to 1; got {quoted(text)}") from None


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
    status = CLIENT_CLOSED if isinstance(error, ClientDisconnect) else 400
    return _as_json({"error": _without_flags(str(error))}, status)


def _as_json(
    content: dict[str, Any], status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")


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

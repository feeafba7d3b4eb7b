"""The dashboard's web application: its one page, that page's files, and its API."""

import gc
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from trialyard import report
from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.listener import Listener
from trialyard.core.server import serve
from trialyard.ui.api import as_json, router
from trialyard.ui.catalog import Catalog, UnknownExperiment
from trialyard.ui.trial_files import NoSuchFile

STATIC = Path(__file__).with_name("static")
PAGES = ("/", "/compare", "/experiments/{rest:path}")
POLICY = (  # Plotly writes its own styles
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


class _Assets(StaticFiles):
    """A browser asks whether its copy is current, so that an upgrade never mixes versions."""

    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers["Cache-Control"] = "no-cache"
        return response


def build_app(catalog: Catalog) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.catalog = catalog
    app.include_router(router)
    app.add_middleware(GZipMiddleware, minimum_size=20_000, compresslevel=1)
    app.add_exception_handler(TrialyardError, _refusal)
    app.add_exception_handler(OSError, _refusal)
    for path in PAGES:
        app.add_api_route(path, _page, methods=["GET", "HEAD"])
    plotly = find_spec("plotly")  # an import would take longer
    assert plotly
    app.mount("/static", _Assets(directory=STATIC))
    app.mount("/report", _Assets(directory=Path(report.__file__).with_name("assets")))
    app.mount("/plotly", _Assets(directory=Path(str(plotly.origin)).with_name("package_data")))
    return app


def run_dashboard(catalog: Catalog, listener: Listener) -> None:
    gc.set_threshold(100_000)  # or it searches a large experiment's objects again and again
    app = build_app(catalog)
    threading.Thread(target=catalog.read_ahead, daemon=True).start()
    serve(app, listener)


async def _page() -> Response:
    headers = {"Content-Security-Policy": POLICY, "Cache-Control": "no-cache"}
    return FileResponse(STATIC / "index.html", headers=headers)


async def _refusal(_: Request, error: Exception) -> Response:
    is_missing = isinstance(error, UnknownExperiment | NoSuchFile)
    status = 404 if is_missing else 400 if isinstance(error, InputError) else 409
    return as_json({"error": str(error)}, status)

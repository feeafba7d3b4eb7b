"""The manager's web server: NNI's routes, its page and its tuner's websocket."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterator

import uvicorn
from starlette.requests import Request
from starlette.responses import (
    FileResponse,
    HTMLResponse,
    PlainTextResponse,
    RedirectResponse,
    Response,
)
from starlette.routing import BaseRoute, Mount, Route, Router, WebSocketRoute
from starlette.staticfiles import StaticFiles

from trialyard.core.objective import ASSUMED, Objective
from trialyard.core.server import Guard, server_config
from trialyard.engine.manager.loop import Manager
from trialyard.engine.manager.tuners import SocketTuner
from trialyard.engine.manager.web import page
from trialyard.engine.manager.web.routes import Api
from trialyard.engine.manager.web.tensorboards import Tensorboards

MODEL_VIEWER = "https://netron.app"


class _Server(uvicorn.Server):
    """A uvicorn server that leaves signals alone."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the manager's, whose port stays open while its trials end


class WebServer:
    """Serves one search behind the access rule."""

    def __init__(
        self,
        manager: Manager,
        stop: Callable[[], None],
        prefix: str,
        token: str,
        sockets: list[socket.socket],
    ) -> None:
        self._manager, self._sockets = manager, sockets
        self.dashboard: str | None = None  # its address
        self._tensorboards = Tensorboards(manager.folder, token)
        routes: list[BaseRoute] = [
            *Api(manager, self._tensorboards, stop).routes(),
            Mount("/logs", StaticFiles(directory=manager.folder / "log")),
            Route("/netron{path:path}", _model_viewer),
            Route("/dashboard", self._link_to_dashboard, methods=["GET", "PUT"]),
            Route("/{path:path}", self._page),
        ]
        if isinstance(manager.tuner, SocketTuner):
            routes.append(WebSocketRoute("/tuner", manager.tuner.serve))
        if prefix:
            to_page = Route(
                f"/{prefix}",
                lambda request: RedirectResponse(request.url.replace(path=f"/{prefix}/")),
            )
            routes = [to_page, Mount(f"/{prefix}", routes=routes)]
        app = Guard(Router(routes), token, sockets[0].getsockname()[1])
        has_socket = isinstance(manager.tuner, SocketTuner)
        self._server = _Server(server_config(app, has_websockets=has_socket))

    async def start(self) -> None:
        self._serving = asyncio.create_task(self._server.serve(self._sockets))

    async def stop(self) -> None:
        await self._tensorboards.stop_all()

    async def _link_to_dashboard(self, request: Request) -> Response:
        """Redirect to the search's dashboard, or learn its address.

        A command in the foreground has its own dashboard, and tells us where.
        """
        if request.method == "PUT":
            self.dashboard = (await request.body()).decode()
            return Response()
        if not self.dashboard:
            return PlainTextResponse("Open the dashboard with: trialyard ui", 404)
        return RedirectResponse(self.dashboard)

    async def _page(self, request: Request) -> Response:
        """Serve a file of NNI's page. Any path that is no file gets its index."""
        path, folder = request.path_params["path"], page.static_folder()
        if path.startswith("static/js/") and (
            script := page.scripts().get(path.removeprefix("static/js/"))
        ):
            return Response(script, media_type="text/javascript")
        file = (folder / path.replace("\0", "")).resolve()
        if file.is_relative_to(folder.resolve()) and file.is_file() and path != "index.html":
            return FileResponse(file)
        return HTMLResponse(page.index(Objective.of_config(self._manager.search.config) or ASSUMED))


def _model_viewer(request: Request) -> Response:
    """Pass a request on to Netron, NNI's model viewer.

    The viewer is served from here, so that it may read a trial's model. It learns no token.
    """
    import requests

    path = "/" + request.path_params["path"].lstrip("/")
    try:
        answer = requests.get(MODEL_VIEWER + path, timeout=30)
    except requests.RequestException:
        return PlainTextResponse("The model viewer needs netron.app, which is out of reach.", 502)
    return Response(
        answer.content, answer.status_code, media_type=answer.headers.get("content-type")
    )

"""The manager's web server: NNI's routes, its page and its tuner's websocket."""

import asyncio
import contextlib
import functools
import json
import socket
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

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
        path, folder = request.path_params["path"], static_folder()
        if path.startswith("static/js/") and (
            script := scripts().get(path.removeprefix("static/js/"))
        ):
            return Response(script, media_type="text/javascript")
        file = (folder / path.replace("\0", "")).resolve()
        if file.is_relative_to(folder.resolve()) and file.is_file() and path != "index.html":
            return FileResponse(file)
        return HTMLResponse(index(Objective.of_config(self._manager.search.config) or ASSUMED))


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


# NNI's page, whose minified scripts are repaired in memory. The source maps beside them have the
# original code. `trialyard` in a replacement is the object of page.js.

MAIN, OVERVIEW, DETAIL = "main.0876431c.js", "81.c3f571a1.chunk.js", "616.8c67a119.chunk.js"

_SUBMIT_RERUN = (
    "const e=JSON.parse(JSON.stringify(h));k.forEach((function(t,a){e[a]=t}));let t=!1;"
    'Object.keys(e).map((a=>{if("tag"!==a){if(("number"===typeof h[a]&&"string"===typeof e[a]||'
    '"boolean"===typeof h[a]&&"string"===typeof e[a])&&(e[a]=JSON.parse(e[a])),void 0===r[a])'
    'return;if("choice"===r[a]._type){if(void 0===r[a]._value.find((t=>t===e[a])))return void'
    "(t=!0)}else if(e[a]<r[a]._value[0]||e[a]>r[a]._value[1])return void(t=!0)}})),"
    "!1!==t?(p(!0),E(e)):T(e)"
)

# For each fault: the script, its text, and what replaces each occurrence, in this order.
REPAIRS = {
    "a trial that failed after its final result can be the best": [
        (MAIN, "get sortable(){return ", 'get sortable(){return"SUCCEEDED"===this.status&&'),
    ],
    "a trial that breaks a limit can be the best": [
        (MAIN, "get sortable(){return", "get sortable(){return trialyard.meetsLimits(this)&&"),
    ],
    "the later trial wins a tie": [
        (OVERVIEW, "e.reverse().splice(", "e.sort((a,b)=>b.accuracy-a.accuracy).splice("),
        (MAIN, ".sort((function(e,t){return ", ".sort((function(e,t){return e[n]===t[n]?0:"),
    ],
    "a diverged trial counts as stopped or succeeded": [
        (
            MAIN,
            "get status(){return this.info.status}",
            "get status(){return trialyard.status(this)}",
        ),
        (MAIN, "status:this.info.status", "status:this.status"),
        (MAIN, "e.set(t.info.status,e.get(t.info.status)+1)", "e.set(t.status,e.get(t.status)+1)"),
        (MAIN, '["EARLY_STOPPED",0]', '["EARLY_STOPPED",0],["DIVERGED",0]'),
        (MAIN, '"EARLY_STOPPED"]', '"EARLY_STOPPED","DIVERGED"]'),
        (OVERVIEW, 't.get("FAILED")+a,', 't.get("FAILED")+a+t.get("DIVERGED"),'),
        (OVERVIEW, '"/",i))', '"/",i,t.get("DIVERGED")?`, ${t.get("DIVERGED")} diverged`:""))'),
    ],
    "a resumed trial shows the time of its last run alone": [
        (MAIN, "get duration(){return", "get duration(){return this.info.seconds??"),
        (MAIN, "duration:e,status:", "duration:this.duration,status:"),
    ],
    'a limit that is not set reads "Infinity"': [
        (OVERVIEW, '"number"},z),', '"number"},"Infinity"===z?"none":z),"Infinity"!==z&&'),
        (OVERVIEW, "ref:e,value:P,", 'ref:e,value:"Infinity"===P?"":P,'),
        (OVERVIEW, '"/",i,', 'isFinite(i)?`/${i}`:"",'),
    ],
    "a rerun drops a parameter named tag": [
        (DETAIL, 'for(const t in e)"tag"===t&&delete e[t];', ""),
    ],
    "a rerun's form spoils nested values, and sends the edits of a form that was cancelled": [
        (
            DETAIL,
            "defaultValue:h[e],",
            "key:trialyard.asText(h[e]),defaultValue:trialyard.asText(h[e]),",
        ),
        (
            DETAIL,
            _SUBMIT_RERUN,
            "const e=trialyard.readForm(h,r);if(!e)return d(!0);"
            "trialyard.contains(r,e)?T(e):(p(!0),E(e))",
        ),
    ],
    'a rerun that is refused says "Unknown error."': [
        (DETAIL, "):d(!0)})).catch((()=>{", "):d(!0)})).catch((e=>{trialyard.noteRefusal(e);"),
        (DETAIL, 'subText:"Unknown error."', "subText:trialyard.refusal"),
    ],
    "null in the search space is taken for a nested space, and blanks the page": [
        (MAIN, '"object"===typeof a._value[0]', "a._value.some(trialyard.isNested)"),
        (MAIN, '"object"==typeof e._value[0]', "e._value.some(trialyard.isNested)"),
        (
            MAIN,
            "for(const a of n)this.domain.set(",
            "for(const a of n.map(trialyard.named))this.domain.set(",
        ),
        (MAIN, 'a=e[1];"_name"!==r&&', 'a=e[1];"_name"!==r&&null!==a&&'),
        (MAIN, '"object"===typeof c&&void 0!==c._name', "trialyard.isNested(c)"),
        (MAIN, "typeof s.O.searchSpace[t]._value[0]", "trialyard.typeOf(s.O.searchSpace[t])"),
        (DETAIL, "{key:e.toString(),text:e.toString()}", "{key:String(e),text:String(e)}"),
        (DETAIL, "._value.filter(", "._value.map(trialyard.shown).filter("),
    ],
    "a filter whose value is no number blanks the page": [
        (DETAIL, "a.push(JSON.parse(e))", "a.push(trialyard.typed(e))"),
        (DETAIL, "JSON.parse(e.value", "trialyard.typed(e.value"),
        (DETAIL, "JSON.parse(t.value", "trialyard.typed(t.value"),
        (DETAIL, "JSON.parse(a[1].trim())[", "f(a[1]).map(trialyard.typed)["),
        (DETAIL, "JSON.parse(a[1].trim()),", "trialyard.typed(a[1]),"),
    ],
}


def static_folder() -> Path:
    spec = find_spec("nni_node")
    assert spec
    return Path(str(spec.origin)).with_name("static")


@functools.cache
def scripts() -> dict[str, str]:
    """Return the repaired scripts by their file names."""
    texts: dict[str, str] = {}
    for fault, replacements in REPAIRS.items():
        for name, target, replacement in replacements:
            text = texts.get(name) or (static_folder() / "static/js" / name).read_text("utf-8")
            if target not in text:
                raise RuntimeError(f"trialyard cannot patch that {fault}. It needs nni==3.0.")
            texts[name] = text.replace(target, replacement)
    return texts


def index(objective: Objective) -> str:
    """Return NNI's index page with our script and styles.

    The icon font comes from a CDN, so offline the buttons are blank. Plain symbols stand in.
    """
    icons, helpers = (
        Path(__file__).with_name(n).read_text("utf-8") for n in ("icons.css", "page.js")
    )
    limits = json.dumps([one._asdict() for one in objective.requirements]).replace("<", "\\u003c")
    added = f"<style>{icons}</style><script>{helpers}trialyard.requirements = {limits};</script>"
    return (static_folder() / "index.html").read_text("utf-8").replace("</head>", f"{added}</head>")

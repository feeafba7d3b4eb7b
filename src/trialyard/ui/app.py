"""The dashboard's web application: its one page, that page's files, and its API.

The API's routes are private, and may change with any release.
"""

import codecs
import contextlib
import itertools
import json
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, FastAPI, Query, Request, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import FileResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.background import BackgroundTask

from trialyard import report
from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.listener import Listener
from trialyard.core.server import serve
from trialyard.core.status import Status
from trialyard.results.experiment import Experiment, open_experiment
from trialyard.results.formats import as_csv, finite_or_none, mark_columns
from trialyard.results.provenance import cores_of, read_starts, repeat_command
from trialyard.results.records import TrialRecord
from trialyard.ui import actions
from trialyard.ui.catalog import Catalog, UnknownExperiment
from trialyard.ui.limits import plan_change, plan_resume
from trialyard.ui.view import ExperimentView

STATIC = Path(__file__).with_name("static")
PAGES = ("/", "/compare", "/experiments/{rest:path}")
POLICY = (  # Plotly writes its own styles
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


class _Assets(StaticFiles):
    """Static files that a browser checks each time, so that an upgrade never mixes versions."""

    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers["Cache-Control"] = "no-cache"
        return response


def build_app(catalog: Catalog) -> FastAPI:
    """Build the application for the experiments of a catalog."""
    app = FastAPI(openapi_url=None)
    app.state.catalog = catalog
    app.include_router(router)
    app.add_middleware(GZipMiddleware, minimum_size=20_000, compresslevel=1)
    app.add_exception_handler(TrialyardError, _error_response)
    app.add_exception_handler(OSError, _error_response)
    for path in PAGES:
        app.add_api_route(path, _page, methods=["GET", "HEAD"])
    plotly = find_spec("plotly")  # an import would take longer
    assert plotly
    app.mount("/static", _Assets(directory=STATIC))
    app.mount("/report", _Assets(directory=Path(report.__file__).with_name("assets")))
    app.mount("/plotly", _Assets(directory=Path(str(plotly.origin)).with_name("package_data")))
    return app


def run_dashboard(catalog: Catalog, listener: Listener) -> None:
    """Serve the dashboard until a stop signal."""
    app = build_app(catalog)
    threading.Thread(target=catalog.read_ahead, daemon=True).start()
    serve(app, listener)


async def _page() -> Response:
    headers = {"Content-Security-Policy": POLICY, "Cache-Control": "no-cache"}
    return FileResponse(STATIC / "index.html", headers=headers)


async def _error_response(_: Request, error: Exception) -> Response:
    is_missing = isinstance(error, UnknownExperiment | NoSuchFile)
    status = 404 if is_missing else 400 if isinstance(error, InputError) else 409
    return as_json({"error": str(error)}, status)


# A browser shows these. It saves any other file, and so never runs one.
SHOWN = {
    **{f".{kind}": f"image/{kind}" for kind in ("png", "jpeg", "gif", "webp")},
    ".jpg": "image/jpeg",
    **dict.fromkeys(
        (".stdout", ".stderr", ".log", ".txt", ".json", ".yml", ".yaml", ".error"), "text/plain"
    ),
}
router = APIRouter(prefix="/api/experiments")


async def _catalog(request: Request) -> Catalog:
    catalog: Catalog = request.app.state.catalog
    return catalog


Experiments = Annotated[Catalog, Depends(_catalog)]


def _view(id_: str, catalog: Experiments) -> ExperimentView:
    return catalog.view(id_)


ViewOfPath = Annotated[ExperimentView, Depends(_view)]
Text = Annotated[str, Body(embed=True)]
Offset = Annotated[int, Query(ge=0)]


def as_json(value: Any, status: int = 200) -> Response:
    """Return a JSON response. FastAPI's own encoder takes seconds over thousands of trials."""
    try:
        text = json.dumps(value, allow_nan=False, separators=(",", ":"))
    except ValueError:
        text = json.dumps(finite_or_none(value), separators=(",", ":"))
    return Response(text, status, {"Cache-Control": "no-store"}, "application/json")


def _message(message: str) -> Response:
    return as_json({"message": message})


async def _end_flags(catalog: Experiments, page: str = "", hidden: bool = False) -> dict[str, bool]:
    """Note a page's poll, and tell whether what is read from now on is the search's result."""
    if not (open_pages := catalog.open_pages):
        return {}
    if page:
        open_pages.note_poll(page, hidden)
    return {"endsWithSearch": True, "isFinal": open_pages.search_has_ended}


EndFlags = Annotated[dict[str, bool], Depends(_end_flags)]


@router.get("")
def experiments(catalog: Experiments, end_flags: EndFlags, cursor: str = "") -> Response:
    return as_json(catalog.changes(cursor) | end_flags)


@router.post("")
async def leave(catalog: Experiments, page: str) -> Response:
    if catalog.open_pages:
        catalog.open_pages.note_leaving(page)
    return Response(status_code=204)


@router.get("/{id_}")
def experiment(id_: str, catalog: Experiments, end_flags: EndFlags, cursor: str = "") -> Response:
    return as_json(catalog.view(id_).changes(cursor) | end_flags)


@router.get("/{id_}/nni")
def open_nni(view: ViewOfPath, request: Request) -> Response:
    return RedirectResponse(actions.nni_page_address(view.folder, request.url), 303)


@router.post("/{id_}/curves")
def curves(view: ViewOfPath, skipped: dict[str, int]) -> Response:
    return as_json(view.curves({id_: max(0, count) for id_, count in skipped.items()}))


@router.get("/{id_}/importance")
def importance(view: ViewOfPath) -> Response:
    return as_json(view.importance())


@router.get("/{id_}/trials/{trial}")
def trial_details(view: ViewOfPath, trial: str) -> Response:
    record, experiment = view.trial(trial), view.experiment()
    cores = cores_of(record, read_starts(view.folder))
    command = actions.plain_command(experiment, record) or repeat_command(experiment, record, cores)
    files = files_of(record)
    return as_json(
        {
            "message": view.mask.output(record.message),
            "command": command and view.mask.command(command),
            "files": files,
            "folder": str(record.folder),
            **view.details(record),
        }
    )


@router.get("/{id_}/trials/{trial}/curves")
def trial_curves(view: ViewOfPath, trial: str, skipped: Offset = 0) -> Response:
    return as_json(list(view.metric_curves(trial, skipped).items()))


@router.get("/{id_}/trials/{trial}/log")
def trial_log(view: ViewOfPath, trial: str, name: str, offset: Offset = 0) -> Response:
    log = log_of(view.trial(trial), name, offset)
    return as_json(log | {"text": view.mask.output(log["text"])})


@router.get("/{id_}/trials/{trial}/file")
def trial_file(view: ViewOfPath, trial: str, name: str) -> Response:
    path = file_of(view.trial(trial), name)
    return FileResponse(
        path,
        headers={"Content-Security-Policy": "sandbox", "Cache-Control": "no-store"},
        media_type=SHOWN.get(path.suffix.lower(), "application/octet-stream"),
        filename=path.name.encode(errors="replace").decode(),
        content_disposition_type="inline" if path.suffix.lower() in SHOWN else "attachment",
    )


@router.get("/{id_}/form")
def new_trial_form(view: ViewOfPath, trial: str | None = None) -> Response:
    start = view.trial(trial).parameters if trial else {}
    return as_json(actions.queue_form(view.experiment(), start))


@router.post("/{id_}/csv")
def csv(view: ViewOfPath, ids: list[str]) -> Response:
    experiment = open_experiment(view.folder)
    by_id = {trial.id: trial for trial in experiment.listed()}
    trials = [by_id[id_] for id_ in ids if id_ in by_id]
    text = as_csv(trials, mark_columns(experiment, trials))
    return Response(text.encode(errors="backslashreplace"), media_type="text/csv")


@router.post("/{id_}/report")
def download_report(view: ViewOfPath) -> Response:
    return _download(actions.write_report, view.experiment())


@router.post("/{id_}/model")
def download_model(view: ViewOfPath) -> Response:
    return _download(actions.write_model, view.experiment())


def _download(write: Callable[[Experiment, Path], Path], experiment: Experiment) -> Response:
    folder = Path(tempfile.mkdtemp())
    try:
        file = write(experiment, folder)
    except BaseException:
        shutil.rmtree(folder)
        raise
    return FileResponse(file, filename=file.name, background=BackgroundTask(shutil.rmtree, folder))


@router.post("/{id_}/trials/{trial}/stop")
def stop_trial(view: ViewOfPath, trial: str) -> Response:
    return _message(actions.stop_trial(view.experiment(), view.trial(trial)))


@router.post("/{id_}/queue")
def queue_trial(view: ViewOfPath, texts: dict[str, str]) -> Response:
    return _message(actions.queue_trial(view.experiment(), texts))


@router.delete("/{id_}/queue/{number}")
def withdraw_trial(view: ViewOfPath, number: int) -> Response:
    return _message(actions.withdraw_trial(view.experiment(), number))


@router.post("/{id_}/limits")
def change_limits(
    view: ViewOfPath,
    trials: Text,
    time: Text,
    jobs: Text,
    opened: Annotated[tuple[str, str, str] | None, Body()] = None,
    preview: bool = False,
) -> Response:
    plan = plan_change(experiment := view.experiment(), (trials, time, jobs), opened)
    return as_json(plan.preview()) if preview else _message(actions.change_limits(experiment, plan))


@router.post("/{id_}/space")
def edit_space(
    view: ViewOfPath, space: Text, opened: Annotated[str | None, Body()] = None
) -> Response:
    return _message(actions.edit_space(view.experiment(), space, opened))


@router.post("/{id_}/stop")
def stop(catalog: Experiments, view: ViewOfPath) -> Response:
    _outlive(catalog, view)
    return _message(actions.stop(view.folder))


@router.post("/{id_}/resume")
def resume(
    catalog: Experiments,
    view: ViewOfPath,
    more: Text,
    time: Text,
    jobs: Text,
    preview: bool = False,
) -> Response:
    plan = plan_resume(experiment := view.experiment(), more, time, jobs)
    if preview:
        return as_json(plan.preview())
    _outlive(catalog, view)  # a resume first stops a manager that is still up
    message, process = actions.resume(experiment, plan, bool(view.summary()["queued"]))
    catalog.resumed[view.folder.name] = process
    return _message(message)


def _outlive(catalog: Catalog, view: ExperimentView) -> None:
    """Keep a search's own dashboard up, before a page ends the process that offers it."""
    if catalog.open_pages and view.folder.resolve() == catalog.open_pages.folder.resolve():
        catalog.open_pages.has_stopped_search = True


@router.delete("/{id_}")
def delete(id_: str, catalog: Experiments) -> Response:
    return _message(actions.delete(catalog.find(id_)))


# A page gets a trial's own files, and no others.

MOST_FILES = 500
MOST_LOG_BYTES = 200_000


class NoSuchFile(InputError):
    """A page asked for a file that the trial does not have."""

    pass


def _own_folder(trial: TrialRecord) -> Path | None:
    """Return the trial's folder, if it is safe to read from.

    An imported result has none, and a database may give a path for a trial's id.
    """
    is_plain = "/" not in trial.id and trial.id not in (".", "..")
    return trial.folder.resolve() if is_plain and trial.status is not Status.IMPORTED else None


def file_of(trial: TrialRecord, name: str) -> Path:
    """Return a file of the trial. A link counts only if it stays within the trial's folder."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        if folder := _own_folder(trial):
            path = (folder / name).resolve()
            if path.is_relative_to(folder) and path.is_file():
                return path
    raise NoSuchFile(f"Trial {trial.number} has no file {name!r}.")


def files_of(trial: TrialRecord) -> list[tuple[str, int]]:
    """Return the names and sizes of the trial's files, without hidden ones."""
    return list(itertools.islice(_files(trial), MOST_FILES))


def _files(trial: TrialRecord) -> Iterator[tuple[str, int]]:
    folder = _own_folder(trial)
    for place, folders, names in os.walk(folder) if folder else ():
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(name for name in names if not name.startswith(".")):
            with contextlib.suppress(OSError, NoSuchFile):  # a running trial deletes checkpoints
                relative = os.path.relpath(os.path.join(place, name), folder)
                yield relative, file_of(trial, relative).stat().st_size


def log_of(trial: TrialRecord, name: str, offset: int) -> dict[str, Any]:
    """Return a log's `text` from `start` to `end`. It starts at `offset`, or near its end."""
    try:
        with file_of(trial, name).open("rb") as log:
            size = os.fstat(log.fileno()).st_size
            start = log.seek(max(offset if offset <= size else 0, size - MOST_LOG_BYTES))
            content = log.read(MOST_LOG_BYTES)
    except (NoSuchFile, OSError):
        start, content = 0, b""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    text = decoder.decode(content)
    unfinished, _ = decoder.getstate()  # a character that is half written
    return {"text": text, "start": start, "end": start + len(content) - len(unfinished)}

"""The routes that the pages use. They are private, and may change with any release."""

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Query, Request, Response
from fastapi.responses import FileResponse, RedirectResponse
from starlette.background import BackgroundTask

from trialyard.results.experiment import Experiment, open_experiment
from trialyard.results.formats import as_csv, mark_columns, strict
from trialyard.results.provenance import cores_of, read_starts, repeat_command
from trialyard.ui import actions, commands, manager, trial_files
from trialyard.ui.catalog import Catalog
from trialyard.ui.forms import fields_of
from trialyard.ui.sweeps import plain_command
from trialyard.ui.view import View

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


def _view(id_: str, catalog: Experiments) -> View:
    return catalog.view(id_)


Viewed = Annotated[View, Depends(_view)]
Text = Annotated[str, Body(embed=True)]
Offset = Annotated[int, Query(ge=0)]


def as_json(value: Any, status: int = 200) -> Response:
    """FastAPI's own encoder takes seconds over thousands of trials."""
    try:
        text = json.dumps(value, allow_nan=False, separators=(",", ":"))
    except ValueError:
        text = json.dumps(strict(value), separators=(",", ":"))
    return Response(text, status, {"Cache-Control": "no-store"}, "application/json")


def _said(message: str) -> Response:
    return as_json({"message": message})


async def _ending(catalog: Experiments, page: str = "", hidden: bool = False) -> dict[str, bool]:
    """Note a page's poll, and tell whether what is read from now on is the search's result."""
    if not (audience := catalog.audience):
        return {}
    if page:
        audience.note_poll(page, hidden)
    return {"endsWithSearch": True, "isFinal": audience.search_has_ended}


Ending = Annotated[dict[str, bool], Depends(_ending)]


@router.get("")
def experiments(catalog: Experiments, ending: Ending, cursor: str = "") -> Response:
    return as_json(catalog.changes(cursor) | ending)


@router.post("")
async def leave(catalog: Experiments, page: str) -> Response:
    if catalog.audience:
        catalog.audience.note_leaving(page)
    return Response(status_code=204)


@router.get("/{id_}")
def experiment(id_: str, catalog: Experiments, ending: Ending, cursor: str = "") -> Response:
    return as_json(catalog.view(id_).changes(cursor) | ending)


@router.get("/{id_}/nni")
def open_nni(view: Viewed, request: Request) -> Response:
    return RedirectResponse(manager.page_of(view.folder, request.url), 303)


@router.post("/{id_}/curves")
def curves(view: Viewed, skipped: dict[str, int]) -> Response:
    return as_json(view.curves({id_: max(0, count) for id_, count in skipped.items()}))


@router.get("/{id_}/importance")
def importance(view: Viewed) -> Response:
    return as_json(view.importance())


@router.get("/{id_}/trials/{trial}")
def trial_details(view: Viewed, trial: str) -> Response:
    record, experiment = view.trial(trial), view.experiment()
    cores = cores_of(record, read_starts(view.folder))
    command = plain_command(experiment, record) or repeat_command(experiment, record, cores)
    files = trial_files.files_of(record)
    return as_json(
        {
            "message": view.mask.output(record.message),
            "command": command and view.mask.command(command),
            "files": files,
            "folder": str(record.folder),
        }
    )


@router.get("/{id_}/trials/{trial}/curves")
def trial_curves(view: Viewed, trial: str, skipped: Offset = 0) -> Response:
    return as_json(list(view.metric_curves(trial, skipped).items()))


@router.get("/{id_}/trials/{trial}/log")
def trial_log(view: Viewed, trial: str, name: str, offset: Offset = 0) -> Response:
    log = trial_files.log_of(view.trial(trial), name, offset)
    return as_json(log | {"text": view.mask.output(log["text"])})


@router.get("/{id_}/trials/{trial}/file")
def trial_file(view: Viewed, trial: str, name: str) -> Response:
    path = trial_files.file_of(view.trial(trial), name)
    return FileResponse(
        path,
        headers={"Content-Security-Policy": "sandbox", "Cache-Control": "no-store"},
        media_type=SHOWN.get(path.suffix.lower(), "application/octet-stream"),
        filename=path.name.encode(errors="replace").decode(),
        content_disposition_type="inline" if path.suffix.lower() in SHOWN else "attachment",
    )


@router.get("/{id_}/form")
def new_trial_form(view: Viewed, trial: str | None = None) -> Response:
    start = view.trial(trial).parameters if trial else {}
    space = view.experiment().space
    return as_json(fields_of(view.mask.value(space), view.mask.value(start)))


@router.post("/{id_}/csv")
def csv(view: Viewed, ids: list[str]) -> Response:
    experiment = open_experiment(view.folder)
    by_id = {trial.id: trial for trial in experiment.listed()}
    trials = [by_id[id_] for id_ in ids if id_ in by_id]
    text = as_csv(trials, mark_columns(experiment, trials))
    return Response(text.encode(errors="backslashreplace"), media_type="text/csv")


@router.post("/{id_}/report")
def report(view: Viewed) -> Response:
    return _written(commands.write_report, view.experiment())


@router.post("/{id_}/model")
def model(view: Viewed) -> Response:
    return _written(commands.write_model, view.experiment())


def _written(write: Callable[[Experiment, Path], Path], experiment: Experiment) -> Response:
    folder = Path(tempfile.mkdtemp())
    try:
        file = write(experiment, folder)
    except BaseException:
        shutil.rmtree(folder)
        raise
    return FileResponse(file, filename=file.name, background=BackgroundTask(shutil.rmtree, folder))


@router.post("/{id_}/trials/{trial}/stop")
def stop_trial(view: Viewed, trial: str) -> Response:
    return _said(actions.stop_trial(view.experiment(), view.trial(trial)))


@router.post("/{id_}/queue")
def queue_trial(view: Viewed, texts: dict[str, str]) -> Response:
    return _said(actions.queue_trial(view.experiment(), texts))


@router.post("/{id_}/limits")
def change_limits(view: Viewed, trials: Text, time: Text, jobs: Text) -> Response:
    return _said(actions.change_limits(view.experiment(), trials, time, jobs))


@router.post("/{id_}/space")
def edit_space(view: Viewed, space: Text) -> Response:
    return _said(actions.edit_space(view.experiment(), space))


@router.post("/{id_}/stop")
def stop(view: Viewed) -> Response:
    return _said(actions.stop(view.folder))


@router.post("/{id_}/resume")
def resume(catalog: Experiments, view: Viewed, more: Text, time: Text, jobs: Text) -> Response:
    message, catalog.resumed[view.folder.name] = actions.resume(view.experiment(), more, time, jobs)
    return _said(message)


@router.delete("/{id_}")
def delete(id_: str, catalog: Experiments) -> Response:
    return _said(actions.delete(catalog.find(id_)))

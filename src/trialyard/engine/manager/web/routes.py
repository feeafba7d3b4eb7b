"""NNI's REST routes, which `nnictl`, its `Experiment` and its web UI call."""

import asyncio
import functools
import json
import re
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from trialyard.core.errors import InputError
from trialyard.core.files import STDERR, STDOUT
from trialyard.core.masking import Mask, masked_config
from trialyard.core.space import Numeric, as_in_space, distributions_of, is_alike
from trialyard.engine.config import JOBS, TIME, TRIALS
from trialyard.engine.manager.loop import Manager
from trialyard.engine.manager.web import jobs
from trialyard.engine.manager.web.tensorboards import Tensorboards

NNI_VERSION = "3.0.0"
UPDATES = {
    "MAX_TRIAL_NUM": TRIALS,
    "MAX_EXEC_DURATION": TIME,
    "TRIAL_CONCURRENCY": JOBS,
    "SEARCH_SPACE": "searchSpace",
}
LOGS = {"stdout": STDOUT, "stderr": STDERR, "trial.log": "trial.log"}

Handler = Callable[[Request], Awaitable[Any]]


class Api:
    """The handlers of the routes under `/api/v1/nni`."""

    def __init__(
        self, manager: Manager, tensorboards: Tensorboards, stop: Callable[[], None]
    ) -> None:
        self._manager, self._search, self._read = manager, manager.search, manager.store.read
        self._tensorboards, self._stop = tensorboards, stop

    def routes(self) -> list[Route]:
        read, boards = self._read, self._tensorboards
        handlers: dict[str, Handler] = {
            "GET /version": _returning(lambda _: PlainTextResponse(NNI_VERSION)),
            "GET /check-status": lambda _: self._manager.status(),
            "GET /experiment": _returning(self._profile),
            "PUT /experiment": self._update,
            "DELETE /experiment": _returning(lambda _: self._stop()),
            "POST /experiment/import-data": self._import,
            "GET /experiment/imported-data": lambda _: read(jobs.imported),
            "GET /experiment-metadata": self._own_entry,
            "GET /experiments-info": lambda _: asyncio.to_thread(_all_experiments),
            "GET /job-statistics": lambda _: read(jobs.statistics),
            "GET /trial-jobs": self._jobs,
            "POST /trial-jobs": self._add,
            "GET /trial-jobs/{id}": self._job,
            "DELETE /trial-jobs/{id}": self._cancel,
            "GET /metric-data": self._metrics,
            "GET /metric-data/{id}": self._metrics,
            "GET /metric-data-range/{first:int}/{last:int}": lambda request: read(
                functools.partial(jobs.metrics_in_range, **request.path_params)
            ),
            "GET /metric-data-latest": lambda _: read(jobs.latest_metrics),
            "GET /trial-file/{path:path}": self._file,
            "GET /export-data": lambda _: read(jobs.results),
            "POST /tensorboard": self._start_tensorboard,
            "GET /tensorboard/{id}": _returning(
                lambda request: boards.task(request.path_params["id"])
            ),
            "PUT /tensorboard/{id}": self._refresh_tensorboard,
            "DELETE /tensorboard/{id}": lambda request: boards.stop(request.path_params["id"]),
            "GET /tensorboard-tasks": _returning(lambda _: list(boards.tasks.values())),
            "DELETE /tensorboard-tasks": lambda _: boards.stop_all(),
            # These two are ours, and private.
            "PUT /limits": self._update_limits,
            "DELETE /queue/{number:int}": lambda request: self._change(
                self._search.withdraw_trial, request.path_params["number"]
            ),
        }
        return [
            Route(f"/api/v1/nni{path}{slash}", _answering(handler), methods=[method])
            for (method, path), handler in ((key.split(), one) for key, one in handlers.items())
            for slash in ("", "/")
        ]

    def _profile(self, request: Request) -> dict[str, Any]:
        """Return the search's settings and times.

        The page shows no secret. `nnictl` and scripts get all but the machines' logins.
        """
        is_page = "sec-fetch-mode" in request.headers or "referer" in request.headers
        profile = self._manager.profile
        config, service = profile["params"], profile["params"].get("trainingService")
        if is_page:
            config = masked_config(config)
        elif isinstance(service, dict) and "machineList" in service:
            machines = masked_config({"machineList": service["machineList"]})
            config = config | {"trainingService": service | machines}
        return profile | {"params": config}

    async def _own_entry(self, _: Request) -> Any:
        entries = await asyncio.to_thread(_all_experiments)
        return next((one for one in entries if one.get("id") == self._manager.folder.name), None)

    async def _jobs(self, request: Request) -> Any:
        status = request.query_params.get("status")
        return [job for job in await self._read(jobs.jobs) if status in (None, job["status"])]

    async def _job(self, request: Request) -> Any:
        found = await self._read(functools.partial(jobs.jobs, trial_id=request.path_params["id"]))
        return next(iter(found), None)

    async def _metrics(self, request: Request) -> Any:
        trial_id, kind = request.path_params.get("id"), request.query_params.get("type")
        return await self._read(functools.partial(jobs.metrics, trial_id=trial_id, kind=kind))

    async def _file(self, request: Request) -> Response:
        trial_id, _, name = request.path_params["path"].partition("/")
        if re.fullmatch(r"\w+", trial_id) and "\0" not in name:
            folder = (await self._manager.backend.files_of(trial_id)).resolve()
            file = (folder / LOGS.get(name, name)).resolve()
            if file.is_relative_to(folder) and file.is_file():
                if name not in LOGS:
                    return FileResponse(file, media_type="application/octet-stream")
                content = await asyncio.to_thread(file.read_bytes)
                return PlainTextResponse(content or f"{name} is empty.")
        return _json({"error": "This trial has no such file."}, 404)

    async def _change(self, event: Callable[..., Any], *arguments: Any) -> Any:
        """Answer only once the change is stored."""
        if self._manager.only_views:
            raise InputError("This experiment is only being viewed; resume it to change it.")
        result = self._manager.apply(event, *arguments)
        await self._manager.store.commit()
        return result

    async def _update(self, request: Request) -> None:
        from trialyard.engine.config.algorithms import check_edited_space
        from trialyard.engine.config.files import Findings
        from trialyard.engine.config.loading import check_update

        if not (key := UPDATES.get(request.query_params.get("update_type", ""))):
            raise InputError(f"update_type must be one of {', '.join(UPDATES)}")
        value, config = (await request.json())["params"].get(key), self._search.config
        if key != "searchSpace":
            check_update(key, value)
        else:
            if _is_from_browser(request):
                value = restored(Mask(config).revealed(value), [config.get(key)], None)
            await asyncio.to_thread(check_edited_space, value, config, Findings("the new space"))
        await self._change(self._search.update, key, value)

    async def _update_limits(self, request: Request) -> None:
        """Change several limits in one step, so that a refusal of one leaves all as they were."""
        from trialyard.engine.config.loading import check_update

        given = await request.json()
        changes = {key: given[key] for key in (TRIALS, TIME, JOBS) if key in given}
        for key, value in changes.items():
            check_update(key, value)
        await self._change(self._search.update_all, changes, "is_resume" in request.query_params)

    async def _import(self, request: Request) -> None:
        await self._change(self._search.import_results, await request.json())

    async def _add(self, request: Request) -> Any:
        trials = await self._read(jobs.jobs) if _is_from_browser(request) else []
        originals = [json.loads(job["hyperParameters"][0]).get("parameters") for job in trials]
        parameters = restored(
            await request.json(), originals, self._search.config.get("searchSpace")
        )
        make_room = bool(request.query_params.get("make_room"))
        return {"sequenceId": await self._change(self._search.add_trial, parameters, make_room)}

    async def _cancel(self, request: Request) -> None:
        trial_id = request.path_params["id"]
        await self._change(self._search.cancel_trial, trial_id)
        await self._manager.run_ended(trial_id)

    async def _start_tensorboard(self, request: Request) -> Any:
        ids = dict.fromkeys(str((await request.json()).get("trials")).split(","))
        numbers = await self._read(jobs.numbers)
        if not ids.keys() <= numbers.keys():
            return _json({"error": "Select trials of this experiment to show in TensorBoard."}, 400)
        files_of = self._manager.backend.files_of
        return self._tensorboards.start({id_: (numbers[id_], await files_of(id_)) for id_ in ids})

    async def _refresh_tensorboard(self, request: Request) -> Any:
        task = self._tensorboards.task(request.path_params["id"])
        for trial_id in task["trialJobIdList"]:
            await self._manager.backend.files_of(trial_id)
        return task


def _all_experiments() -> list[dict[str, Any]]:
    """Return NNI's list of experiments, in which those whose managers have died are stopped."""
    from nni.tools.nnictl import nnictl_utils

    nnictl_utils.update_experiment()
    return list(nnictl_utils.Experiments().get_all_experiments().values())


def _is_from_browser(request: Request) -> bool:
    return "origin" in request.headers


def _json(value: Any, status: int = 200) -> Response:
    return Response(
        "" if value is None else json.dumps(value), status, media_type="application/json"
    )


def _returning(function: Callable[[Request], Any]) -> Handler:
    async def handler(request: Request) -> Any:
        return function(request)

    return handler


def _answering(handler: Handler) -> Handler:
    """Wrap a handler so that it answers with JSON.

    NNI's clients expect any refusal as status 500, with its reason under `error`.
    """

    async def endpoint(request: Request) -> Response:
        try:
            answer = await handler(request)
        except Exception as error:
            return _json({"error": str(error) or repr(error)}, 500)
        return answer if isinstance(answer, Response) else _json(answer)

    return endpoint


def restored(value: Any, originals: list[Any], space: Any) -> Any:
    """Return `value` with the types and digits that a browser has lost.

    The web UI does not say which trial it reruns, so that is the last one most like it.
    """
    if not isinstance(value, dict):
        return value

    def likeness(other: dict[str, Any]) -> int:
        return sum(key in other and is_alike(item, other[key]) for key, item in value.items())

    candidates = [one for one in reversed(originals) if isinstance(one, dict)]
    original = max(candidates, key=likeness, default={})
    point = as_in_space(space, value)
    for (*groups, name), distribution in distributions_of(space, point):
        holder = point
        for group in groups:
            holder = holder[group]
        is_fractional = isinstance(distribution, Numeric) and not distribution.is_whole
        if is_fractional and type(holder[name]) is int:
            holder[name] = float(holder[name])
    return _as_in_original(point, original)


def _as_in_original(value: Any, original: Any) -> Any:
    if is_alike(value, original):
        return original
    if isinstance(value, dict) and isinstance(original, dict):
        return {key: _as_in_original(item, original.get(key)) for key, item in value.items()}
    if isinstance(value, list) and isinstance(original, list):
        unused, items = list(original), []
        for item in value:
            place = next((i for i, other in enumerate(unused) if is_alike(item, other)), None)
            items.append(item if place is None else unused.pop(place))
        return items
    return value

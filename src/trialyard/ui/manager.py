"""Asks an experiment's manager to act. It answers once the change is stored."""

import json
from pathlib import Path
from typing import Any

from starlette.datastructures import URL

from trialyard.core.errors import InputError, TrialyardError
from trialyard.engine.config import TIME, TRIALS
from trialyard.results.folders import live_managers

_UPDATES = {
    TRIALS: "MAX_TRIAL_NUM",
    TIME: "MAX_EXEC_DURATION",
    "trialConcurrency": "TRIAL_CONCURRENCY",
    "searchSpace": "SEARCH_SPACE",
}


def ask(folder: Path, method: str, api: str, body: Any = None) -> Any:
    """The port comes from the running process, since a listed one may now be another's."""
    import requests  # late, since a browser waits for the server's start

    from trialyard.engine.nni_fixes.access import request_manager

    manager = live_managers().get(folder.resolve())
    if not manager or manager.only_views:
        raise InputError("The search is not running; resume it first.")
    prefix = f"/{manager.url_prefix}" if manager.url_prefix else ""
    url = f"http://127.0.0.1:{manager.port}{prefix}/api/v1/nni/{api}"
    data = None if body is None else json.dumps(body)
    try:
        headers = {"Content-Type": "application/json"}
        response = request_manager(method, url, data=data, headers=headers)
        answer = response.json() if response.content else None
    except requests.RequestException:
        raise TrialyardError("The search's manager does not answer.") from None
    if not response.ok:
        raise InputError(str((answer or {}).get("error") or response.reason))
    return answer


def page_of(folder: Path, asked: URL) -> str:
    """The address of NNI's web UI, on the host by which the browser has `asked` for it."""
    from trialyard.engine.nni_fixes.access import with_token

    if not (manager := live_managers().get(folder.resolve())):
        raise InputError("NNI's web UI is up only while the search has a manager.")
    path = f"/{manager.url_prefix}/" if manager.url_prefix else "/"
    return with_token(str(asked.replace(port=manager.port, path=path, query="")))


def update(folder: Path, key: str, value: Any) -> None:
    """None lifts a limit."""
    params = {} if value is None else {key: value}
    ask(folder, "PUT", f"experiment?update_type={_UPDATES[key]}", {"params": params})

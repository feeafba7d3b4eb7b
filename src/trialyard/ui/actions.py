"""What a page can do to an experiment. Each action returns a sentence that says what happened.

A running search is changed through its manager, which answers once the change is stored. The rest
runs trialyard's own commands, so that the dashboard gives what they give and loads no model.
"""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psutil
from starlette.datastructures import URL

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.masking import Mask
from trialyard.core.status import SearchStatus
from trialyard.core.text import printable
from trialyard.engine.config import TIME, TRIALS
from trialyard.engine.runner.limits import as_settings
from trialyard.models.bundles.folder import find_exported
from trialyard.results.experiment import Experiment
from trialyard.results.folders import (
    Activity,
    KnownExperiment,
    activity_of,
    live_managers,
    read_last_status,
    refuse_in_use,
)
from trialyard.results.inventory import check_removable, remove
from trialyard.results.provenance import is_rerun
from trialyard.results.records import TrialRecord, log_tail
from trialyard.sweep.search import StoredSweep
from trialyard.trial import DEADLINE_VARIABLE
from trialyard.ui.forms import fields_of, parameters_from
from trialyard.ui.limits import Plan
from trialyard.ui.spaces import edited_space

PATIENCE_SECONDS = 120
RESUME_LOG = Path("log", "resume.log")


def stop_trial(experiment: Experiment, trial: TrialRecord) -> str:
    """Stop a running trial."""
    if trial.status.has_ended:
        raise InputError(f"Trial {trial.number} has already ended.")
    ask_manager(experiment.folder, "DELETE", f"trial-jobs/{quote(trial.id, safe='')}")
    return f"Stopped trial {trial.number}."


def queue_form(experiment: Experiment, start: dict[str, Any]) -> dict[str, Any]:
    """Return the `fields` of the form that queues a trial, and the names of `start` it lacks."""
    mask, space = Mask(experiment.config), experiment.space
    start = {_batch_name(experiment): start} if start and _batch_name(experiment) else start
    fields = fields_of(mask.value(space), mask.value(start))
    return {"fields": fields, "dropped": [printable(name) for name in start if name not in space]}


def queue_trial(experiment: Experiment, texts: dict[str, str]) -> str:
    """Add a trial with the parameters of a form. The trial limit rises if it has no room."""
    _refuse_other_trials(experiment)
    mask = Mask(experiment.config)
    point = mask.revealed(parameters_from(texts, mask.value(experiment.space)))
    parameters = point.get(_batch_name(experiment), point)
    answer = ask_manager(experiment.folder, "POST", "trial-jobs?make_room=1", parameters)
    limit = ask_manager(experiment.folder, "GET", "experiment")["params"].get(TRIALS)
    raised = limit != experiment.config.get(TRIALS)
    room = f", and raised the trial limit to {limit:,} for it" if raised else ""
    unused = [
        f"It has no {name}, whose condition is not met." for name in texts if name not in point
    ]
    return " ".join([f"Queued trial {answer['sequenceId']}{room}.", *unused])


def _batch_name(experiment: Experiment) -> Any:
    """Return the name under which NNI's Batch tuner lists whole points, if it is the tuner."""
    is_batch = str((experiment.config.get("tuner") or {}).get("name")).lower() == "batch"
    return next(iter(experiment.space), None) if is_batch else None


def withdraw_trial(experiment: Experiment, number: int) -> str:
    """Take a trial out of the queue."""
    ask_manager(experiment.folder, "DELETE", f"queue/{number}")
    return f"Withdrew trial {number}."


def change_limits(experiment: Experiment, plan: Plan) -> str:
    """Change the limits, if the manager takes all of them."""
    _refuse_unchangeable(experiment)
    if TIME in plan.changes:
        _refuse_planned(experiment.folder)
    ask_manager(experiment.folder, "PUT", "limits", as_settings(plan.changes))
    return " ".join(plan.sentences()) or "Nothing changed."


def edit_space(experiment: Experiment, text: str, opened: str | None) -> str:
    """Replace the search space with one in JSON, if the tuner and the trials can take it."""
    _refuse_other_trials(experiment)
    space, warnings = edited_space(experiment, text, opened)
    body = {"params": {"searchSpace": space}}
    ask_manager(experiment.folder, "PUT", "experiment?update_type=SEARCH_SPACE", body)
    return " ".join(["New trials come from the new space.", *warnings])


def stop(folder: Path) -> str:
    """Stop the search, as `nnictl stop` does."""
    if not (found := live_managers().get(folder.resolve())):
        refuse_in_use(folder)  # it has no manager, or is on another machine
        raise InputError("The search is not running.")
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(found.pid).terminate()
    deadline = time.monotonic() + PATIENCE_SECONDS
    while activity_of(folder) is not Activity.IDLE:
        if time.monotonic() > deadline:
            raise TrialyardError("The search was told to stop, but is still running.")
        time.sleep(0.1)
    return "Stopped the search. Its results are kept."


def resume(
    experiment: Experiment, plan: Plan, has_queued: bool
) -> tuple[str, subprocess.Popen[bytes]]:
    """Resume the search. Also return the `trialyard resume`, which outlives the dashboard."""
    folder, has_more = experiment.folder, has_queued or plan.changes.keys() & {TRIALS, TIME}
    if experiment.has_reached_a_limit() and not has_more:
        raise InputError("The search has reached its limit, so give more trials or more time.")
    if found := live_managers().get(folder.resolve()):  # as `nnictl` leaves it after the end
        last = read_last_status(folder)
        if last is SearchStatus.RUNNING and not found.only_views:
            raise InputError("The search is running; change its limits instead.")
        _refuse_nas(experiment)
        stop(folder)
    process = _resume(folder, plan.flags)
    notes = re.findall(r"(?m)^note: (?!this search has reached)(.*)", log_tail(folder / RESUME_LOG))
    said = ["Resumed the search.", *plan.sentences(), *(f"Note: {note}." for note in notes)]
    return " ".join(said), process


def _resume(folder: Path, flags: list[str]) -> subprocess.Popen[bytes]:
    """Start `trialyard resume`, and return once the search runs with its new limits stored."""
    log = folder / RESUME_LOG
    log.parent.mkdir(exist_ok=True)
    with log.open("wb") as output:
        options = {"stdout": output, "stderr": output, "start_new_session": True}
        process = _start_command("resume", folder, *flags, **options)
    threading.Thread(target=process.wait, daemon=True).start()
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.returncode is None and time.monotonic() < deadline:
        with contextlib.suppress(TrialyardError):
            if ask_manager(folder, "GET", "check-status")["status"] != "INITIALIZED":
                return process
        time.sleep(0.2)
    if process.returncode != 0:
        raise _command_error(log_tail(log))
    return process


def delete(known: KnownExperiment) -> str:
    """Delete an experiment."""
    remove([one.folder for one in check_removable([known])])
    left = " from the list; its folder holds something else" if known.folder.exists() else ""
    return f"Deleted {known.name or known.folder.name}{left}."


def _refuse_nas(experiment: Experiment) -> None:
    if experiment.config.get("experimentType") == "nas":
        raise InputError("An architecture search takes its settings from its script.")


def _refuse_unchangeable(experiment: Experiment) -> None:
    _refuse_nas(experiment)
    if read_last_status(experiment.folder) is SearchStatus.ERROR:
        raise InputError("The search has failed; resume it first.")


def _refuse_other_trials(experiment: Experiment) -> None:
    _refuse_unchangeable(experiment)
    if is_rerun(experiment):
        raise InputError("A rerun repeats the trials of its search, and takes no others.")


def _refuse_planned(folder: Path) -> None:
    """Refuse a new time limit for `tune`, whose trials fit their work to the first one."""
    with contextlib.suppress(psutil.Error):
        found = live_managers().get(folder.resolve())
        if found and DEADLINE_VARIABLE in psutil.Process(found.pid).environ():
            advice = "stop it, and run its command again with --resume and another --budget"
            raise InputError(f"`tune` has planned this search for its budget; {advice}.")


def plain_command(experiment: Experiment, trial: TrialRecord) -> str | None:
    """Return a sweep's own command with the trial's values, as `sweep` prints the best's."""
    sweep = StoredSweep.of(experiment)
    if not sweep or trial.sent is None or sweep.command.missing_in(trial.parameters):
        return None
    steps = [f"cd {shlex.quote(experiment.trial_setting('trialCodeDirectory') or '.')}"]
    if sweep.repeat_folder:
        steps.append(f"mkdir -p {shlex.quote(str(sweep.repeat_folder))}")
    return " && \\\n".join([*steps, sweep.line_of(trial)])


def ask_manager(folder: Path, method: str, api: str, body: Any = None) -> Any:
    """Send a request to the experiment's manager, and return its answer.

    The port comes from the running process, since a listed one may now be another's.
    """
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


def nni_page_address(folder: Path, asked: URL) -> str:
    """Return the address of NNI's web UI, on the host that the browser has `asked` for."""
    from trialyard.engine.nni_fixes.access import with_token

    if not (manager := live_managers().get(folder.resolve())):
        raise InputError("NNI's web UI is up only while the search has a manager.")
    path = f"/{manager.url_prefix}/" if manager.url_prefix else "/"
    return with_token(str(asked.replace(port=manager.port, path=path, query="")))


_MAIN = "import sys; from trialyard.cli import main; sys.argv[0] = 'trialyard'; main()"


def _start_command(*arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    # The search that started this dashboard may have a deadline, which is no other search's.
    env = {name: value for name, value in os.environ.items() if name != DEADLINE_VARIABLE}
    command = [sys.executable, "-P", "-c", _MAIN, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=env, **options)


def _command_error(output: str) -> TrialyardError:
    """Return the error that a command printed before it failed."""
    _, found, message = f"\n{output}".rpartition("\nerror: ")
    return TrialyardError((message if found else output).strip() or "The command failed.")


def _run_command(*arguments: object) -> None:
    process = _start_command(*arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    _, errors = process.communicate()
    if process.returncode:
        raise _command_error(errors.decode(errors="replace"))


def write_report(experiment: Experiment, folder: Path) -> Path:
    """Write the experiment's report into the folder, and return its path."""
    _run_command("report", experiment.folder, "-o", folder / "report.html")
    return folder / "report.html"


def write_model(experiment: Experiment, folder: Path) -> Path:
    """Write a ZIP file of the bundle that `tune` made of the search, or of the best trial's."""
    tuned = find_exported(experiment.id, experiment.config)
    with tempfile.TemporaryDirectory() as work:
        _run_command(
            "export", tuned.folder if tuned else experiment.folder, "-o", Path(work, "model")
        )
        return Path(shutil.make_archive(str(folder / "model"), "zip", work, "model"))

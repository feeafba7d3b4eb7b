"""A search that was cut off before its model was written, and whether to go on with it."""

import contextlib
import json
import os
import shlex
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel, ValidationError

from trialyard.core.errors import InputError
from trialyard.core.files import DATABASE, atomic_write
from trialyard.core.text import printable, say
from trialyard.engine.config.cluster import Cluster
from trialyard.results.experiment import Experiment, open_experiment
from trialyard.results.folders import is_searching, refuse_in_use
from trialyard.tune.budget import Budget
from trialyard.tune.task import Request

RECORD = ".search.json"  # in the search's working folder
VERSION = 1
STOP_SECONDS = 15  # for the manager of a killed command to notice, and to stop its trials


class Record(BaseModel):
    version: int = VERSION
    experiment: Path
    request: dict[str, Any]  # what must be the same to go on
    started: float  # of the budget; moved on by the time for which the search lay still
    directory: str
    arguments: list[str]


@dataclass(frozen=True)
class Unfinished:
    record: Record
    experiment: Experiment

    @property
    def command(self) -> str:
        """The one that goes on with it."""
        directory = self.record.directory
        go_there = "" if directory == os.getcwd() else f"cd {shlex.quote(directory)} && "
        return printable(go_there + shlex.join(["trialyard", *self.record.arguments, "--resume"]))

    def rest_of(self, budget: Budget) -> Budget:
        last_active = (self.experiment.folder / DATABASE).stat().st_mtime
        return replace(budget, started=budget.started - max(0, last_active - self.record.started))


def write_record(request: Request, cluster: Cluster | None, experiment: Path) -> None:
    """`request.folder` is the working folder."""
    record = Record(
        experiment=experiment,
        request=_essence(request, cluster),
        started=request.budget.started,
        directory=os.getcwd(),
        arguments=[word for word in sys.argv[1:] if word not in ("--force", "--resume")],
    )
    fields = record.model_dump() | {"experiment": str(experiment)}
    with atomic_write(request.folder / RECORD) as file:
        file.write(json.dumps(fields).encode())  # pydantic refuses a file name that is not UTF-8


def read_unfinished(work: Path) -> Unfinished | None:
    """None if there is nothing to go on with: no search began, or its experiment is gone."""
    try:
        fields = json.loads((work / RECORD).read_bytes())
    except (OSError, ValueError):
        return None
    if fields.get("version", VERSION) > VERSION:
        raise InputError(f"a newer trialyard began the search in {work}; upgrade, or remove it")
    with contextlib.suppress(InputError, ValidationError):
        record = Record.model_validate(fields)
        return Unfinished(record, open_experiment(record.experiment))
    return None


def search_to_resume(
    request: Request, cluster: Cluster | None, *, resume: bool, force: bool
) -> Unfinished | None:
    """Settle what becomes of an unfinished search: by the flags, or else by asking."""
    work = request.folder
    if not (found := read_unfinished(work)):
        return None
    patience = time.monotonic() + STOP_SECONDS
    while is_searching(found.experiment.folder) and time.monotonic() < patience:
        time.sleep(0.1)
    refuse_in_use(found.experiment.folder)
    found = replace(found, experiment=open_experiment(found.experiment.folder))

    is_same = _given(found.record.request) == _given(_essence(request, cluster))
    counts = found.experiment.status_counts() or "no trials"
    state = f"{work.parent} holds an unfinished search ({counts})"
    if is_same and (resume or _confirm(f"{state}. Go on with it?")):
        return found
    if force and not resume:
        say(f"note: {state}, experiment {found.experiment.id}; --force starts a new one")
        return None
    raise InputError(
        f"{state}{'' if is_same else ' on other data or flags'}. "
        f"Pass --force to start anew, or go on with:\n  {found.command}"
    )


def _confirm(question: str) -> bool:
    is_attended = all(map(os.isatty, (0, 1, 2)))
    return is_attended and typer.confirm(printable(question), default=True)


def _essence(request: Request, cluster: Cluster | None) -> dict[str, Any]:
    test = request.options.test
    fields = {
        "data": _real_path(request.data),
        "options": asdict(request.options) | {"test": test and _real_path(test)},
        "images": asdict(request.images),
        "cluster": cluster and cluster.flags(),
    }
    return json.loads(json.dumps(fields))  # with lists for tuples, as it is read back


def _given(fields: Any) -> Any:
    """Without the flags that were not given, which an earlier release may not have had."""
    if not isinstance(fields, dict):
        return fields
    return {name: _given(value) for name, value in fields.items() if value not in (None, [])}


def _real_path(typed: str) -> str:
    return os.path.realpath(os.path.expanduser(typed))

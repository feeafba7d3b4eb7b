"""Manage the output folder: publish a finished search, or go on with an unfinished one.

A search works in a hidden folder, whose files replace the output's only once they are whole.
"""

import contextlib
import json
import os
import shlex
import sqlite3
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
from trialyard.models.bundles.folder import Exported, replace_bundle
from trialyard.models.bundles.manifest import read_manifest
from trialyard.report.page import write_report
from trialyard.results.experiment import Experiment, open_experiment
from trialyard.results.folders import is_searching, refuse_in_use
from trialyard.tune.task import CONFIG, LEFT_OUT, PREPARED, SPACE, Budget, Request

WORK = ".trialyard-search"
REPORT = "report.html"
OWN_NAMES = (CONFIG, SPACE, PREPARED, REPORT)


def publish(folder: Path, experiment: Experiment | None) -> None:
    """Add the report to the work, and move both into `folder`, where later trials then run."""
    work = folder / WORK
    if experiment:
        experiment = relocated(experiment, folder)
        bundle = Exported(folder.resolve(), work, read_manifest(work, verify=False))
        write_report(experiment, work / REPORT, bundle)
    try:
        replace_bundle(folder, work, obsolete=(*OWN_NAMES, LEFT_OUT))
    finally:
        if experiment and not work.exists():
            store_config(experiment)


def relocated(experiment: Experiment, folder: Path) -> Experiment:
    """Put `folder` into every path of an experiment's config that lay where its trials ran."""
    old = experiment.config["trialCodeDirectory"]

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        if isinstance(value, str) and Path(value).is_relative_to(old):
            return str(folder.resolve() / Path(value).relative_to(old))
        return value

    return replace(experiment, config=moved(experiment.config))


def store_config(experiment: Experiment) -> None:
    """Write an experiment's config to its database, from where a resume reads it."""
    update = """update ExperimentProfile set params = ?
                where revision = (select max(revision) from ExperimentProfile)"""
    try:
        connection = sqlite3.connect(experiment.folder / DATABASE)
        with contextlib.closing(connection), connection:
            connection.execute(update, [json.dumps(experiment.config)])
    except sqlite3.Error as error:
        say(f"warning: {experiment.id} cannot be resumed; writing its database failed: {error}")


# A search that was cut off before its model was written, and whether to go on with it.

RECORD = ".search.json"  # in the search's working folder
VERSION = 1
STOP_SECONDS = 15  # for the manager of a killed command to notice, and to stop its trials


class Record(BaseModel):
    """What a search stores in its working folder, so that it can be resumed."""

    version: int = VERSION
    experiment: Path
    request: dict[str, Any]  # what must be the same to go on
    started: float  # of the budget; moved on by the time for which the search lay still
    directory: str
    arguments: list[str]


@dataclass(frozen=True)
class Unfinished:
    """A search that was cut off before its model was written."""

    record: Record
    experiment: Experiment

    @property
    def command(self) -> str:
        """The command that goes on with it."""
        directory = self.record.directory
        go_there = "" if directory == os.getcwd() else f"cd {shlex.quote(directory)} && "
        return printable(go_there + shlex.join(["trialyard", *self.record.arguments, "--resume"]))

    def rest_of(self, budget: Budget) -> Budget:
        last_active = (self.experiment.folder / DATABASE).stat().st_mtime
        return replace(budget, started=budget.started - max(0, last_active - self.record.started))


def write_record(request: Request, cluster: Cluster | None, experiment: Path) -> None:
    """Record a search in `request.folder`, which is the working folder."""
    record = Record(
        experiment=experiment,
        request=_request_identity(request, cluster),
        started=request.budget.started,
        directory=os.getcwd(),
        arguments=[word for word in sys.argv[1:] if word not in ("--force", "--resume")],
    )
    fields = record.model_dump() | {"experiment": str(experiment)}
    with atomic_write(request.folder / RECORD) as file:
        file.write(json.dumps(fields).encode())  # pydantic refuses a file name that is not UTF-8


def read_unfinished(work: Path) -> Unfinished | None:
    """Read the unfinished search in `work`.

    Return None if none began, or its experiment is gone.
    """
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

    is_same = _given(found.record.request) == _given(_request_identity(request, cluster))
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


def _request_identity(request: Request, cluster: Cluster | None) -> dict[str, Any]:
    test, options = request.options.test, asdict(request.options)
    options["spelling"] = options.pop("dialect")  # its name in the stored record
    fields = {
        "data": _real_path(request.data),
        "options": options | {"test": test and _real_path(test)},
        "images": asdict(request.images),
        "cluster": cluster and cluster.flags(),
    }
    return json.loads(json.dumps(fields))  # with lists for tuples, as it is read back


def _given(fields: Any) -> Any:
    """Leave out the flags that were not given, which an earlier release may not have had."""
    if not isinstance(fields, dict):
        return fields
    return {name: _given(value) for name, value in fields.items() if value not in (None, [])}


def _real_path(typed: str) -> str:
    return os.path.realpath(os.path.expanduser(typed))

"""A search works in a hidden folder, whose files replace the output's only once they are whole."""

import contextlib
import json
import sqlite3
from dataclasses import replace
from pathlib import Path
from typing import Any

from trialyard.bundles.replacement import replace_bundle
from trialyard.core.layout import DATABASE
from trialyard.report.page import write_report
from trialyard.results.experiment import Experiment
from trialyard.text import say
from trialyard.tune.search import CONFIG, PREPARED, SPACE

WORK = ".trialyard-search"
REPORT = "report.html"
OWN_NAMES = (CONFIG, SPACE, PREPARED, REPORT)
CODE = "trialCodeDirectory"


def publish(folder: Path, experiment: Experiment | None) -> None:
    """Add the report to the work, and move both into `folder`, where later trials then run."""
    work = folder / WORK
    if experiment:
        experiment = replace(experiment, config=_running_in(folder, experiment.config))
        write_report(experiment, work / REPORT)
    try:
        replace_bundle(folder, work, obsolete=OWN_NAMES)
    finally:
        if experiment and not work.exists():
            _store_config(experiment)


def paths_in(folder: Path) -> dict[str, Any]:
    """The settings that tie a stored config to the folder with the search's files."""
    return {CODE: str(folder.resolve()), "searchSpaceFile": str(folder.resolve() / SPACE)}


def _running_in(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    paths = paths_in(folder)
    return config | paths | {"trainingService": config["trainingService"] | {CODE: paths[CODE]}}


def _store_config(experiment: Experiment) -> None:
    """NNI resumes with the config in its database."""
    update = """update ExperimentProfile set params = ?
                where revision = (select max(revision) from ExperimentProfile)"""
    try:
        connection = sqlite3.connect(experiment.folder / DATABASE)
        with contextlib.closing(connection), connection:
            connection.execute(update, [json.dumps(experiment.config)])
    except sqlite3.Error as error:
        say(f"warning: {experiment.id} cannot be resumed; writing its database failed: {error}")

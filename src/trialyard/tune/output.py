"""A search works in a hidden folder, whose files replace the output's only once they are whole."""

import contextlib
import json
import sqlite3
from dataclasses import replace
from pathlib import Path
from typing import Any

from trialyard.core.files import DATABASE
from trialyard.core.text import say
from trialyard.models.bundles.folder import Exported, replace_bundle
from trialyard.models.bundles.manifest import read_manifest
from trialyard.report.page import write_report
from trialyard.results.experiment import Experiment
from trialyard.tune.search import CONFIG, LEFT_OUT, PREPARED, SPACE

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
    """With `folder` in every path of its config that lay where its trials ran."""
    old = experiment.config["trialCodeDirectory"]

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        if isinstance(value, str) and Path(value).is_relative_to(old):
            return str(folder.resolve() / Path(value).relative_to(old))
        return value

    return replace(experiment, config=moved(experiment.config))


def store_config(experiment: Experiment) -> None:
    """NNI resumes with the config in its database."""
    update = """update ExperimentProfile set params = ?
                where revision = (select max(revision) from ExperimentProfile)"""
    try:
        connection = sqlite3.connect(experiment.folder / DATABASE)
        with contextlib.closing(connection), connection:
            connection.execute(update, [json.dumps(experiment.config)])
    except sqlite3.Error as error:
        say(f"warning: {experiment.id} cannot be resumed; writing its database failed: {error}")

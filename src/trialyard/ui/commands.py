"""Runs trialyard's own commands, so that the dashboard gives what they give and loads no model."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from trialyard.core.errors import TrialyardError
from trialyard.models.bundles.folder import find_exported
from trialyard.results.experiment import Experiment
from trialyard.trial import DEADLINE_VARIABLE

_MAIN = "import sys; from trialyard.cli import main; sys.argv[0] = 'trialyard'; main()"


def start(*arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    # The search that started this dashboard may have a deadline, which is no other search's.
    env = {name: value for name, value in os.environ.items() if name != DEADLINE_VARIABLE}
    command = [sys.executable, "-P", "-c", _MAIN, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=env, **options)


def failure(output: str) -> TrialyardError:
    """From what a command printed before it failed."""
    _, found, message = f"\n{output}".rpartition("\nerror: ")
    return TrialyardError((message if found else output).strip() or "The command failed.")


def _run(*arguments: object) -> None:
    process = start(*arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    _, errors = process.communicate()
    if process.returncode:
        raise failure(errors.decode(errors="replace"))


def write_report(experiment: Experiment, folder: Path) -> Path:
    _run("report", experiment.folder, "-o", folder / "report.html")
    return folder / "report.html"


def write_model(experiment: Experiment, folder: Path) -> Path:
    """A ZIP file of the bundle that `tune` made of the search, or else of the best trial's."""
    tuned = find_exported(experiment.id, experiment.config)
    with tempfile.TemporaryDirectory() as work:
        _run("export", tuned.folder if tuned else experiment.folder, "-o", Path(work, "model"))
        return Path(shutil.make_archive(str(folder / "model"), "zip", work, "model"))

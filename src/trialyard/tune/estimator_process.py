"""Runs `trialyard tune` in a process and a home folder of its own, and keeps only its bundle.

So a search prints nothing, handles none of the caller's signals, and lists no experiment.
"""

import os
import site
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import pandas as pd

from trialyard.core.errors import InputError, TrialyardError
from trialyard.models.bundles.manifest import GUIDE, NAME, read_manifest
from trialyard.tables.measures import Scorer
from trialyard.tune.output import REPORT

DATA, OUTPUT, SCORER = "X", "model", "scorer.pickle"  # messages name the data by its file
ERROR, WARNING = "error: ", "warning: "
COMMAND = ("-c", "from trialyard.cli import main; main()", "tune", DATA, "-o", OUTPUT)
_TO_DATES = "convert the column with pandas.to_datetime"
# What the command's advice comes to in Python.
_ARGUMENTS = {
    "add --drop ": "drop the column ",
    "add --split random": "set split='random'",
    "--split random": "split='random'",
    "--split ": "split=",
    "add --time ": "set time=",
    "settle it with --decimal point or --decimal comma": "convert the column to numbers",
    "settle it with --date-order day-first or --date-order month-first": _TO_DATES,
    "if all are, give --date-order day-first": _TO_DATES,
    "if all are, give --date-order month-first": _TO_DATES,
    "name it with --missing": "make it NaN",
    "--group ": "groups=",
    "--time ": "time=",
    "--metric ": "metric=",
    "--cost": "cost",
    "--budget ": "budget ",
    "--weight": "sample_weight",
}


@dataclass
class Tuned:
    """The result of a search."""

    files: dict[str, bytes]  # of the bundle, and its report
    warnings: list[str]


def run_tune(frame: pd.DataFrame, flags: list[str], scorer: Scorer | None, verbose: bool) -> Tuned:
    with tempfile.TemporaryDirectory(prefix="trialyard-") as temporary:
        folder = Path(temporary)
        frame.to_parquet(folder / DATA, index=False)
        variables = {}
        if scorer:
            (folder / SCORER).write_bytes(_pickled(scorer))
            flags = [*flags, f"--scorer={folder.absolute() / SCORER}"]
            # The scorer may come from a module that only the caller's path leads to.
            variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        lines = _run(folder, flags, variables, verbose)
        names = [*read_manifest(folder / OUTPUT).files, NAME, *GUIDE, REPORT]
        paths = [folder / OUTPUT / name for name in names]
        files = {path.name: path.read_bytes() for path in paths if path.exists()}
    said = [line.removeprefix(WARNING) for line in lines if line.startswith(WARNING)]
    return Tuned(files, list(map(for_python, said)))


def _pickled(scorer: Scorer) -> bytes:
    try:
        return cloudpickle.dumps(scorer)
    except Exception as error:  # it is the user's object
        raise InputError(
            f"the scorer cannot be pickled for the search's process: {error}"
        ) from None


def _run(folder: Path, flags: list[str], variables: dict[str, str], verbose: bool) -> list[str]:
    """Run the command, and return the lines of its output."""
    own = {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase(), "PYTHONIOENCODING": "utf-8"}
    lines = []
    with subprocess.Popen(
        [sys.executable, *COMMAND, *flags],
        cwd=folder,
        env=os.environ | own | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                lines.append(line.rstrip("\n"))
                if verbose:
                    print(line, end="", flush=True)
        except BaseException:
            process.terminate()  # it stops its search, which must end before the folder goes
            process.communicate()
            raise
    if process.returncode:
        starts = [at for at, line in enumerate(lines) if line.startswith(ERROR)]
        cause = "\n".join(lines[starts[-1] if starts else -20 :]).removeprefix(ERROR)
        if process.returncode == InputError.exit_code:
            raise InputError(for_python(cause))
        raise TrialyardError(f"the search ended with status {process.returncode}: {cause}")
    return lines


def for_python(message: str) -> str:
    for flag, argument in _ARGUMENTS.items():
        message = message.replace(flag, argument)
    return message

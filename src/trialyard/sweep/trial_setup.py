"""What the trials of `sweep` and `optimize` share: their flags, and their working folder.

Stored configs hold the flags.
"""

import argparse
import contextlib
import functools
import glob
import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from trialyard.core.files import OUTPUT, OUTPUT_MARKER, WORKSPACES, experiment_of
from trialyard.core.objective import Direction
from trialyard.core.process import activated_path
from trialyard.engine.backends.warm import forks
from trialyard.engine.backends.warm.client import dial
from trialyard.engine.nni_fixes.reporting import report_lost_run
from trialyard.results.code import read_revisions
from trialyard.results.retention import clean_up_after
from trialyard.sweep import STOPPED_THE_SEARCH, TRIAL_DIR, SearchMustStop
from trialyard.sweep.command import Command
from trialyard.sweep.hooks import trackers
from trialyard.sweep.output.curve import LAST, Scorer
from trialyard.sweep.output.logged import MetricsFiles, wanted_pattern
from trialyard.sweep.workspace import Workspace, WriteGuard


@functools.cache  # the warm server parses them, and its forks find them parsed
def parse_flags(*arguments: str) -> argparse.Namespace:
    """Parse the flags of `command_trial` or `function_trial`."""
    parser = argparse.ArgumentParser(description="One trial of `sweep` or `optimize`.")
    parser.add_argument("--metric", required=True, action="append", help="the score first")
    parser.add_argument("--direction", default=Direction.MAXIMIZE, help="of the score")
    parser.add_argument("--score", default=LAST, help="the value of the curve that counts")
    parser.add_argument("--progress", help="the metric that is a share of the training")
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    parser.add_argument("--returns", action="append", help="a goal of an Optuna objective")
    parser.add_argument("--pattern")
    parser.add_argument("--trackers", action="store_true", help="read what it logs to trackers")
    parser.add_argument("--metrics-file", help="a CSV or JSON Lines file that it writes")
    parser.add_argument("--config", help="the settings file, of which each trial gets a copy")
    parser.add_argument("--set", action="append", help="KEY=VALUE for that copy")
    parser.add_argument("--environment", help="the folder of the user's own Python")
    parser.add_argument("--distributed", action="store_true", help="it starts several ranks")
    parser.add_argument(forks.FLAG, action="store_true", help="it stays for further trials")
    parser.add_argument("words", nargs="+", help="the command, or the function's file")
    return parser.parse_args(arguments)


def scorer_of(flags: argparse.Namespace) -> Scorer:
    return Scorer(flags.metric[0], flags.score, flags.direction)


def load_function(arguments: list[str]) -> bool:
    """Load a function in the warm server. Return whether a trial's imports may be loaded too."""
    from trialyard.sweep.functions import pickling  # which a sweep has no use for

    pickling.load(path := parse_flags(*arguments).words[0])
    return not pickling.may_change_imports(path)


def warm_up(arguments: list[str]) -> None:
    """Have the script's own server load its libraries while the tuner is still starting."""
    flags, command = parse_flags(*arguments), Command.from_stored(arguments)
    if (start := command.python_arguments) is not None:
        variables = program_variables(command, flags)
        dial(command.words[start:], variables, python=command.other_python)[0].close()


def program_variables(command: Command, flags: argparse.Namespace) -> dict[str, str]:
    """Return the variables that a command has in every trial, for its environment and our hooks."""
    variables = os.environ | {"PYTHONUNBUFFERED": "1"}
    if flags.trackers:
        folders = [os.path.dirname(trackers.__file__), variables.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        names = [*flags.metric, *filter(None, [flags.progress])]
        variables[trackers.NAMES_VARIABLE] = wanted_pattern(names)
    if prefix := command.environment:
        variables["PATH"] = activated_path(prefix)
        if os.path.exists(f"{prefix}/conda-meta"):
            variables.pop("VIRTUAL_ENV", None)
            variables["CONDA_PREFIX"] = prefix
        else:
            variables["VIRTUAL_ENV"] = prefix
    return variables


def output_folder() -> Path:
    """Return what `{trial_dir}` stands for. A trial that is repeated by hand gets a new folder."""
    trial = os.environ.get("NNI_OUTPUT_DIR") or Path("runs", time.strftime("%Y%m%d-%H%M%S"))
    return Path(trial, OUTPUT).absolute()


class TrialContext:
    """A trial's folders and its guarded working copy, once its code is known to be unchanged."""

    def __init__(
        self, named: Iterable[str] = (), metrics_file: str | None = None, wanted: Sequence[str] = ()
    ) -> None:
        """Set them up. `named` are the absolute paths of the command's scripts and outputs.

        `wanted` are the metrics to read from the `metrics_file`.
        """
        self.output = output_folder()
        self.folder = self.output.parent
        # A Ray node has only a folder that its trials share.
        self.shared = experiment_of(self.folder) or self.folder.parent.parent
        revisions = read_revisions(self.shared)
        self.revision = len(revisions)
        self.guard = WriteGuard()
        named = [*named, *(revisions[-1].files if revisions else ())]
        if metrics_file and TRIAL_DIR not in metrics_file:
            named += [os.path.abspath(metrics_file), *map(os.path.abspath, glob.glob(metrics_file))]
        self.workspace = Workspace(Path.cwd(), self.shared / WORKSPACES, self.guard, named)
        if revisions and (change := revisions[-1].first_change()):
            raise SearchMustStop(
                f"{change} during the search, so new scores would not compare with the old.",
                f"To go on with the code as it is now: trialyard resume {self.shared.name}",
            )
        for place in revisions[-1].places if revisions else ():
            self.guard.watch_place(place)
        self.metrics_files = self._follow(metrics_file, wanted) if metrics_file else None
        with contextlib.suppress(OSError, ValueError):  # there is none before a retry or a resume
            origins = json.loads((self.folder / OUTPUT_MARKER).read_bytes())
            self.workspace.restore(self.output, origins)

    def _follow(self, pattern: str, wanted: Sequence[str]) -> MetricsFiles:
        """Follow the trial's metrics, without those of the user's own runs that were copied."""
        if TRIAL_DIR in pattern:
            pattern = pattern.replace(TRIAL_DIR, glob.escape(str(self.output)))
            return MetricsFiles(pattern, bool, wanted)
        pattern = os.path.join(glob.escape(self.workspace.folder), pattern)
        files = MetricsFiles(pattern, self.workspace.owns, wanted)
        for path in filter(os.path.isfile, files.paths()):
            os.unlink(path)
        return files

    def refuse_shared_writes(self, remedy: str) -> None:
        """Stop the search if the trial has written outside its own files, and show the `remedy`."""
        if path := self.guard.written():
            raise SearchMustStop(
                f"a trial writes to {path}, which is not its own, so trials would overwrite your "
                "files or load each other's.",
                remedy,
                "If it only reads that file, have it open the file for reading only."
                if self.guard.holds(path)
                else "If that is a cache for all trials, fill it with one run beforehand.",
            )

    def keep_files(self) -> None:
        """Make what the trial has saved its own, and delete the files of beaten trials."""
        origins = self.workspace.move_changes(self.output)
        self.workspace.close()
        self.guard.close()
        if any(path.is_file() for path in self.output.rglob("*")):
            (self.folder / OUTPUT_MARKER).write_text(json.dumps(origins))
            clean_up_after(self.folder)


@contextlib.contextmanager
def stopping_the_search() -> Iterator[None]:
    """Tell the manager of an error after which no other trial may start."""
    try:
        yield
    except SearchMustStop as error:
        report_lost_run(STOPPED_THE_SEARCH, ends_search=str(error))
        # A trial's error is one line, and the search's has the rest.
        raise SearchMustStop(str(error).splitlines()[0].removesuffix(":")) from None

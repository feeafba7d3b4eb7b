"""Follows a search that another process runs, and changes nothing."""

import codecs
import time
from pathlib import Path

from trialyard.core.files import DATABASE, holder
from trialyard.core.status import SearchStatus
from trialyard.engine.runner import detached
from trialyard.engine.runner.progress import Progress, showing
from trialyard.engine.runner.search import SearchFailed, SearchInterrupted, how_to_resume
from trialyard.results.activity import is_searching
from trialyard.results.experiment import Experiment, open_experiment
from trialyard.results.failures import search_error
from trialyard.results.last_status import read_last_status
from trialyard.results.overview import State, state_of

POLL_SECONDS = 0.25


def follow_search(experiment: Experiment) -> None:
    """Show its progress until it has ended."""
    folder = experiment.folder
    if not _goes_on(folder):
        return
    progress = Progress(folder, None, experiment) if (folder / DATABASE).exists() else None
    summary = progress.summary() if progress else experiment.tally()
    print(f"Following {experiment.id}: {summary}. Ctrl-C leaves it running.", flush=True)
    if not progress:  # an architecture search that runs in its script
        while _goes_on(folder):
            time.sleep(POLL_SECONDS)
        return
    with showing(progress, lambda _: []) as refresh:
        while _goes_on(folder):
            refresh()
            time.sleep(POLL_SECONDS)
        refresh()


def _goes_on(folder: Path) -> bool:
    """A manager that `nnictl` started stays up after its search."""
    is_unfinished = read_last_status(folder) in (None, SearchStatus.RUNNING)
    return is_unfinished and (holder(folder) is not None or is_searching(folder))


def follow_command(folder: Path) -> int | None:
    """Print what a detached command says after its search, and return its exit code.

    None if the search was not detached, or its command was killed.
    """
    offset, decoder = None, codecs.getincrementaldecoder("utf-8")(errors="replace")
    while True:
        is_running, record = detached.is_running(folder), detached.Record.read(folder)
        if record and record.search_ended_at is not None:
            with (folder / detached.LOG).open("rb") as log:
                log.seek(record.search_ended_at if offset is None else offset)
                print(decoder.decode(log.read()), end="", flush=True)
                offset = log.tell()
        if not (record and is_running):
            return record.exit_code if record and offset is not None else None
        time.sleep(POLL_SECONDS)


def outcome_of(folder: Path) -> Experiment:
    """Return the experiment if its search is done, or raise as a search in the foreground does."""
    experiment = open_experiment(folder)
    state, record = state_of(experiment, is_live=False), detached.Record.read(folder)
    if state is State.FAILED:
        cause = search_error(folder) or experiment.why_no_best() or "the search has failed"
        raise SearchFailed(f"{cause}\nThe logs are in {folder}", experiment)
    if record:
        problem = f"the command was cut off; its output is in {folder / detached.LOG}"
        advice = "" if state is State.DONE else f"\n{how_to_resume(experiment)}"
        raise SearchFailed(problem + advice, experiment)
    if state is not State.DONE:
        raise SearchInterrupted(f"Stopped. {how_to_resume(experiment)}", experiment)
    return experiment

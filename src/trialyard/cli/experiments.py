"""The commands that list, show and delete experiments."""

import enum
import gc
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from trialyard.cli.options import FORMAT_HELP, ExperimentArgument, Format
from trialyard.core.errors import InputError, TrialyardError


def ls(
    format_: Annotated[
        Format, typer.Option("--format", case_sensitive=False, help=FORMAT_HELP)
    ] = Format.table,
) -> None:
    """List the experiments, latest first."""
    from trialyard.results import inventory
    from trialyard.results.folders import HOW_TO_START

    rows = inventory.summaries()
    if format_ is Format.json:
        print(inventory.as_json(rows))
    else:
        print(inventory.as_table(rows) if rows else f"There is no experiment yet; {HOW_TO_START}.")


class ResultsFormat(enum.StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


def results(
    exp: ExperimentArgument = None,
    format_: Annotated[
        ResultsFormat, typer.Option("--format", case_sensitive=False, help=FORMAT_HELP)
    ] = ResultsFormat.table,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="List only the best N.")
    ] = None,
    front: Annotated[
        bool, typer.Option("--front", help="List only the Pareto front of several goals.")
    ] = False,
) -> None:
    """List an experiment's trials, best first."""
    from trialyard.results import formats
    from trialyard.results.experiment import open_experiment

    gc.disable()  # the collector would scan a million new objects many times, in vain
    experiment = open_experiment(exp)
    trials = (experiment.front() if front else experiment.listed())[:top]
    if format_ is ResultsFormat.table:
        text = formats.results_text(experiment, trials)
    else:
        marks = formats.mark_columns(experiment, trials)
        text = (formats.as_csv if format_ is ResultsFormat.csv else formats.as_json)(trials, marks)
    rest = memoryview(text.encode(sys.stdout.encoding, errors="backslashreplace"))
    while rest:  # an unbuffered stdout takes only what still fits on the disk, without an error
        rest = rest[sys.stdout.buffer.write(rest) :]
    sys.stdout.flush()
    _print_notes(experiment)


def _print_notes(experiment: Any) -> None:
    from trialyard.results.reruns import finding_of, reruns_of

    findings = (finding_of(rerun, experiment) for rerun in reruns_of(experiment))
    for note in filter(None, [*experiment.notes(), *findings, experiment.why_no_best()]):
        print(f"note: {note}", file=sys.stderr)


def report(
    exp: ExperimentArgument = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")
    ] = Path("report.html"),
) -> None:
    """Write an experiment's report as one HTML page that works offline."""
    from trialyard.report.page import write_report
    from trialyard.results.experiment import open_experiment
    from trialyard.results.folders import is_searching
    from trialyard.results.inventory import State, state_of
    from trialyard.sweep.search import score_reading, why_it_failed

    gc.disable()  # as in `results`
    experiment = open_experiment(exp, curves=False)  # the page reads the few that it draws
    has_failed = state_of(experiment, is_searching(experiment.folder)) is State.FAILED
    write_report(
        experiment,
        output,
        score_reading=[] if experiment.why_no_best() else score_reading(experiment.best()),
        failure=why_it_failed(experiment) if has_failed else None,
    )
    _print_notes(experiment)
    print(f"Wrote the report on {experiment.id} to {output}", file=sys.stderr)


def rm(
    exps: Annotated[
        list[str], typer.Argument(metavar="EXP...", help="Experiments' names, ids or folders.")
    ],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete experiments, with their trials' logs, checkpoints and models."""
    from trialyard.core.text import counted, printable
    from trialyard.results.inventory import as_table, removable, remove, summary_of

    chosen = removable(exps)
    if not yes:
        if not (sys.stdin and sys.stdin.isatty()):
            raise InputError("nothing was deleted: there is no terminal to ask on, so add --yes")
        print(as_table([summary_of(one) for one in chosen]), file=sys.stderr)
        if not typer.confirm(f"Delete {counted(len(chosen), 'experiment')} for good?", err=True):
            raise TrialyardError("nothing was deleted")
    remove([one.folder for one in chosen])
    for one in chosen:
        left = " from the list; its folder holds something else" if one.folder.exists() else ""
        print(printable(f"Deleted {one.folder.name}{f' ({one.name})' if one.name else ''}{left}"))


def ui(
    exp: Annotated[
        str | None,
        typer.Argument(
            metavar="[EXP]", help="An experiment's name, id or folder. Default: the list of all."
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(metavar="N", help="The port. Default: 8400, or the next that is free."),
    ] = None,
) -> None:
    """Serve the dashboard of all experiments, running or not, until Ctrl-C."""
    from trialyard.core.listener import listen, to_print
    from trialyard.core.text import say
    from trialyard.engine.runner.dashboard import DEFAULT_PORTS, page_of
    from trialyard.results.folders import find_folder
    from trialyard.ui.app import run_dashboard
    from trialyard.ui.catalog import Catalog

    folder = None if exp is None else find_folder(exp)
    listener, catalog = listen(port, DEFAULT_PORTS), Catalog(folder)
    address = listener.address(page_of(folder) if folder else "/")
    print(f"Dashboard: {to_print(address)}", flush=True)
    say("Ctrl-C ends it.")
    run_dashboard(catalog, listener)
    for id_ in catalog.still_resumed():
        say(f"{id_} goes on in the background, up to its limit or until: nnictl stop {id_}")

import gc
import sys
from pathlib import Path
from typing import Annotated

import typer

from trialyard.cli.results import ExperimentArgument


def report(
    exp: ExperimentArgument = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")
    ] = Path("report.html"),
) -> None:
    """Write an experiment's report as one HTML page that works offline."""
    from trialyard.report.page import write_report
    from trialyard.results.experiment import open_experiment

    gc.disable()  # as in `results`
    experiment = open_experiment(exp, curves=False)  # the page reads the few that it draws
    write_report(experiment, output)
    for note in filter(None, [*experiment.notes(), experiment.why_no_best()]):
        print(f"note: {note}", file=sys.stderr)
    print(f"Wrote the report on {experiment.id} to {output}", file=sys.stderr)

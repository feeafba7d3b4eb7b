import enum
import gc
import sys
from typing import Annotated

import typer

ExperimentArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[EXP]", help="An experiment's name, id or folder. Default: the latest."
    ),
]


class Format(enum.StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


def results(
    exp: ExperimentArgument = None,
    format_: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.table,
    top: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the best N.")] = None,
    front: Annotated[
        bool, typer.Option("--front", help="Only the Pareto front of several goals.")
    ] = False,
) -> None:
    """List an experiment's trials, best first."""
    from trialyard.core.text import printable
    from trialyard.results import formats
    from trialyard.results.experiment import open_experiment

    gc.disable()  # it would search a million new objects again and again, and find no cycle
    experiment = open_experiment(exp)
    trials = (experiment.front() if front else experiment.listed())[:top]
    if format_ is Format.table:
        added = formats.objective_columns(experiment, trials)
        table = formats.as_table(trials, added | formats.code_column(experiment, trials))
        text = f"{printable(experiment.headline())}\n\n{table}"
    else:
        marks = formats.mark_columns(experiment, trials)
        text = (formats.as_csv if format_ is Format.csv else formats.as_json)(trials, marks)
    rest = memoryview(text.encode(sys.stdout.encoding, errors="backslashreplace"))
    while rest:  # an unbuffered stdout takes only what still fits on the disk, without an error
        rest = rest[sys.stdout.buffer.write(rest) :]
    sys.stdout.flush()
    for note in filter(None, [*experiment.notes(), experiment.why_no_best()]):
        print(f"note: {note}", file=sys.stderr)

"""The arguments and options that several commands share."""

import enum
from typing import Annotated

import typer

# For commands that run a search in the foreground.
PORT_HELP = "The port of NNI's web UI. Default: 8080, or the next that is free."

Port = Annotated[int | None, typer.Option(metavar="N", help=PORT_HELP)]
Jobs = Annotated[int | None, typer.Option(min=1, metavar="N", help="Run N trials at once.")]
Detach = Annotated[
    bool, typer.Option("--detach", help="Go on in the background; `trialyard attach` follows it.")
]
Budget = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="End the search after this time, such as 90s or 1h30m."),
]
ExperimentArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[EXP]", help="An experiment's name, id or folder. Default: the latest."
    ),
]


FORMAT_HELP = "The form of the output."


class Format(enum.StrEnum):
    table = "table"
    json = "json"


# For commands that can run their trials on a cluster.
RAY_HELP = "Run the trials on the Ray cluster at ray://HOST:PORT, or from a node, HOST:PORT."
SLURM_HELP = "Run each trial as a Slurm job with these options of sbatch, as in '--gpus 1 -t 60'."

Slurm = Annotated[str | None, typer.Option(metavar="OPTIONS", help=SLURM_HELP)]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help=RAY_HELP)]
Cpus = Annotated[
    float | None, typer.Option(metavar="N", help="With --ray, the CPUs for each trial. Default: 1.")
]
GPUS_HELP = (
    "The GPUs for each trial, or a share of one such as 0.25. By default a single job sees all of "
    "this machine's, several jobs get one each, and a trial on Ray gets none."
)
Gpus = Annotated[float | None, typer.Option(metavar="N", help=GPUS_HELP)]


# For commands that read a table, to say how its file is written.
Separator = Annotated[
    str | None, typer.Option(metavar="CHAR", help="The character between cells, or 'tab'.")
]
Encoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="The file's encoding, such as utf-8 or cp1250.")
]
Decimal = Annotated[
    str | None,
    typer.Option(metavar="MARK", help="point or comma: how to read a number like 1,234."),
]
DateOrder = Annotated[
    str | None,
    typer.Option(metavar="ORDER", help="day-first or month-first: how to read 01/02/2024."),
]
Sheet = Annotated[
    str | None, typer.Option(metavar="NAME", help="The name or number of the workbook's sheet.")
]
HeaderRow = Annotated[
    int | None,
    typer.Option(metavar="N", help="The row that has the column names, or 0 if there is none."),
]
Missing = Annotated[
    list[str] | None,
    typer.Option(metavar="TEXT", help="A text that stands for a missing value. Repeatable."),
]

"""The options of commands that can run their trials on a Ray cluster."""

from typing import Annotated

import typer

RAY_HELP = "Run the trials on the Ray cluster at ray://HOST:PORT, or from a node, HOST:PORT."

Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help=RAY_HELP)]
Cpus = Annotated[float | None, typer.Option(metavar="N", help="With --ray: CPUs for each trial.")]
Gpus = Annotated[
    float | None, typer.Option(metavar="N", help="With --ray: GPUs for each trial, or a share.")
]

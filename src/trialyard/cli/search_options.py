"""The options of commands that run a search in the foreground."""

from typing import Annotated

import typer

PORT_HELP = "Of NNI's web UI. Default: 8080, or the next that is free."

Port = Annotated[int | None, typer.Option(metavar="N", help=PORT_HELP)]
Jobs = Annotated[int | None, typer.Option(min=1, metavar="N", help="Trials at once.")]
Detach = Annotated[
    bool, typer.Option("--detach", help="Go on in the background; `trialyard attach` follows it.")
]
Budget = Annotated[str | None, typer.Option(metavar="TIME", help="Wall time, such as 90s or 2h.")]

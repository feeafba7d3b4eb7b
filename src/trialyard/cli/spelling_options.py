"""The options of commands that read a table, which settle how its file is written."""

from typing import Annotated

import typer

from trialyard.tables.options import HELP

Separator = Annotated[str | None, typer.Option(help=HELP["separator"])]
Encoding = Annotated[str | None, typer.Option(help=HELP["encoding"])]
Decimal = Annotated[str | None, typer.Option(help=HELP["decimal"])]
DateOrder = Annotated[str | None, typer.Option(help=HELP["date_order"])]
Sheet = Annotated[str | None, typer.Option(help=HELP["sheet"])]
HeaderRow = Annotated[int | None, typer.Option(help=HELP["header_row"])]
Missing = Annotated[list[str] | None, typer.Option(help=HELP["missing"])]

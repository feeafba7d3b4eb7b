"""The options of commands that read a table, which settle how its file is written."""

from typing import Annotated

import typer

Separator = Annotated[str | None, typer.Option(help="The character between cells, or 'tab'.")]
Encoding = Annotated[str | None, typer.Option(help="The file's encoding, such as utf-8 or cp1250.")]
Decimal = Annotated[
    str | None, typer.Option(help="point or comma: the decimal mark, which settles 1,234.")
]
DateOrder = Annotated[
    str | None, typer.Option(help="day-first or month-first, which settles 01/02/2024.")
]
Sheet = Annotated[str | None, typer.Option(help="The name or number of the workbook's sheet.")]
HeaderRow = Annotated[
    int | None,
    typer.Option(help="The number of the row with the column names, or 0 if there is none."),
]
Missing = Annotated[
    list[str] | None, typer.Option(help="A text that stands for a missing value. Repeatable.")
]

import enum
from typing import Annotated

import typer


class Format(enum.StrEnum):
    table = "table"
    json = "json"


def ls(
    format_: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.table,
) -> None:
    """List the experiments, latest first."""
    from trialyard.results import overview
    from trialyard.results.locate import HOW_TO_START

    rows = overview.summaries()
    if format_ is Format.json:
        print(overview.as_json(rows))
    else:
        print(overview.as_table(rows) if rows else f"There is no experiment yet; {HOW_TO_START}.")

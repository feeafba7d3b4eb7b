import sys
from typing import Annotated

import typer

from trialyard.core.errors import InputError, TrialyardError


def rm(
    exps: Annotated[
        list[str], typer.Argument(metavar="EXP...", help="Experiments' names, ids or folders.")
    ],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete experiments, with their trials' logs, checkpoints and models."""
    from trialyard.core.text import counted, printable
    from trialyard.results.overview import as_table, summary_of
    from trialyard.results.removal import removable, remove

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

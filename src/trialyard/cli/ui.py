from typing import Annotated

import typer


def ui(
    exp: Annotated[
        str | None,
        typer.Argument(
            metavar="[EXP]", help="An experiment's name, id or folder. Default: the list of all."
        ),
    ] = None,
    port: Annotated[
        int | None, typer.Option(metavar="N", help="Default: 8400, or the next that is free.")
    ] = None,
) -> None:
    """Serve the dashboard of all experiments, running or not, until Ctrl-C."""
    from trialyard.core.listener import listen, to_print
    from trialyard.core.text import say
    from trialyard.engine.runner.dashboard import DEFAULT_PORTS, page_of
    from trialyard.results.locate import find_folder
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

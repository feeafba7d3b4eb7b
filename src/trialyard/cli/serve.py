from pathlib import Path
from typing import Annotated

import typer

DEFAULT_PORTS = range(8000, 8080)


def serve(
    bundle: Annotated[Path, typer.Argument(help="A folder from export or tune.")],
    port: Annotated[
        int | None, typer.Option(metavar="N", help="Default: 8000, or the next that is free.")
    ] = None,
) -> None:
    """Answer requests for predictions over HTTP, until Ctrl-C."""
    from trialyard.core import server
    from trialyard.core.listener import listen, to_print
    from trialyard.core.text import say
    from trialyard.serving.app import build_app
    from trialyard.serving.limits import IDLE_SECONDS, LAST_REQUEST_SECONDS
    from trialyard.serving.loading import load_standalone

    app = build_app(load_standalone(bundle), bundle.expanduser().resolve().name)
    # A client can only ask for predictions, and an application often runs as a user of its own.
    listener = listen(port, DEFAULT_PORTS, any_local_user=True)
    print(f"Serving: {to_print(listener.address())}", flush=True)
    say("POST rows or images to /predict, or try one on that page. Ctrl-C ends it.")
    server.serve(app, listener, LAST_REQUEST_SECONDS, IDLE_SECONDS)

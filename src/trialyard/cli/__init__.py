"""The `trialyard` command. It imports nothing before it can catch Ctrl-C."""

import gc
import sys


def main() -> None:
    gc.set_threshold(100_000)  # or it searches the libraries and the trials again and again
    try:
        from trialyard.cli.exits import without_tracebacks

        with without_tracebacks():
            from trialyard.cli.commands import build_app

            build_app()()
    except KeyboardInterrupt:
        sys.exit(130)

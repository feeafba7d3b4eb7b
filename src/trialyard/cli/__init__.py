"""The `trialyard` command. It imports nothing before it can catch Ctrl-C."""

import sys


def main() -> None:
    try:
        from trialyard.core.process import collect_garbage_rarely

        collect_garbage_rarely()
        from trialyard.cli.exits import without_tracebacks

        with without_tracebacks():
            from trialyard.cli.commands import build_app

            build_app()()
    except KeyboardInterrupt:
        sys.exit(130)

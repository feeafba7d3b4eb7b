"""The manager's process, as `engine/nni_fixes/launcher.py` starts it.

Its flags are those of NNI's manager, by which other commands find it. The rest comes as a line of
JSON on stdin. On the descriptor named there it answers with its dashboard's address, or an error.
"""

import argparse
import atexit
import contextlib
import json
import os
import signal
import sys
from pathlib import Path

from trialyard.engine.backends.servers import Servers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("experiment-id", "experiments-directory", "action", "mode", "log-level"):
        parser.add_argument(f"--{flag}", required=True)
    for flag in ("url-prefix", "tuner-command-channel", "port", "foreground", "python-interpreter"):
        parser.add_argument(f"--{flag}")
    flags = parser.parse_args()
    # A shell's background job ignores some signals, and every trial would inherit that.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    if not (text := sys.stdin.readline()):
        sys.exit(1)  # the launcher was killed
    handover, environment = json.loads(text), dict(os.environ)
    for descriptor in (handover["lock"], *handover["sockets"]):
        os.set_inheritable(descriptor, False)
    folder, servers = Path(flags.experiments_directory, flags.experiment_id), None
    if flags.mode != "remote":  # another platform's experiment can only be viewed
        servers = Servers(handover["config"], folder, environment)
        if flags.action != "view":
            servers.find()

    from trialyard.engine.manager.service import serve

    code = serve(flags, handover, folder, servers)
    atexit._run_exitfuncs()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGTERM)  # any process that a tuner has started
    os._exit(code)  # a tuner that hangs must not hold up the end


if __name__ == "__main__":
    main()

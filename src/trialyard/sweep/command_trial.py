"""One trial of `trialyard sweep`. Stored configs name this module and its flags."""

import argparse
import os
import shlex
import signal
import sys
import time
from pathlib import Path

import nni

from trialyard.core.layout import OUTPUT
from trialyard.core.seed import trial_seed
from trialyard.launch.client import dial, exit_as
from trialyard.sweep import NoMetric
from trialyard.sweep.command import Command
from trialyard.sweep.curve import Curve
from trialyard.sweep.printed import Reader
from trialyard.sweep.program import UNBUFFERED, Program
from trialyard.trial import Trial

__preload__ = "trialyard.sweep.command_trial:warm_up"  # for the warm server


def warm_up(arguments: list[str]) -> None:
    """Have the script's own server load its libraries while the tuner is still starting."""
    words = _parse(arguments).words
    if (start := Command(words).python_arguments) is not None:
        dial(words[start:], os.environ | UNBUFFERED)[0].close()


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--metric", required=True, action="append", help="the score first")
    parser.add_argument("--pattern")
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    parser.add_argument("words", nargs="+", metavar="COMMAND")
    return parser.parse_args(arguments)


def main() -> None:
    flags = _parse(sys.argv[1:])
    command, parameters = Command(flags.words), nni.get_next_parameter()
    own_folder = os.environ.get("NNI_OUTPUT_DIR")
    output = Path(own_folder or Path("runs", time.strftime("%Y%m%d-%H%M%S")), OUTPUT)
    output.mkdir(parents=True, exist_ok=True)
    words = command.filled(parameters, output.absolute(), trial_seed(flags.seed))
    start = command.python_arguments
    if not own_folder:  # a trial that is repeated by hand has nobody to report to
        words = words if start is None else [sys.executable, *words[start:]]
        os.execvp(words[0], words)
    print(f"$ {shlex.join(words)}", flush=True)

    curve = Curve(flags.metric, parameters, nni.report_intermediate_result)
    program = Program(Reader(flags.metric, flags.pattern), curve)
    code = program.run(words[start:], parameters, is_python=start is not None)
    if code or program.was_stopped:
        exit_as(code or -signal.SIGINT)
    if curve.missing:
        names = ", ".join(curve.names) or "no named number"
        raise NoMetric(f"the command ended without giving {curve.missing[0]}; it printed {names}")
    nni.report_final_result(curve.result)


if __name__ == "__main__":
    with Trial():
        main()

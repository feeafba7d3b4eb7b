"""One trial of `trialyard sweep`. Stored configs name this module and its flags."""

import argparse
import os
import signal
import sys
from typing import Any

import nni

from trialyard.core.masking import masked_command
from trialyard.core.process import trial_seed
from trialyard.engine.backends.warm.client import exit_as
from trialyard.engine.nni_fixes.reporting import send_report
from trialyard.sweep import SearchMustStop
from trialyard.sweep.command import Command
from trialyard.sweep.curve import Curve
from trialyard.sweep.decision import Decision
from trialyard.sweep.program import Program
from trialyard.sweep.surroundings import Surroundings, output_folder, stopping_the_search
from trialyard.sweep.trial_flags import parse_flags, scorer_of
from trialyard.trial import Trial

__preload__ = "trialyard.sweep.trial_flags:warm_up"  # for the warm server


def main() -> None:
    flags = parse_flags(*sys.argv[1:])
    command, parameters = Command(flags.words), nni.get_next_parameter()
    output_folder().mkdir(parents=True, exist_ok=True)
    if os.environ.get("NNI_OUTPUT_DIR"):
        with stopping_the_search():
            return _run(flags, command, parameters)
    # A trial that is repeated by hand has nobody to report to.
    words = command.filled(parameters, output_folder(), trial_seed(flags.seed))
    start = command.python_arguments
    words = words if start is None else [sys.executable, *words[start:]]
    os.execvp(words[0], words)


def _run(flags: argparse.Namespace, command: Command, parameters: dict[str, Any]) -> None:
    if problem := command.why_it_cannot_run():
        raise SearchMustStop(f"{problem} any more. Put it back, and resume the search.")
    around, seed = Surroundings(command.own_paths()), trial_seed(flags.seed)
    print(f"$ {masked_command(command.filled(parameters, around.output, seed))}", flush=True)
    words = command.filled(parameters, around.output, seed, around.workspace.inside)
    first = Decision.read(around.shared)
    first = first if first and first.code == around.revision else None
    curve = Curve(
        flags.metric,
        parameters,
        pattern=flags.pattern,
        scorer=scorer_of(flags),
        progress=flags.progress,
        decision=first,
        is_distributed=flags.distributed,
    )
    manager, start = os.environ["NNI_TRIAL_COMMAND_CHANNEL"], command.python_arguments
    program = Program(curve, manager, around)
    try:
        code = program.run(words[start:], parameters, is_python=start is not None)
        around.refuse_shared_writes(command.remedy_for(around.guard.written()))
    finally:
        around.keep_files()
    program.report_the_rest(has_ended=not (code or program.was_stopped))
    if code or program.was_stopped:
        exit_as(code or -signal.SIGINT)
    result, decision = curve.conclude()
    decision = decision._replace(code=around.revision)
    decision.write(around.folder)
    if not first:
        decision.write(around.shared, is_durable=True)
    send_report(manager, "FINAL", 0, result, progress=1)


if __name__ == "__main__":
    with Trial():
        main()

"""Runs each trial as a batch job of Slurm, on a file system that the nodes share.

    manager <- backend <- the job's folder <- job (on a node) <- trial

A job and the manager talk only through files, so no port is opened to the cluster, and a job goes
on while the manager is down.
"""

import os
import shutil
import sys

from trialyard.core.errors import InputError
from trialyard.engine.config.cluster import JOB_VARIABLE, split_slurm_flag


def program_for(arguments: list[str]) -> list[str]:
    """Return what `trialyard-exec ARGUMENTS` stands for on Slurm, or exit with one message.

    A trial's job runs the script itself, since a warm server would serve only that one trial. By
    hand, the command runs it with `srun`, to try the options or to repeat a trial.
    """
    try:
        slurm, rest = split_slurm_flag(arguments)
        command = rest[1:] if rest[0] == "--" else [sys.executable, *rest]
        if slurm and JOB_VARIABLE not in os.environ:
            if "NNI_TRIAL_COMMAND_CHANNEL" in os.environ:
                raise InputError("write `trialyard-exec --slurm` in the trialCommand itself")
            command = ["srun", *slurm.arguments, *command]
        if not shutil.which(command[0]):
            raise InputError(f"{command[0]} is not on the PATH")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    return command

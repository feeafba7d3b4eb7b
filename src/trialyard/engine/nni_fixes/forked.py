"""`import nni` reads a trial's variables and opens its log only once, in the warm server."""

import os
import sys
from typing import Any

# The modules that keep those variables.
_HOLDERS = (
    "nni.contrib.training_service.trial_client",
    "nni.runtime.env_vars",
    "nni.runtime.log",
    "nni.runtime.trial_command_channel.local_legacy",
    "nni.trial",
)


def has_acted_as_trial() -> bool:
    """Whether this process has asked NNI for parameters, or reported to it."""
    channels = sys.modules.get("nni.runtime.trial_command_channel")
    return channels is not None and channels._channel is not None


def adopt_trial() -> None:
    """Redo those steps for the trial that this process has just become."""
    nni: Any = sys.modules.get("nni")
    if nni is None:
        return
    env_vars = nni.runtime.env_vars
    kind = type(env_vars.trial_env_vars)  # NNI would compile a new named tuple
    variables = kind._make(map(os.environ.get, kind._fields))
    for module in filter(None, map(sys.modules.get, _HOLDERS)):
        vars(module)["trial_env_vars"] = variables
    nni.trial._experiment_id = variables.NNI_EXP_ID or "STANDALONE"
    nni.trial._trial_id = variables.NNI_TRIAL_JOB_ID or "STANDALONE"
    nni.trial._sequence_id = int(variables.NNI_TRIAL_SEQ_ID or 0)
    nni.trial._params, nni.trial._intermediate_seq = None, 0
    nni.runtime.trial_command_channel._channel = None
    if earlier := nni.runtime.log.handlers.get("_default_"):
        # A worker's loggers hold the last trial's file, so this one's takes over its descriptor.
        with open(f"{variables.NNI_OUTPUT_DIR}/trial.log", "ab") as log:
            os.dup2(log.fileno(), earlier.stream.fileno(), inheritable=False)
    else:
        nni.silence_stdout()
        nni.runtime.log._init_logger()

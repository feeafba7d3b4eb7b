"""`import nni` reads a trial's variables and opens its log only once, in the warm server."""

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
    variables = env_vars._load_env_vars(env_vars._trial_env_var_names)
    for module in filter(None, map(sys.modules.get, _HOLDERS)):
        vars(module)["trial_env_vars"] = variables
    nni.trial._experiment_id = variables.NNI_EXP_ID or "STANDALONE"
    nni.trial._trial_id = variables.NNI_TRIAL_JOB_ID or "STANDALONE"
    nni.trial._sequence_id = int(variables.NNI_TRIAL_SEQ_ID or 0)
    nni.silence_stdout()
    nni.runtime.log._init_logger()

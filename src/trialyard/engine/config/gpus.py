"""Turns `--gpus`, or its absence, into the keys of NNI's config that share out the GPUs."""

import os
import re
from numbers import Real
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.text import counted
from trialyard.engine.config.cluster import check_gpu_amount


def gpu_settings(gpus: float | None) -> dict[str, Any]:
    """Return the keys of a local config that give each trial `gpus` cards, or that share of one.

    Raise InputError if this machine does not have so many.
    """
    count, service = _checked(gpus), {"platform": "local"}
    if not (gpus and count):
        return {"trialGpuNumber": count, "trainingService": service}
    # A desktop on the card must not keep trials off it. They still prefer an idle one.
    sharing = {"useActiveGpu": True, "maxTrialNumberPerGpu": max(1, int(1 / gpus + 1e-9))}
    return {"trialGpuNumber": count, "trainingService": service | sharing}


def _checked(gpus: float | None) -> int | None:
    """Return the number of cards that each trial gets."""
    if gpus is None:
        return None
    if isinstance(gpus, bool) or not isinstance(gpus, Real):
        raise InputError(f"gpus must be a number, got {gpus!r}")
    check_gpu_amount(gpus)
    if not gpus:
        return 0
    from trialyard.core.gpus import visible_gpus  # slow to import

    count, found = max(1, int(gpus)), visible_gpus()
    if count > len(found):
        variable = os.environ.get("CUDA_VISIBLE_DEVICES")
        within = "" if variable is None else f" within CUDA_VISIBLE_DEVICES={variable!r}"
        raise InputError(
            f"--gpus is {gpus:g}, but this machine has {counted(len(found), 'NVIDIA GPU')}{within}"
        )
    if count > 1 and any(gpu.is_slice for gpu in found):
        raise InputError(f"--gpus is {gpus:g}, but CUDA gives a process only one MIG slice")
    return count


def assign_gpus(config: Any, gpus: float | None) -> None:
    """Give the trials of an ExperimentConfig `gpus`, or else one each if several run at once."""
    service = config.training_service
    is_here = getattr(service, "platform", None) == "local" and not re.search(
        r"trialyard-exec\S*(\s+-u)?\s+--(ray|slurm|cpus|gpus)\b",
        str(config.trial_command or service.trial_command),
    )
    if gpus is not None:
        if not is_here:
            raise InputError("--gpus is for trials on this machine; set them in the config instead")
        settings = gpu_settings(gpus)
        config.trial_gpu_number = service.trial_gpu_number = settings["trialGpuNumber"]
        service.max_trial_number_per_gpu = settings["trainingService"].get(
            "maxTrialNumberPerGpu", 1
        )
        if service.use_active_gpu is None:
            service.use_active_gpu = settings["trainingService"].get("useActiveGpu")
    elif (
        is_here
        and config.trial_concurrency > 1
        and "trialyard.tables.trial" not in str(config.trial_command)  # which uses no GPU
        and not any(isinstance(one.trial_gpu_number, int) for one in (config, service))
    ):
        from trialyard.core.gpus import visible_gpus

        if visible_gpus():
            service.max_trial_number_per_gpu = config.trial_concurrency  # which spreads the trials

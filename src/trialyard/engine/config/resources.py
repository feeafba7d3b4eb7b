"""Says in a few words where a stored search runs its trials, and on which GPUs."""

import re
from typing import Any

from trialyard.core.text import counted
from trialyard.engine.config.cluster import slurm_of

_RAY = re.compile(r"trialyard-exec\S*(?:\s+-u)?((?:\s+--(?:ray|cpus|gpus)[= ]+\S+)+)")


def describe_resources(config: dict[str, Any], command: str) -> str | None:
    """Describe what each trial gets, or return None for plain trials on this machine."""
    if slurm := slurm_of(command):
        return f"each trial is a Slurm job{f' with {slurm.options}' if slurm.options else ''}"
    if ray := _RAY.search(command):
        return f"trials run with {ray[1].strip()}"
    service = config.get("trainingService")
    service = service if isinstance(service, dict) else {}
    gpus = service.get("trialGpuNumber", config.get("trialGpuNumber"))
    sharing = service.get("maxTrialNumberPerGpu") or 1
    parts = []
    if machines := service.get("machineList"):
        parts.append(f"trials run over SSH on {counted(len(machines), 'machine')}")
    if gpus:
        shared = f", which up to {sharing} trials share" if sharing > 1 else ""
        parts.append(f"each trial has {counted(gpus, 'GPU')}{shared}")
    elif gpus is None and sharing > 1:
        parts.append("trials are spread over the GPUs")
    return ", and ".join(parts) or None

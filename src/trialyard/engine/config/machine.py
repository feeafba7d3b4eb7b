"""Checks that this machine can run a local experiment's trials."""

import contextlib
import os
import re
import shlex
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.text import counted
from trialyard.engine.config.cluster import FLAGS, split_flags
from trialyard.engine.config.findings import Findings
from trialyard.engine.config.retries import given_retries


def check_machine(settings: dict[str, Any], findings: Findings) -> None:
    _check_script(settings, findings)
    try:
        given_retries()
    except InputError as error:
        findings.errors.append(str(error))
    if settings.get("trialGpuNumber", 0) > 0 or "gpuIndices" in settings:
        _check_gpus(settings, findings)


def _check_script(settings: dict[str, Any], findings: Findings) -> None:
    folder = Path(settings["trialCodeDirectory"])
    with contextlib.suppress(ValueError):  # anything but a plain command is left to the shell
        program, script, *rest = shlex.split(settings.get("trialCommand", ""))
        is_literal = not re.search("[$`]", settings["trialCommand"])
        if Path(program).name == "trialyard-exec" and script.startswith(FLAGS) and is_literal:
            try:
                script = split_flags([script, *rest])[1][0]
            except InputError as error:
                findings.error("trialCommand", str(error))
        runs_python = re.fullmatch(r"python[\d.]*|trialyard-exec", Path(program).name)
        is_plain_path = re.fullmatch(r"\w[\w ./-]*\.py", script)
        if runs_python and is_plain_path and folder.is_dir() and not (folder / script).exists():
            findings.error(
                "trialCommand", f"there is no {script} in the trialCodeDirectory, {folder}"
            )


def _check_gpus(settings: dict[str, Any], findings: Findings) -> None:
    from trialyard.core.gpus import visible_gpus  # slow to import

    limits, indices = [], None
    if (variable := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        limits.append(f"CUDA_VISIBLE_DEVICES={variable!r}")
    if settings.get("gpuIndices") is not None:
        indices = {int(index) for index in re.findall(r"\d+", str(settings["gpuIndices"]))}
        limits.append("gpuIndices")
    usable, wanted = len(visible_gpus(indices)), settings.get("trialGpuNumber", 0)
    found = f"this machine has {counted(usable, 'NVIDIA GPU')}"
    found += f" within {' and '.join(limits)}" if limits else ""
    if wanted > usable:
        findings.error(
            "trialGpuNumber",
            f"each trial asks for {wanted}, but {found}; "
            "lower it, or remove it to train on the CPU",
        )
    elif indices and len(indices) > usable:
        findings.warn(
            "trainingService.gpuIndices",
            f"lists {len(indices)}, but {found}; the numbers are those of nvidia-smi",
        )
    if settings.get("maxTrialNumberPerGpu", 1) < 1:
        findings.error("trainingService.maxTrialNumberPerGpu", "must be at least 1")
    if wanted > 0 and "useActiveGpu" not in settings:
        findings.error(
            "trainingService.useActiveGpu",
            "is needed with trialGpuNumber: true to share GPUs with other programs, else false",
        )

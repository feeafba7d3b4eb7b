"""Checks that this machine can run a local experiment's trials."""

import contextlib
import re
import shlex
from pathlib import Path
from typing import Any

import pynvml

from trialyard.config.cluster import FLAGS, split_flags
from trialyard.config.findings import Findings
from trialyard.errors import InputError


def check_machine(settings: dict[str, Any], findings: Findings) -> None:
    _check_script(settings, findings)
    if settings.get("trialGpuNumber", 0) > 0:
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
    try:
        pynvml.nvmlInit()
        present = pynvml.nvmlDeviceGetCount()
        pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        present = 0
    listed = re.findall(r"\d+", str(settings.get("gpuIndices", "")))
    usable = len({int(index) for index in listed if int(index) < present}) if listed else present
    wanted = settings["trialGpuNumber"]
    if wanted > usable:
        among = " among gpuIndices" if listed else ""
        findings.error(
            "trialGpuNumber",
            f"each trial asks for {wanted}, but this machine has {usable} NVIDIA GPUs{among}; "
            "lower it, or remove it to train on the CPU",
        )
    if "useActiveGpu" not in settings:
        findings.error(
            "trainingService.useActiveGpu",
            "is needed with trialGpuNumber: true to share GPUs with other programs, else false",
        )

"""Checks how a config's trials will run: their command, their GPUs and their retries."""

import contextlib
import itertools
import json
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.files import write_output
from trialyard.core.text import counted
from trialyard.engine.config.cluster import FLAGS, slurm_of, split_flags, split_slurm_flag
from trialyard.engine.config.files import Findings

NOT_FOR_SLURM = "is for this machine's GPUs; remove it, and ask Slurm, as in --slurm '--gpus 1'"


def check_machine(settings: dict[str, Any], findings: Findings) -> None:
    """Check that this machine can run a local experiment's trials."""
    _check_script(settings, findings)
    try:
        given_retries()
    except InputError as error:
        findings.errors.append(str(error))
    try:
        is_on_slurm = check_slurm(settings.get("trialCommand", ""))
    except InputError as error:
        return findings.error("trialCommand", str(error))
    if settings.get("trialGpuNumber", 0) > 0 or "gpuIndices" in settings:
        if is_on_slurm:
            key = "gpuIndices" if "gpuIndices" in settings else "trialGpuNumber"
            return findings.error(key, NOT_FOR_SLURM)
        _check_gpus(settings, findings)
    return None


def check_slurm(command: str) -> bool:
    """Return whether a trial command runs on Slurm, and raise InputError if Slurm refuses it."""
    if slurm := slurm_of(command):
        from trialyard.engine.backends.slurm.commands import check_options  # it imports asyncio

        check_options(slurm)
    return bool(slurm)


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
        elif Path(program).name == "trialyard-exec":
            script = split_slurm_flag([script, *rest])[1][0]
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


SWEEP_MODULE = "trialyard.sweep.command_trial"  # fills in its own
PROGRAMS_WITH_BRACES = {
    "awk",
    "gawk",
    "mawk",
    "jq",
    "sed",
    "perl",
    "xargs",
    "parallel",
    "git",
    "curl",
}
_PLACEHOLDER = re.compile(r"(?<![$\\{])\{([^\W\d][\w.-]*)(?::[\d.]*[defg])?\}")


def check_placeholders(config: dict[str, Any], findings: Findings) -> None:
    """Refuse a `{lr}` in the trialCommand, which NNI would pass to the script as it stands.

    Within a longer value only a parameter's name counts, since a script may take a template.
    """
    service, space = config.get("trainingService"), config.get("searchSpace")
    command = (config | (service if isinstance(service, dict) else {})).get("trialCommand", "")
    for word in _arguments(command):
        for found in _PLACEHOLDER.finditer(word):
            is_whole_value = found[0] == word.rpartition("=")[2]
            is_parameter = isinstance(space, dict) and found[1] in space
            if is_whole_value or is_parameter:
                return findings.error(
                    "trialCommand",
                    f"nothing fills in {found[0]}; have the script call nni.get_next_parameter(), "
                    "or tune it unedited with `trialyard sweep`",
                )
    return None


def _arguments(command: str) -> Iterator[str]:
    """Yield the words of a shell command, apart from those that are code."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    with contextlib.suppress(ValueError):  # anything but plain commands is left to the shell
        for _, group in itertools.groupby(lexer, lambda word: word in ("|", "||", "&&", ";", "&")):
            words = list(group)
            if SWEEP_MODULE not in words and PROGRAMS_WITH_BRACES.isdisjoint(
                Path(one).name for one in words
            ):
                for before, word in itertools.pairwise(["", *words]):
                    is_code = before == "-c" and not _PLACEHOLDER.fullmatch(word)
                    if not is_code and not re.search(r"\s", word):
                        yield word


RETRIES_VARIABLE = "TRIALYARD_RETRIES"
DEFAULT_RETRIES = 2
RETRIES_FILE = "retries.json"  # in the experiment's folder
RETRIES_VERSION = 1


def given_retries() -> int | None:
    """Return the number of retries that the variable asks for, if it is set."""
    if not (text := os.environ.get(RETRIES_VARIABLE, "").strip()):
        return None
    if not text.isdecimal():
        raise InputError(f"{RETRIES_VARIABLE} must be a whole number from 0 up, not {text!r:.60}")
    return int(text)


def settle_retries(experiment: Path) -> int:
    """Return how often a trial runs again after it died for a reason outside its parameters.

    NNI's config has no place for the number, so a variable gives it and a file keeps it for a
    resume.
    """
    path = experiment / RETRIES_FILE
    if (given := given_retries()) is not None:
        write_output(path, [json.dumps({"version": RETRIES_VERSION, "retries": given}).encode()])
        return given
    if not path.exists():
        return DEFAULT_RETRIES
    try:
        stored = json.loads(path.read_bytes())
        version, retries = int(stored["version"]), int(stored["retries"])
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{path} is damaged; delete it, or set {RETRIES_VARIABLE}") from None
    if version > RETRIES_VERSION:
        raise InputError(f"{path} has version {version}; upgrade trialyard")
    return retries

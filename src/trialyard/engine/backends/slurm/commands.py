"""Calls `sbatch`, `squeue` and `scancel`. Nothing here needs `sacct` or Slurm's accounting."""

import asyncio
import contextlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trialyard.core.errors import InputError, TrialyardError
from trialyard.engine.config.cluster import JOB_VARIABLE, Slurm

TIMEOUT_SECONDS = 120  # Slurm's commands give up sooner by themselves, unless they hang
LOG = "slurm.log"  # the job's own output, in its folder
ONE_NODE = "--nodes=1"  # unless the user says otherwise, or --gpus 3 might be spread over two

# See "JOB STATE CODES" in squeue(1).
_QUEUED = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_ENDED = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "REVOKED", "TIMEOUT", "UNKNOWN"),
)
# The reasons with which a job waits for ever, though sbatch took it. See "JOB REASON CODES".
_NEVER_STARTS = re.compile(
    r"Partition(Time|Node)Limit|Invalid(Account|QOS)|DependencyNeverSatisfied|MaxMemPerLimit"
    r"|(QOS|Assoc)Max\w+PerJob(Limit)?"
)
_SUBMIT_LIMIT = re.compile(r"(Max|Grp)SubmitJob")
_CONTROLLER_BUSY = re.compile(
    r"Socket timed out|Unable to contact|temporarily|Zero Bytes|Connection refused|standby mode"
    r"|gives no answer"
)
# These describe the manager's own job or machine, or would hide jobs from `squeue` and `scancel`.
_NOT_INHERITED = re.compile(
    rf"SLURM(?!_(CONF|CONF_SERVER|CLUSTERS|JWT)$).*|(SQUEUE|SCANCEL)_.*|SBATCH_(ARRAY_INX|WAIT)"
    rf"|(CUDA|ROCR|HIP)_VISIBLE_DEVICES|TRIALYARD_MANAGER_PID|{JOB_VARIABLE}"
)


class SlurmError(TrialyardError):
    """One of Slurm's commands has failed, and the message is its own."""

    @property
    def is_temporary(self) -> bool:
        """Whether the same request may succeed later."""
        return bool(_SUBMIT_LIMIT.search(str(self)) or _CONTROLLER_BUSY.search(str(self)))


class JobStatus(NamedTuple):
    """What `squeue` says of a job. The defaults stand for one that it has forgotten."""

    id: str = ""
    state: str = "UNKNOWN"
    reason: str = ""
    nodes: str = ""
    time_limit: str = ""
    memory: str = ""

    @property
    def is_queued(self) -> bool:
        return self.state in _QUEUED

    @property
    def can_never_start(self) -> bool:
        return self.is_queued and bool(_NEVER_STARTS.fullmatch(self.reason))

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


def check_options(slurm: Slurm) -> None:
    """Raise InputError unless Slurm would run a job with these options. None is submitted."""
    if not shutil.which("sbatch"):
        raise InputError("--slurm needs sbatch, which is not on the PATH; use a login node")
    command = ["sbatch", "--test-only", "--wrap=true", ONE_NODE, *slurm.arguments]
    try:
        tried = subprocess.run(
            command,
            env=_inherited(os.environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"sbatch gives no answer in {TIMEOUT_SECONDS} s") from None
    if tried.returncode and not _SUBMIT_LIMIT.search(problem := _one_line(tried.stderr)):
        raise InputError(f"Slurm refuses a job with {slurm.options!r}: {problem}")


class Commands:
    """Slurm's commands, with the environment that the jobs inherit."""

    def __init__(self, slurm: Slurm, environment: Mapping[str, str]) -> None:
        self._slurm, self._environment = slurm, _inherited(environment)

    async def submit(self, name: str, folder: Path, command: list[str]) -> str:
        """Submit a job that runs `command` in `folder`, and return its id."""
        ours = ["--parsable", f"--job-name={name}", f"--chdir={folder}", "--open-mode=append"]
        ours += [f"--output={LOG}", f"--error={LOG}", f"--wrap=exec {shlex.join(command)}"]
        printed = await self._run("sbatch", *ours, ONE_NODE, *self._slurm.arguments)
        if not (ids := re.findall(r"^(\d+)(?:;\S+)?$", printed, re.MULTILINE)):
            raise SlurmError(f"sbatch named no job: {printed!r:.200}")
        return str(ids[-1])

    async def jobs_in(self, folder: Path) -> dict[str, JobStatus]:
        """Return the user's jobs that work in a subfolder of `folder`, by that subfolder's name.

        The folder tells our jobs from all others, even if an id was never stored or is used again.
        """
        selection = "--all", "--states=all", f"--user={os.getuid()}"
        printed = await self._run("squeue", *selection, "-h", "--format=%i|%T|%r|%N|%l|%m|%Z")
        rows = (line.rpartition(f"|{folder}/") for line in printed.splitlines())
        return {name: JobStatus(*row.split("|", 5)) for row, found, name in rows if found}

    async def cancel(self, ids: Iterable[str]) -> None:
        await self._run("scancel", "--quiet", *ids)

    async def _run(self, *command: str) -> str:
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        try:
            process = await asyncio.create_subprocess_exec(
                *command, env=self._environment, stdin=subprocess.DEVNULL, **pipes
            )
        except OSError as error:
            raise SlurmError(f"cannot run {command[0]}: {error.strerror}") from None
        try:
            stdout, stderr = await asyncio.wait_for(process.communicate(), TIMEOUT_SECONDS)
        except TimeoutError:
            raise SlurmError(f"{command[0]} gives no answer") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        if process.returncode:
            raise SlurmError(_one_line(stderr))
        return os.fsdecode(stdout)


def _inherited(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: x for name, x in environment.items() if not _NOT_INHERITED.fullmatch(name)}


def _one_line(stderr: bytes) -> str:
    lines = stderr.decode(errors="replace").splitlines()
    lines = [
        re.sub(r"^(\S+: )?(error: |allocation failure: )?", "", line).strip() for line in lines
    ]
    return "; ".join(line for line in lines if line and "--help" not in line)[:500]

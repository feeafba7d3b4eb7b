"""Parses `--ray` and `--slurm`, which send trials to a cluster, and writes them into commands.

Each trial's `trialyard-exec` may load this, so it imports little.
"""

import contextlib
import os
import re
import shlex

from trialyard.core.errors import InputError

FLAGS = ("--ray", "--cpus", "--gpus")
SLURM_FLAG = "--slurm"
JOB_VARIABLE = "TRIALYARD_SLURM_JOB"  # is set within a trial's batch job
SMALLEST_SHARE = 0.0001  # Ray's precision
_ADDRESS = re.compile(r"(?:ray://)?([\w.-]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", re.ASCII)
_PYTHON = re.compile(r"(?<![^\s;&|(])(?:[\w./~-]*/)?(?:trialyard-exec|python[\d.]*)(?=\s)")
# The options of sbatch that would keep us from following a job, with their short forms.
_RESERVED = {
    **{"--array": "-a", "--output": "-o", "--error": "-e", "--chdir": "-D", "--wait": "-W"},
    **{"--clusters": "-M", "--quiet": "-Q", "--wrap": "", "--test-only": ""},
}


class Cluster:
    """The address of a Ray cluster, and the resources that each trial needs there."""

    def __init__(self, address: str, cpus: float | None = None, gpus: float | None = None) -> None:
        found = _ADDRESS.fullmatch(address)
        if not found or not 0 < int(found[2]) < 65536:
            raise InputError(f"--ray takes HOST:PORT or ray://HOST:PORT, got {address!r}")
        self.address, self.host, self.port = address, found[1].strip("[]"), int(found[2])
        self.has_chosen_cpus = cpus is not None
        self.cpus, self.gpus = 1.0 if cpus is None else cpus, gpus or 0.0
        if not SMALLEST_SHARE <= self.cpus < 1e6:
            raise InputError(f"--cpus must be a number above 0, got {self.cpus:g}")
        check_gpu_amount(self.gpus)

    @property
    def is_client(self) -> bool:
        """Whether this machine may be outside the cluster."""
        return self.address.startswith("ray://")

    @property
    def needs(self) -> str:
        return amounts(self.cpus, self.gpus)

    def capacity(self, sizes: list[tuple[float, float]]) -> int:
        """Return how many trials fit at once on idle nodes with these numbers of CPUs and GPUs."""
        capacity = 0
        for cpus, gpus in sizes:
            fitting = int(cpus / self.cpus + 1e-9)
            if self.gpus >= 1:
                fitting = min(fitting, int(gpus // self.gpus))
            elif self.gpus:  # a share cannot span two GPUs
                fitting = min(fitting, int(gpus) * int(1 / self.gpus + 1e-9))
            capacity += fitting
        return capacity

    def flags(self) -> list[str]:
        cpus = ["--cpus", f"{self.cpus:g}"] if self.cpus != 1 else []
        gpus = ["--gpus", f"{self.gpus:g}"] if self.gpus else []
        return ["--ray", self.address, *cpus, *gpus]


def check_gpu_amount(gpus: float) -> None:
    if not (gpus == 0 or SMALLEST_SHARE <= gpus < 1 or gpus in range(10**4)):
        raise InputError(f"--gpus must be a whole number or a share of one, got {gpus:g}")


class Slurm:
    """The options of `sbatch` for each trial's job."""

    def __init__(self, options: str) -> None:
        try:
            self.options, self.arguments = options.strip(), shlex.split(options)
        except (ValueError, AttributeError):
            raise InputError(
                f"--slurm takes the options of sbatch as one text, such as '--time 60'; "
                f"got {options!r}"
            ) from None
        if self.arguments and not self.arguments[0].startswith("-"):
            raise InputError(
                f"--slurm takes the options of sbatch, such as '--partition gpu'; got {options!r}"
            )
        for word in self.arguments:
            name = word.partition("=")[0]  # which sbatch also takes shortened
            for long, short in _RESERVED.items():
                if word[:2] == short or (name.startswith("--") and long.startswith(name)):
                    why = (
                        "set SLURM_CLUSTERS" if short == "-M" else "trialyard runs each job itself"
                    )
                    raise InputError(f"--slurm cannot have {long}; {why}")

    def flags(self) -> list[str]:
        return [SLURM_FLAG, self.options]


def amounts(cpus: float, gpus: float) -> str:
    return f"{cpus:g} CPU{'s' * (cpus != 1)} and {gpus:g} GPU{'s' * (gpus != 1)}"


def chosen_cluster(address: str | None, cpus: float | None, gpus: float | None) -> Cluster | None:
    if address is not None:
        return Cluster(address, cpus, gpus)
    if cpus is not None:
        raise InputError("--cpus is a trial's need on a cluster; add --ray ADDRESS")
    return None


def split_flags(arguments: list[str]) -> tuple[Cluster, list[str]]:
    """Return the cluster that the first arguments name, and the rest, which are `python`'s."""
    given: dict[str, str] = {}
    rest, options = list(arguments), []
    while rest and rest[0].partition("=")[0] in (*FLAGS, "-u"):
        flag, equals, value = rest.pop(0).partition("=")
        if flag == "-u":
            options = [flag]
        elif equals or rest:
            given[flag] = value if equals else rest.pop(0)
        else:
            raise InputError(f"{flag} needs a value")
    cluster = chosen_cluster(given.get("--ray"), _number(given, "--cpus"), _number(given, "--gpus"))
    if (
        cluster is None
        or not rest
        or (rest[0].startswith("-") and (rest[0] != "-m" or not rest[1:]))
    ):
        raise InputError("usage: trialyard-exec --ray ADDRESS [--cpus N] [--gpus N] SCRIPT [ARGS]")
    return cluster, [*options, *rest]


def _number(given: dict[str, str], flag: str) -> float | None:
    try:
        return float(given[flag]) if flag in given else None
    except ValueError:
        raise InputError(f"{flag} must be a number, got {given[flag]!r}") from None


def chosen_place(
    slurm: str | None, ray: str | None, cpus: float | None = None, gpus: float | None = None
) -> Cluster | Slurm | None:
    """Return the one cluster that `--slurm` or `--ray` names, or None for this machine."""
    if slurm is None:
        return chosen_cluster(ray, cpus, gpus)
    if ray is not None:
        raise InputError("give --slurm or --ray, not both")
    if cpus is not None or gpus is not None:
        raise InputError("put a trial's needs into --slurm, as in '--cpus-per-task 4 --gpus 1'")
    return Slurm(slurm)


def split_slurm_flag(arguments: list[str]) -> tuple[Slurm | None, list[str]]:
    """Return the options that the first arguments give `--slurm`, if any, and the rest."""
    start = int(arguments[:1] == ["-u"])
    flag, equals, value = "".join(arguments[start : start + 1]).partition("=")
    if flag != SLURM_FLAG:
        return None, arguments
    rest = arguments[start + 1 :]
    value = value if equals or not rest else rest.pop(0)
    if rest in ([], ["--"]) or rest[0].startswith((*FLAGS, SLURM_FLAG)):
        raise InputError("usage: trialyard-exec --slurm 'OPTIONS OF SBATCH' SCRIPT [ARGS]")
    return Slurm(value), rest if rest[0] == "--" else arguments[:start] + rest


def slurm_of(command: str) -> Slurm | None:
    """Return the options of a trial command's `trialyard-exec --slurm`, if it has one."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words: list[str] = []
    with contextlib.suppress(ValueError):  # the shell will name an open quote
        words += lexer
    for place, word in enumerate(words):
        is_launcher = os.path.basename(word) == "trialyard-exec"
        if is_launcher and (slurm := split_slurm_flag(words[place + 1 :])[0]):
            return slurm
    return None


def _is_plain(python: re.Match[str]) -> bool:
    """Return whether this Python is the search's own, and the first word of the command."""
    return python.start() == 0 and python[0] in ("trialyard-exec", "python", "python3")


def on_cluster(command: str, cluster: Cluster | Slurm) -> str:
    """Return a trial command with `trialyard-exec` and the cluster's flags for its Python."""
    launcher, flag = shlex.join(["trialyard-exec", *cluster.flags()]), cluster.flags()[0]
    found = list(_PYTHON.finditer(command))
    for one in found:
        if own := re.match(r"(?:\s+-u)?\s+--(ray|slurm|cpus|gpus)\b", command[one.end() :]):
            raise InputError(
                f"the trialCommand has its own --{own[1]}; change it there, or remove it"
            )
    # A job can run any command, and on a shared disk a Python's path means that very Python.
    if isinstance(cluster, Slurm) and not (len(found) == 1 and _is_plain(found[0])):
        return f"{launcher} -- bash -c {shlex.quote(command)}"
    if len(found) != 1:
        raise InputError(
            f"{flag} needs a trialCommand that runs python or trialyard-exec once; in this one, "
            f"write `{launcher}` where it belongs"
        )
    return command[: found[0].start()] + launcher + command[found[0].end() :]

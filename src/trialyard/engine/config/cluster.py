"""Parses `--ray`, `--cpus` and `--gpus`. Each trial's proxy loads this, so it imports little."""

import re

from trialyard.core.errors import InputError

FLAGS = ("--ray", "--cpus", "--gpus")
SMALLEST_SHARE = 0.0001  # Ray's precision
_ADDRESS = re.compile(r"(?:ray://)?([\w.-]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", re.ASCII)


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

"""How long OpenMP's threads spin while they wait for each other."""

import os

SPINS = "3000"  # a hundredth of libgomp's default


def shorten_spins(_: object = None) -> None:
    """On a busy machine, a thread that spins keeps the one that it waits for off the cores.

    libgomp reads this as torch loads it. A search's trials inherit it.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", SPINS)

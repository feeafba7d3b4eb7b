"""The CPU that the tuner and the assessor take for 300 and for 3,000 trials."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # as the manager runs a tuner

import logging
import math
import time

from benchmarks.common import print_table
from tests.simulation import ManagedSearch
from trialyard.search import Assessor, Tuner

KINDS = [("uniform", [0, 1]), ("loguniform", [0.001, 1]), ("choice", list("abcde"))]
SPECS = [{"_type": kind, "_value": values} for kind, values in KINDS]
SPACE = {f"x{number}": SPECS[number % 3] for number in range(7)}


def measure(epochs, trials):
    """Return the seconds spent in the dispatcher, which calls the tuner and the assessor."""

    def train(point):
        miss = sum((x - 0.3) ** 2 if isinstance(x, float) else x != "c" for x in point.values())
        return [-miss - math.exp(-epoch / 5) for epoch in range(epochs)]

    search = ManagedSearch(SPACE, train, Tuner(seed=0), Assessor(), workers=4, trials=trials)
    spent = []

    def timed(method):
        def call(*arguments):
            started = time.process_time()
            method(*arguments)
            spent.append(time.process_time() - started)

        return call

    for name in ("process_command", "handle_decide"):
        setattr(search.dispatcher, name, timed(getattr(search.dispatcher, name)))
    search.run()
    return sum(spent)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    measure(20, 10)  # loads SciPy
    rows = []
    for epochs in (1, 20):
        rows.append({"Reports of a whole trial": epochs})
        for trials in (300, 3000):
            seconds = measure(epochs, trials)
            rows[-1][f"{trials:,} trials"] = (
                f"{seconds:.1f} s, {1000 * seconds / trials:.1f} ms each"
            )
    print_table(rows)

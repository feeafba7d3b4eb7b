"""The time of one suggestion, through NNI's dispatcher, after 1,000 trials."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # as the manager runs a tuner

import logging
import math
import statistics
import time

from nni.algorithms.hpo.tpe_tuner import TpeTuner

from benchmarks.common import print_table
from tests.simulation import Search
from trialyard.search import Assessor, Tuner


def train(point):
    miss = sum(
        (value - 0.3) ** 2 if isinstance(value, float) else value != "c" for value in point.values()
    )
    return [-miss - math.exp(-epoch / 5) for epoch in range(20)]


def measure(name, tuner, parameters):
    kinds = [("uniform", [0, 1]), ("loguniform", [0.001, 1]), ("choice", list("abcde"))]
    specs = [{"_type": kind, "_value": values} for kind, values in kinds]
    space = {f"x{number}": specs[number % 3] for number in range(parameters)}
    search = Search(space, train, tuner, Assessor("maximize"), workers=4).run(trials=1000)
    milliseconds = []
    for _ in range(50):
        started = time.perf_counter()
        search.dispatcher.handle_request_trial_jobs(1)
        milliseconds.append(1000 * (time.perf_counter() - started))
        search.run(trials=len(search.trials))
    return {
        "Tuner": name,
        "Parameters": parameters,
        "Median, ms": f"{statistics.median(milliseconds):.0f}",
        "Slowest of 50, ms": f"{max(milliseconds):.0f}",
    }


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    tuners = {"trialyard": Tuner, "NNI's TPE": TpeTuner}
    print_table(
        [
            measure(name, tuner(optimize_mode="maximize", seed=0), parameters)
            for parameters in (7, 30)
            for name, tuner in tuners.items()
        ]
    )

"""Sleeping trials with Ray Tune on a running cluster, with its actors reused and its logs off."""

import json
import os
import sys
import time

os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"

import ray
from ray import tune

address, count, concurrency, seconds = sys.argv[1], *map(int, sys.argv[2:4]), float(sys.argv[4])
os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(concurrency)


def objective(config):
    started = time.time()
    time.sleep(seconds)
    tune.report({"default": config["x"], "started": started, "ended": time.time()})


ray.init(address, log_to_driver=False)
results = tune.Tuner(
    objective,
    param_space={"x": tune.grid_search(list(range(count)))},
    tune_config=tune.TuneConfig(reuse_actors=True),  # the cluster's CPUs set the concurrency
    run_config=tune.RunConfig(storage_path=os.path.abspath("ray"), verbose=0),
).fit()
with open("spans.json", "w") as file:
    json.dump([[one.metrics["started"], one.metrics["ended"]] for one in results], file)

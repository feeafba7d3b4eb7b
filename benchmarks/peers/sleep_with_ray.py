"""Sleeping trials with Ray Tune on a running cluster, with its actors reused and its logs off."""

import json
import os
import sys

os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"

import ray
import sleeping
from ray import tune

address, count, gate, concurrency, seconds = sys.argv[1:]
os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = concurrency
ray.cloudpickle.register_pickle_by_value(sleeping)  # the workers cannot import it


def objective(config):
    tune.report(sleeping.sleep(config["x"], gate, concurrency, seconds))


ray.init(address, log_to_driver=False)
results = tune.Tuner(
    objective,
    param_space={"x": tune.grid_search(list(range(int(count))))},
    tune_config=tune.TuneConfig(reuse_actors=True),  # the cluster's CPUs set the concurrency
    run_config=tune.RunConfig(storage_path=os.path.abspath("ray"), verbose=0),
).fit()
with open("spans.json", "w") as file:
    json.dump([[one.metrics["started"], one.metrics["ended"]] for one in results], file)

"""Ray Tune with its actors reused and its dashboard off."""

import json
import os
import sys

import ray
from ray import tune

loop, points, folder = sys.argv[1], json.loads(sys.argv[2]), os.getcwd()


def objective(config):
    import loops

    os.chdir(folder)
    loops.run(loop, config["point"], lambda score, _: tune.report({"accuracy": score}))


ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
tune.Tuner(
    objective,
    param_space={"point": tune.grid_search(points)},
    tune_config=tune.TuneConfig(reuse_actors=True),
    run_config=tune.RunConfig(storage_path=os.path.join(folder, "ray"), verbose=0),
).fit()

"""Recorded learning curves. A point of the space gets the curve of the nearest recorded run."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd

FAMILIES = ("taskset", "boosting", "lcbench", "lengths")
SHORTEST, LONGEST = 5, 50  # steps, where a parameter sets a run's length
LCBENCH_RUNS, LCBENCH_STEPS = 1000, 52
LCBENCH_SPACE = {  # in the order of the surrogate's inputs
    "batch_size": {"_type": "qloguniform", "_value": [16, 512, 1]},
    "learning_rate": {"_type": "loguniform", "_value": [1e-4, 0.1]},
    "momentum": {"_type": "uniform", "_value": [0.1, 0.99]},
    "weight_decay": {"_type": "uniform", "_value": [1e-5, 0.1]},
    "num_layers": {"_type": "randint", "_value": [1, 6]},
    "max_units": {"_type": "qloguniform", "_value": [64, 1024, 1]},
    "max_dropout": {"_type": "uniform", "_value": [0, 1]},
}


def bounds(spec):
    low, high = spec["_value"][:2]
    return low, high - (spec["_type"] == "randint")


def is_log(spec):
    return "log" in spec["_type"]


def is_whole(spec):
    return spec["_type"] in ("randint", "qloguniform")


@dataclass
class Task:
    name: str
    space: dict
    points: np.ndarray  # a row for each run, a column for each parameter
    losses: np.ndarray  # a row for each run, a column for each step; NaN once it has diverged

    def __post_init__(self):
        self._logs = np.array(list(map(is_log, self.space.values())))
        self._ends = self._scaled(np.array(list(map(bounds, self.space.values())), float).T)
        self.cube = self._in_cube(self.points)
        self.steps = self.losses.shape[1]
        finals = np.where(np.isfinite(self.losses).all(1), self.losses[:, -1], np.inf)
        self.best, self.median = finals.min(), np.median(finals)

    def _scaled(self, points):
        return np.where(self._logs, np.log(points.clip(1e-300)), points)

    def _in_cube(self, points):
        return (self._scaled(points) - self._ends[0]) / (self._ends[1] - self._ends[0])

    def curve(self, point):
        row = self._in_cube(np.array([point[name] for name in self.space], float))
        return self.losses[((self.cube - row) ** 2).sum(1).argmin()].tolist()

    def regret(self, loss):
        """0 for the best recorded run, and 1 for the median or worse."""
        return float(min(1, (loss - self.best) / (self.median - self.best)))


class TaskWithLengths:
    """A task with one more parameter, `steps`, after which a run ends with its loss there."""

    def __init__(self, task):
        self.name, self.steps, self._task = task.name, LONGEST, task
        lengths = {"_type": "qloguniform", "_value": [SHORTEST, LONGEST, 1]}
        self.space = task.space | {"steps": lengths}
        drawn = _draws(lengths, np.random.default_rng(0)).astype(int)
        self.best = task.losses[:, SHORTEST - 1 : LONGEST].min()
        self.median = np.median(task.losses[np.arange(len(drawn)), drawn - 1])

    def curve(self, point):
        return self._task.curve(point)[: point["steps"]]

    regret = Task.regret


def load(folder, family):
    """Return a family's tasks."""
    if family == "lengths":
        tasks = load(folder, "boosting")
        return list(map(TaskWithLengths, tasks + load(folder, "lcbench")[: len(tasks)]))
    if family == "lcbench":
        return list(_snapped_lcbench(folder / "lcbench"))
    space, tasks = json.loads((folder / "curves" / family / "space.json").read_text()), []
    for path in sorted((folder / "curves" / family).glob("*.csv.gz")):
        runs = pd.read_csv(path)
        losses = runs.filter(regex=r"^loss_\d+$").to_numpy()
        tasks.append(Task(path.name.partition(".")[0], space, runs[list(space)].to_numpy(), losses))
    return tasks


def _snapped_lcbench(folder):
    """The surrogate scores its corners above any real run, so only fixed random points count."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    model = onnxruntime.InferenceSession(folder / "model.onnx", options)
    codes = json.loads((folder / "encoding.json").read_text())["OpenML_task_id"]
    names = json.loads((folder / "config_space.json").read_text())["hyperparameters"][0]["choices"]
    for name in names[::2]:  # the others are held back
        rng = np.random.default_rng(codes[name])
        points = np.column_stack([_draws(spec, rng) for spec in LCBENCH_SPACE.values()])
        steps = np.tile(np.arange(1, LCBENCH_STEPS + 1), LCBENCH_RUNS)
        inputs = np.column_stack([steps, points.repeat(LCBENCH_STEPS, 0)]).astype(np.float32)
        task = np.full((len(inputs), 1), codes[name], np.int32)
        accuracies = model.run(None, {"x_cat": task, "x_cont": inputs})[0][:, 1]
        yield Task(name, LCBENCH_SPACE, points, 100 - accuracies.reshape(LCBENCH_RUNS, -1))


def _draws(spec, rng):
    low, high = spec["_value"][:2]
    if spec["_type"] == "randint":
        return rng.integers(low, high, LCBENCH_RUNS)
    shares = rng.random(LCBENCH_RUNS)
    values = low * (high / low) ** shares if is_log(spec) else low + (high - low) * shares
    return values.round() if is_whole(spec) else values

"""The LCBench surrogate: the learning curve of any configuration of an MLP, on several tasks."""

import json
import random

import numpy as np
import onnxruntime

EPOCHS = 52
SPACE = {  # in the order of the surrogate's inputs
    "batch_size": {"_type": "qloguniform", "_value": [16, 512, 1]},
    "learning_rate": {"_type": "loguniform", "_value": [1e-4, 0.1]},
    "momentum": {"_type": "uniform", "_value": [0.1, 0.99]},
    "weight_decay": {"_type": "uniform", "_value": [1e-5, 0.1]},
    "num_layers": {"_type": "randint", "_value": [1, 6]},
    "max_units": {"_type": "qloguniform", "_value": [64, 1024, 1]},
    "max_dropout": {"_type": "uniform", "_value": [0, 1]},
}


def task_ids(folder):
    """Every second task. The others are held out: nothing here was tuned on them."""
    return json.loads((folder / "config_space.json").read_text())["hyperparameters"][0]["choices"][
        ::2
    ]


def value_at(name, share):
    kind, (low, high, *_) = SPACE[name]["_type"], SPACE[name]["_value"]
    value = low * (high / low) ** share if "log" in kind else low + (high - low) * share
    return int(value) if kind == "randint" else round(value) if kind[0] == "q" else value


class Task:
    """With `categorical`, all parameters but the learning rate are five words in no order."""

    def __init__(self, folder, task_id, categorical=False):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.model = onnxruntime.InferenceSession(folder / "model.onnx", options)
        self.code = json.loads((folder / "encoding.json").read_text())["OpenML_task_id"][task_id]
        self.space, self.words = dict(SPACE), {}
        rng = random.Random(0)
        for name in SPACE if categorical else ():
            if name != "learning_rate":
                shares = rng.sample([0.1, 0.3, 0.5, 0.7, 0.9], 5)
                words = {f"{name}-{n}": value_at(name, share) for n, share in enumerate(shares)}
                self.space[name] = {"_type": "choice", "_value": list(words)}
                self.words |= words
        finals = self._accuracy([[EPOCHS, *self._inputs(self._draw(rng))] for _ in range(2000)])
        self.best, self.median = max(finals), np.median(finals)

    def _draw(self, rng):
        return {
            name: rng.choice(spec["_value"])
            if spec["_type"] == "choice"
            else value_at(name, rng.random())
            for name, spec in self.space.items()
        }

    def _inputs(self, point):
        return [self.words.get(point[name], point[name]) for name in SPACE]

    def _accuracy(self, rows):
        task = np.full((len(rows), 1), self.code, np.int32)
        return self.model.run(None, {"x_cat": task, "x_cont": np.float32(rows)})[0][:, 1].tolist()

    def curve(self, point):
        return self._accuracy([[epoch + 1, *self._inputs(point)] for epoch in range(EPOCHS)])

    def regret(self, accuracy):
        """0 for the best of 2,000 random configurations, and 1 for their median."""
        return (self.best - accuracy) / (self.best - self.median)

"""Writes experiment folders row by row, for states that a real search reaches only by chance."""

import contextlib
import json
import math
import random
import re
import sqlite3
from pathlib import Path

STOCK = (Path(__file__).parents[1] / "engine/nni_fixes/stock_experiment.sql").read_text()
SCHEMA = "".join(re.findall(r"CREATE [^;]+;", STOCK))
START = 1_800_000_000_000


class Stored:
    """Times are in seconds since the experiment's start."""

    def __init__(self, folder, direction="maximize", **config):
        self.folder = Path(folder)
        self.database = self.folder / "db/nni.sqlite"
        self.config = {"tuner": {"name": "TPE", "classArgs": {"optimize_mode": direction}}} | config
        self.events, self.metrics, self.count = [], [], 0

    def event(self, when, id_, status, data=None, number=None, message=None):
        data = None if data is None else json.dumps(data)
        self.events.append((START + int(when * 1000), id_, status, data, None, number, message, ""))

    def metric(self, when, id_, parameter_id, kind, sequence, value):
        data = json.dumps(json.dumps(value))
        self.metrics.append(
            (START + int(when * 1000), id_, str(parameter_id), kind, sequence, data)
        )

    def start(self, when, id_, parameter_id, parameters):
        issued = {"parameter_id": parameter_id, "parameters": parameters}
        self.event(when, id_, "RUNNING", issued, self.count)
        self.count += 1

    def trial(self, parameters, final=None, curve=(), status="SUCCEEDED", message=None):
        """One that ran for a second, after the one before."""
        number = self.count
        id_ = f"t{number}"
        self.start(number, id_, number, parameters)
        for sequence, value in enumerate(curve):
            self.metric(number + 0.5, id_, number, "PERIODICAL", sequence, value)
        if final is not None:
            self.metric(number + 0.9, id_, number, "FINAL", 0, final)
        if status != "RUNNING":
            self.event(number + 1, id_, status, message=message)
        return self.folder / "environments/local-env/trials" / id_

    def save(self):
        self.database.parent.mkdir(parents=True, exist_ok=True)
        profile = (json.dumps(self.config), self.folder.name, 0, START, None, None, self.count, 1)
        with contextlib.closing(sqlite3.connect(self.database)) as db, db:
            db.executescript(f"pragma synchronous = off; {SCHEMA}")
            db.execute("insert into ExperimentProfile values (?,?,?,?,?,?,?,?)", profile)
        self.saved = 0, 0
        return self.save_news()

    def save_news(self):
        """Adds the rows that have come since the last save, as a running search does."""
        events, metrics = self.events[self.saved[0] :], self.metrics[self.saved[1] :]
        with contextlib.closing(sqlite3.connect(self.database, timeout=60)) as db, db:
            db.execute("pragma synchronous = off")
            db.executemany("insert into TrialJobEvent values (?,?,?,?,?,?,?,?)", events)
            db.executemany("insert into MetricData values (?,?,?,?,?,?)", metrics)
        self.saved = len(self.events), len(self.metrics)
        return self.folder


def stored_rerun(folder, scores, search="search", name="digits"):
    """`scores` has a list for each candidate, by its number, which is also its parameter `x`."""
    origin = {"experiment": search, "trials": list(scores), "scores": [x / 20 for x in scores]}
    arguments = {"points": [{"x": x} for x in scores], "first_seed": 1000, "seed_parameters": []}
    tuner = {
        "className": "trialyard.sweep.rerun_tuner.RerunTuner",
        "classArgs": arguments | {"origin": origin, "optimize_mode": "maximize"},
    }
    stored = Stored(folder, experimentName=f"{name} rerun", tuner=tuner)
    for on_one_seed in zip(*scores.values(), strict=True):
        for x, score in zip(scores, on_one_seed, strict=True):
            stored.trial({"x": x}, score, [score / 2, score])
    return stored


def simulated_search(folder, trials, epochs=20):
    """Made-up scores that depend mostly on `lr`, less on `width`, and not on `momentum`."""
    space = {
        "lr": {"_type": "loguniform", "_value": [1e-4, 1]},
        "momentum": {"_type": "uniform", "_value": [0, 1]},
        "width": {"_type": "choice", "_value": [32, 64, 128, 256]},
        "optimizer": {"_type": "choice", "_value": ["sgd", "adam"]},
    }
    stored = Stored(folder, searchSpace=space, trialCommand="python train.py")
    draw = random.Random(0)
    for number in range(trials):
        point = {"lr": 10 ** draw.uniform(-4, 0), "momentum": draw.random()}
        point |= {name: draw.choice(space[name]["_value"]) for name in ("width", "optimizer")}
        top = 0.9 - 0.05 * (math.log10(point["lr"]) + 2) ** 2 - 2 / point["width"]
        scores = [top * (1 - 0.5**epoch) + draw.gauss(0, 0.003) for epoch in range(1, epochs + 1)]
        curve = [{"default": x, "val_loss": 1 - x, "train_loss": 0.95 - x} for x in scores]
        if number % 50 == 49:
            message = f"Exit code 1.\nMemoryError: asked for {number} MB"
            stored.trial(point, None, curve, "FAILED", message)
        else:
            stored.trial(point, curve[-1], curve)
    return stored

"""Real searches, from the command until a finished trial has a target validation accuracy.

`fashion` is the shipped experiment, and `convnet` a sweep of an unedited script. Optuna's TPE with
Hyperband searches the same space with the same training loop, also with two workers.
"""

import argparse
import functools
import json
import math
import shutil
import sqlite3
import statistics
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import yaml

from benchmarks.common import PEERS, isolate, print_table, temporary_lab
from benchmarks.eight_trials import write_for_torchvision
from tests.harness import ROOT
from trialyard.core.objective import score_of

TARGETS = {"fashion": (0.87, 0.88), "convnet": (0.88, 0.89)}  # one on the way, and the last
CONVNET_SPACE = [
    "--lr=loguniform(1e-4,1)",
    "--momentum=uniform(0,0.99)",
    "--weight-decay=loguniform(1e-6,0.1)",
    "--dropout=uniform(0,0.8)",
    "--channels=logint(4,32)",
]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
SPACE = json.loads((ROOT / "search_spaces/fashion.json").read_text())
MAXIMIZE = {"optimize_mode": "maximize"}


def watch(read_results, started, limit, target):
    """Return the (seconds, score) of each finished trial, up to the target or the limit."""
    while True:
        time.sleep(1)
        results = [(moment - started, score) for moment, score in read_results()]
        if time.time() > started + limit or any(score >= target for _, score in results):
            return [(seconds, score) for seconds, score in results if seconds <= limit]


def stored_results(lab):
    """Return when each trial of the lab's experiment finished, and its score."""
    query, rows = "select timestamp, data from MetricData where type = 'FINAL'", []
    for path in {path.resolve() for path in lab.home.glob("nni-experiments/*/db/nni.sqlite")}:
        # A database that is still being made lacks the table.
        with closing(sqlite3.connect(path)) as database, suppress(sqlite3.OperationalError):
            rows += database.execute(query)
    scores = [(at / 1000, score_of(json.loads(json.loads(data)))) for at, data in rows]
    return [(at, score) for at, score in scores if math.isfinite(score)]


def noted_results(lab):
    return map(json.loads, (lab.folder / "results.jsonl").read_text().splitlines())


def ours(lab, task, seed):
    """Neither search is told a limit, since each runs until it has reached the target."""
    if task == "fashion":
        tuner = yaml.safe_load((ROOT / "experiments/fashion.yml").read_text())["tuner"]
        tuner["classArgs"]["seed"] = seed
        lab.start_shipped("fashion", tuner=tuner, maxTrialNumber=10_000)
    else:
        options = ["--maximize", "val_acc", "--jobs", 2, "--trials", 10_000, "--seed", seed]
        command = [lab.programs / "python", lab.folder / "convnet.py", *CONVNET_SPACE]
        lab.spawn("trialyard", "sweep", *options, "--", *command, **QUIET)


def optuna(lab, task, seed, loop="trialyard"):
    lab.spawn("python", PEERS / "optuna_search.py", task, seed, loop, **QUIET)


def stock_nni(lab, task, seed):
    assert task == "fashion", "stock NNI cannot tune an unedited script"
    lab.create(
        space=SPACE,
        trialCommand=f"""python '{PEERS}/with_nni.py' tutorial '{{"epochs": 5}}'""",
        trialConcurrency=2,
        tuner={"name": "TPE", "classArgs": MAXIMIZE | {"seed": seed}},
        assessor={"name": "Medianstop", "classArgs": MAXIMIZE},
    )


CONTESTANTS = {
    "trialyard": ours,
    "Optuna": optuna,
    "Optuna, tutorial": functools.partial(optuna, loop="tutorial"),
    "stock NNI": stock_nni,
}


def run_search(name, task, seed, limit):
    is_peer = name != "trialyard"
    with temporary_lab(stock=is_peer) as lab:
        write_for_torchvision(lab.folder / "data/FashionMNIST/raw")
        shutil.copy(PEERS / "convnet.py", lab.folder)
        lab.write("results.jsonl", "")
        if is_peer:
            lab.env["PYTHONPATH"] = str(PEERS)
        started = time.time()
        CONTESTANTS[name](lab, task, seed)
        read = functools.partial(noted_results if is_peer else stored_results, lab)
        return watch(read, started, limit, TARGETS[task][-1])


def seconds_to(accuracy, search):
    return min((at for at, score in search["results"] if score >= accuracy), default=math.inf)


def best_by(moment, search):
    return max((score for at, score in search["results"] if at <= moment), default=0)


def plot(runs, target, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for index, (name, searches) in enumerate(runs.items()):
        moments = range(min(search["limit"] for search in searches) + 1)
        curves = [[best_by(moment, search) for moment in moments] for search in searches]
        for curve in curves:
            axes.plot(moments, curve, color=f"C{index}", alpha=0.25, linewidth=0.8)
        median = list(map(statistics.median, zip(*curves, strict=True)))
        axes.plot(moments, median, color=f"C{index}", linewidth=2.2, label=name)
    axes.axhline(target, color="grey", linestyle=":")
    axes.set(xlabel="Seconds since the command", ylabel="Best validation accuracy")
    axes.set(xlim=(0, None), ylim=(target - 0.04, target + 0.01))
    axes.set_title(f"Median of the seeds in bold; a search ends at {target}", fontsize=10)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def row(name, searches, targets):
    limit = min(search["limit"] for search in searches)

    def shown(seconds):
        return f"{seconds:.0f}" if seconds <= limit else f"over {limit}"

    cells = {"Search": name}
    for accuracy in targets:
        times = [seconds_to(accuracy, search) for search in searches]
        cells[f"Median seconds to {accuracy}"] = shown(statistics.median(times))
        cells[f"To {accuracy}, by seed"] = ", ".join(map(shown, times))
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=TARGETS, default="fashion")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--limit", type=int, default=280, help="seconds for each new search")
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=["trialyard", "Optuna"])
    parser.add_argument("--keep", type=Path, help="save one task's searches, and skip saved ones")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    isolate()
    kept = json.loads(args.keep.read_text()) if args.keep and args.keep.exists() else {}
    for seed in range(args.seeds):
        for name in args.only:
            if str(seed) not in kept.setdefault(name, {}):
                results = run_search(name, args.task, seed, args.limit)
                kept[name][str(seed)] = {"limit": args.limit, "results": results}
                if args.keep:
                    args.keep.write_text(json.dumps(kept))
    runs = {name: list(kept[name].values()) for name in args.only}
    print_table([row(name, searches, TARGETS[args.task]) for name, searches in runs.items()])
    if args.plot:
        plot(runs, TARGETS[args.task][-1], args.plot)

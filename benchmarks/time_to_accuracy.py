"""The Fashion search, from the command until a finished trial has 0.88 validation accuracy."""

import argparse
import json
import math
import statistics
import subprocess
import time
from pathlib import Path

import yaml

from benchmarks.common import PEERS, isolate, print_table, temporary_lab
from benchmarks.eight_trials import write_for_torchvision
from tests.harness import ROOT

TARGET, ON_THE_WAY = 0.88, 0.87
SPACE = json.loads((ROOT / "search_spaces/fashion.json").read_text())
MAXIMIZE = {"optimize_mode": "maximize"}


def watch(read_results, started, limit):
    """The (seconds, score) of each finished trial, up to the target or the limit."""
    while True:
        time.sleep(1)
        results = [(moment - started, score) for moment, score in read_results()]
        if time.time() > started + limit or any(score >= TARGET for _, score in results):
            return [(seconds, score) for seconds, score in results if seconds <= limit]


def ours(seed, limit):
    tuner = yaml.safe_load((ROOT / "experiments/fashion.yml").read_text())["tuner"]
    tuner["classArgs"]["seed"] = seed

    def read_results():
        rows = experiment.query("select timestamp, data from MetricData where type = 'FINAL'")
        scores = [(at / 1000, json.loads(json.loads(data))["default"]) for at, data in rows]
        return [(at, score) for at, score in scores if math.isfinite(score)]

    with temporary_lab() as lab:
        started = time.time()
        experiment = lab.start_shipped("fashion", tuner=tuner, maxTrialNumber=10_000)
        return watch(read_results, started, limit)


def peer(start):
    def search(seed, limit):
        with temporary_lab(stock=True) as lab:
            write_for_torchvision(lab.folder / "data/FashionMNIST/raw")
            lab.env["PYTHONPATH"] = str(PEERS)
            results = lab.write("results.jsonl", "")
            started = time.time()
            start(lab, seed)
            return watch(lambda: map(json.loads, results.read_text().splitlines()), started, limit)

    return search


def stock_nni(lab, seed):
    lab.create(
        space=SPACE,
        trialCommand=f"""python '{PEERS}/with_nni.py' tutorial '{{"epochs": 5}}'""",
        trialConcurrency=2,
        tuner={"name": "TPE", "classArgs": MAXIMIZE | {"seed": seed}},
        assessor={"name": "Medianstop", "classArgs": MAXIMIZE},
    )


def optuna(lab, seed):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    lab.spawn("python", PEERS / "optuna_search.py", seed, **quiet)


CONTESTANTS = {"trialyard": ours, "Optuna": peer(optuna), "stock NNI": peer(stock_nni)}


def seconds_to(accuracy, search):
    return min((at for at, score in search["results"] if score >= accuracy), default=math.inf)


def best_by(moment, search):
    return max((score for at, score in search["results"] if at <= moment), default=0)


def plot(runs, path):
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
    axes.axhline(TARGET, color="grey", linestyle=":")
    axes.set(xlabel="Seconds since the command", ylabel="Best validation accuracy")
    axes.set(xlim=(0, None), ylim=(0.84, 0.89))
    axes.set_title("Median of the seeds in bold; a search ends when it reaches 0.88", fontsize=10)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def row(name, searches):
    limit = min(search["limit"] for search in searches)

    def shown(seconds):
        return f"{seconds:.0f}" if seconds <= limit else f"over {limit}"

    cells = {"Search": name}
    for accuracy in (ON_THE_WAY, TARGET):
        times = [seconds_to(accuracy, search) for search in searches]
        cells[f"Median seconds to {accuracy}"] = shown(statistics.median(times))
        cells[f"To {accuracy}, by seed"] = ", ".join(map(shown, times))
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--limit", type=int, default=280, help="seconds for each new search")
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=["trialyard", "Optuna"])
    parser.add_argument("--keep", type=Path, help="save the searches here, and skip saved ones")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    isolate()
    kept = json.loads(args.keep.read_text()) if args.keep and args.keep.exists() else {}
    for seed in range(args.seeds):
        for name in args.only:
            if str(seed) not in kept.setdefault(name, {}):
                results = CONTESTANTS[name](seed, args.limit)
                kept[name][str(seed)] = {"limit": args.limit, "results": results}
                if args.keep:
                    args.keep.write_text(json.dumps(kept))
    runs = {name: list(kept[name].values()) for name in args.only}
    print_table([row(name, searches) for name, searches in runs.items()])
    if args.plot:
        plot(runs, args.plot)

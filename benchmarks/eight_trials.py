"""The eight reference trials, two at a time, from the command to the last result."""

import argparse
import json
import statistics
import struct
import sys
import time
from functools import partial

from benchmarks.common import PEERS, isolate, print_table, temporary_lab
from tests.harness import ROOT, choice

FEATURES, RATES = (128, 256, 512, 1024), (0.01, 0.03)
SPACE = {"features": choice(*FEATURES), "lr": choice(*RATES)}
POINTS = json.dumps([{"features": features, "lr": lr} for features in FEATURES for lr in RATES])


def write_for_torchvision(folder):
    """Fashion-MNIST as the IDX files that torchvision would have downloaded."""
    import torch

    from trialyard.data import load

    data = load("fashion-mnist")
    folder.mkdir(parents=True)
    for name, splits in {"train": [data.train, data.validation], "t10k": [data.test]}.items():
        images = torch.cat([split.inputs for split in splits]).squeeze(1)
        labels = torch.cat([split.targets for split in splits]).byte()
        for kind, array in {"images-idx3": images, "labels-idx1": labels}.items():
            header = struct.pack(f">{array.ndim + 1}i", 0x800 + array.ndim, *array.shape)
            (folder / f"{name}-{kind}-ubyte").write_bytes(header + array.numpy().tobytes())


def through_nnictl(lab, command):
    config = lab.config("", SPACE, trialCommand=command, trialConcurrency=2, maxTrialNumber=8)
    started = time.time()
    experiment = lab.start(config)
    finals = "select timestamp from MetricData where type = 'FINAL'"
    while len(experiment.query(finals)) < 8 and experiment.status() not in ("DONE", "ERROR"):
        time.sleep(1)  # seldom, to leave the cores to the trials
    scores = [trial.final for trial in experiment.wait()]
    best = max(score["default"] if isinstance(score, dict) else score for score in scores)
    return max(experiment.query(finals))[0] / 1000 - started, best


def ours():
    with temporary_lab() as lab:
        flags = "--momentum 0.9 --batch-size 64 --epochs 3"
        return through_nnictl(lab, f"trialyard-exec '{ROOT}/trials/fashion.py' {flags}")


def peer(name, loop):
    with temporary_lab(stock=True) as lab:
        write_for_torchvision(lab.folder / "data/FashionMNIST/raw")
        lab.env.update(PYTHONPATH=str(PEERS), RAY_USAGE_STATS_ENABLED="0")
        if name == "nni":
            return through_nnictl(lab, f"python '{PEERS}/with_nni.py' {loop}")
        started = time.time()
        lab.run("python", PEERS / f"with_{name}.py", loop, POINTS, timeout=3600)
        lines = (lab.folder / "results.jsonl").read_text().splitlines()
        times, scores = zip(*map(json.loads, lines), strict=True)
        assert len(scores) == 8
        return max(times) - started, max(scores)


CONTESTANTS = {"trialyard": ours} | {
    f"{name}-{loop}": partial(peer, name, loop)
    for loop in ("trialyard", "tutorial")
    for name in ("optuna", "nni", "ray")
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    args = parser.parse_args()
    isolate()
    runs = {name: [] for name in args.only}
    repeated = list(runs)
    for _ in range(args.repeats):
        for name in repeated:  # in turn, so that a drifting machine treats all alike
            runs[name].append(CONTESTANTS[name]())
            print(name, runs[name][-1], file=sys.stderr, flush=True)
        # The tutorial loop is slow, and only the fastest peer on it sets the bar.
        slower = sorted((name for name in runs if "tutorial" in name), key=runs.get)[1:]
        repeated = [name for name in repeated if name not in slower]
    medians = {name: statistics.median(s for s, _ in results) for name, results in runs.items()}
    print_table(
        [
            {
                "Tuner and loop": name,
                "Seconds": f"{medians[name]:.1f}",
                "Runs": ", ".join(f"{seconds:.0f}" for seconds, _ in results),
                f"Over {args.only[0]}": f"{medians[name] / medians[args.only[0]]:.2f}",
                "Best accuracy": f"{statistics.median(best for _, best in results):.4f}",
            }
            for name, results in runs.items()
        ]
    )

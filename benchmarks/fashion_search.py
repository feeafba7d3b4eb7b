"""The main job, `experiments/fashion.yml` as shipped, from the command to DONE."""

import argparse
import time

from benchmarks.common import print_table, temporary_lab
from tests.harness import ROOT


def search(activated):
    with temporary_lab() as lab:
        if activated:
            lab.env["PATH"] = f"{lab.programs}:{lab.env['PATH']}"
        started = time.time()
        experiment = lab.start(ROOT / "experiments/fashion.yml")
        while experiment.status() not in ("DONE", "ERROR"):
            time.sleep(1)
        seconds, trials = time.time() - started, experiment.wait()
    sound = [trial.final for trial in trials if trial.finals and not trial.message]
    best = max(sound, key=lambda metrics: metrics["default"])
    return {
        "Environment activated": "yes" if activated else "no",
        "Trials": len(trials),
        "Seconds": f"{seconds:.0f}",
        "Best validation accuracy": f"{best['default']:.4f}",
        "Its test accuracy": f"{best['test_accuracy']:.4f}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    print_table([search(number % 2) for number in range(parser.parse_args().repeats)])

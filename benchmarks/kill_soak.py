"""One long search, in which random processes are killed: is every result there, and its own?"""

import argparse
import contextlib
import random
import time
from collections import Counter

import psutil

from benchmarks.common import print_table, temporary_lab
from benchmarks.faults import DOOM, mortal_tuner
from tests.harness import choice, wait_for

EPOCHS, SIDE = 3, 100
TRIAL = f"""
    import os, nni

    parameters = nni.get_next_parameter()
    x = {SIDE} * parameters["row"] + parameters["column"]
    with open("confirmed", "a", buffering=1) as confirmed:
        for epoch in range({EPOCHS}):
            nni.report_intermediate_result(x + epoch / 10)
            confirmed.write(f"{{x + epoch / 10}}\\n")
        nni.report_final_result(x + 0.5)
        confirmed.write(f"{{x + 0.5}}\\n")
"""
FORKS = {"warm server": 0, "supervisor": 1, "trial": 2}  # how far each is from the server


def victims(lab, experiment, kind):
    if kind == "manager":
        return [experiment.manager]
    family = lab.processes("trialyard.engine.backends.warm.server")
    with contextlib.suppress(psutil.Error):
        return [one for one in family if sum(p in family for p in one.parents()) == FORKS[kind]]
    return []


def kill(lab, experiment, kind):
    for victim in victims(lab, experiment, kind)[:1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
            return True
    return False


class Confirmed:
    """The values whose reports have returned."""

    def __init__(self, lab):
        self.path, self.offset, self.values = lab.write("confirmed", ""), 0, set()

    def __call__(self):
        with self.path.open() as file:
            file.seek(self.offset)
            whole, newline, _ = file.read().rpartition("\n")
        self.offset += len(whole + newline)
        self.values.update(map(float, whole.split()))
        return self.values


def soak(lab, rows, kills, rng):
    space = {"row": choice(*range(rows)), "column": choice(*range(SIDE))}
    started, done, lost = time.time(), Counter(), set()
    confirmed = Confirmed(lab)
    experiment = lab.create(TRIAL, space, trialConcurrency=4, tuner=mortal_tuner(lab))
    reports = rows * SIDE * (EPOCHS + 1)
    for moment in sorted(rng.sample(range(1, int(0.98 * reports)), kills)):
        wait_for(lambda moment=moment: len(confirmed()) >= moment, timeout=300)
        kind = rng.choice(["manager", "tuner", *FORKS])
        done[kind] += 1
        if kind == "tuner":  # a thread of the manager, which no signal reaches
            doom = lab.write(DOOM, "")
            wait_for(lambda: experiment.status() == "ERROR")
            experiment.stop()
            doom.unlink()
        else:
            wait_for(lambda kind=kind: kill(lab, experiment, kind))
        if kind not in FORKS:
            wait_for(lambda: not lab.processes())
            stored = {x for trial in experiment.trials() for x in trial.curve + trial.finals}
            lost |= confirmed() - stored  # now, before a second run can report it again
            experiment.resume()
    trials = experiment.wait(timeout=3600)
    lost |= confirmed() - {x for trial in trials for x in trial.curve + trial.finals}
    experiment.stop()
    with contextlib.suppress(TimeoutError):
        wait_for(lambda: not lab.processes(), timeout=30)
    points = [SIDE * trial.parameters["row"] + trial.parameters["column"] for trial in trials]
    right = ([*(x + epoch / 10 for epoch in range(EPOCHS)), x + 0.5] for x in points)
    return {
        "Trials": len(trials),
        "Kills": ", ".join(f"{count} {kind}" for kind, count in done.most_common()),
        "Seconds": f"{time.time() - started:.0f}",
        "Wrong results": sum(t.curve + t.finals != xs for t, xs in zip(trials, right, strict=True)),
        "Confirmed and lost": len(lost),
        "Points skipped": rows * SIDE - len(set(points)),
        "Points run twice": len(points) - len(set(points)),
        "Processes left": len(lab.processes()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000, help=f"a multiple of {SIDE}")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with temporary_lab() as lab:
        print_table([soak(lab, args.trials // SIDE, args.kills, random.Random(args.seed))])

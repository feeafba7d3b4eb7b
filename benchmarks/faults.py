"""Kills the manager, the tuner or a trial at a random moment, resumes, and counts faults."""

import argparse
import contextlib
import random
import time
from collections import Counter

import psutil

from benchmarks.common import print_table, temporary_lab
from tests.harness import choice, wait_for

VICTIMS = ("manager", "tuner", "trial")
POINTS, EPOCHS = 8, 5
TRIAL = f"""
    import os, time, nni

    x = nni.get_next_parameter()["x"]
    open(f"pid-{{os.getpid()}}", "w").close()
    for epoch in range({EPOCHS}):
        time.sleep(0.04)
        nni.report_intermediate_result(x + epoch / 10)
    nni.report_final_result(x)
"""
KINDS = (
    "Results lost",
    "Processes left",
    "Points skipped",
    "Points finished twice",
    "Wrong curves",
)


def find_victim(lab, experiment, victim):
    if victim == "manager":
        return experiment.manager
    if victim == "trial":
        found = [one for one in lab.processes() if (lab.folder / f"pid-{one.pid}").exists()]
    else:
        found = lab.processes("--exp_params")
    return found[0] if found else None


def play_round(lab, victim, rng, launcher):
    """Returns how often each kind of fault occurred."""
    space = {"x": choice(*range(POINTS))}
    experiment = lab.create(TRIAL, space, trialCommand=f"{launcher} trial.py", trialConcurrency=2)
    # The moment: after a random number of metrics, and a random part of an epoch.
    metrics = rng.randrange((POINTS - 2) * EPOCHS)
    wait_for(lambda: experiment.query("select count(*) from MetricData")[0][0] >= metrics)
    time.sleep(rng.uniform(0, 0.04))
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_for(lambda: find_victim(lab, experiment, victim)).kill()
    if victim != "manager":
        time.sleep(rng.uniform(0, 0.4))
        experiment.stop()
    with contextlib.suppress(TimeoutError):
        wait_for(lambda: not lab.processes(), timeout=10)
    left = len(lab.processes())

    recorded = Counter(experiment.query("select * from MetricData"))
    experiment.resume()
    trials = experiment.wait()
    finished = Counter(t.parameters["x"] for t in trials for final in t.finals)
    wrong = [
        trial
        for trial in trials
        for x in [trial.parameters["x"]]
        if trial.curve + trial.finals != [*(x + epoch / 10 for epoch in range(EPOCHS)), x]
    ]
    counts = (
        (recorded - Counter(experiment.query("select * from MetricData"))).total(),
        left,
        POINTS - len(finished),
        finished.total() - len(finished),
        len(wrong),
    )
    return +Counter(dict(zip(KINDS, counts, strict=True)))


def play(launcher, rounds, seed):
    rng, faults = random.Random(seed), Counter()
    for number in range(rounds):
        with temporary_lab() as lab:
            faults += play_round(lab, VICTIMS[number % len(VICTIMS)], rng, launcher)
    return {"": launcher, "Rounds": rounds, **{kind: faults[kind] for kind in KINDS}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print_table([play(name, args.rounds, args.seed) for name in ("python", "trialyard-exec")])

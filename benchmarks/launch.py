"""What starting a trial costs in time and memory, beside stock NNI."""

import argparse
import itertools
import statistics
import time

from benchmarks.common import isolate, print_table, temporary_lab
from tests.harness import ROOT, choice, wait_for

TRIVIAL = """
    import nni, torch

    x = nni.get_next_parameter()["x"]
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(4)).backward()
    optimizer.step()
    nni.report_final_result(x)
"""
MIB = 2**20


def start(lab, stock, count, script="trial.py", name="x", **settings):
    command = f"{'python' if stock else 'trialyard-exec'} {script}"
    space = {name: choice(*range(count))}
    return lab.create(TRIVIAL, space, trialCommand=command, maxTrialNumber=count, **settings)


def finish(experiment, count):
    while len(experiment.query("select 1 from MetricData")) < count:
        assert experiment.status() != "ERROR"
        time.sleep(0.5)


def pace_and_rest(stock):
    """The median time from one trial's start to the next, and the manager's CPU time when idle."""
    with temporary_lab(stock) as lab:
        count = 6 if stock else 60
        experiment = start(lab, stock, count)
        finish(experiment, count)
        assert {trial.status for trial in experiment.wait()} == {"SUCCEEDED"}
        rows = experiment.query("select timestamp from TrialJobEvent where event = 'RUNNING'")
        gaps = [later - earlier for (earlier,), (later,) in itertools.pairwise(sorted(rows))]
        before = sum(experiment.manager.cpu_times()[:2])
        time.sleep(10)
        return statistics.median(gaps), (sum(experiment.manager.cpu_times()[:2]) - before) * 100


def memory_of_four(stock):
    """The PSS of four Fashion trials in mid-training with all that launches them, and of all."""
    with temporary_lab(stock) as lab:
        script = f"'{ROOT}/trials/fashion.py' --epochs 1000"
        experiment = start(lab, stock, 4, script, "seed", trialConcurrency=4)
        wait_for(lambda: sum(bool(trial.curve) for trial in experiment.trials()) == 4)
        sizes = {process: process.memory_full_info().pss / MIB for process in lab.processes()}
        trials = [sizes[process] for process in lab.processes("fashion.py")]
        return sum(trials), sum(sizes.values())


def server_growth():
    with temporary_lab() as lab:
        experiment, sizes = start(lab, False, 500, trialConcurrency=2), {}
        for count in (50, 500):
            finish(experiment, count)
            forks = lab.processes("trialyard.engine.backends.warm.server")
            server = min(forks, key=lambda process: (process.create_time(), process.pid))
            sizes[f"Server's RSS after {count} trials, MiB"] = (
                f"{server.memory_info().rss / MIB:.1f}"
            )
        return sizes


MEASURES = (
    "From one start to the next, ms",
    "Idle manager, CPU ms a second",
    "PSS of four trials and their launcher, MiB",
    "PSS with the manager and tuner, MiB",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    isolate()
    runs = {True: [], False: []}
    for _, stock in itertools.product(range(args.repeats), runs):
        runs[stock].append([*pace_and_rest(stock), *memory_of_four(stock)])
    stock, ours = (map(statistics.median, zip(*rows, strict=True)) for rows in runs.values())
    print_table(
        [
            {"": name, "Stock NNI": f"{theirs:.0f}", "trialyard": f"{mine:.0f}"}
            for name, theirs, mine in zip(MEASURES, stock, ours, strict=True)
        ]
    )
    print_table([server_growth()])

"""What a search adds to the user's code, beside Optuna with SQLite.

CPU time is the whole machine's, so that no process escapes the count. Nothing else may run.
"""

import argparse
import time
from functools import partial
from typing import NamedTuple

import psutil

from benchmarks.common import PEERS, medians, print_table, temporary_lab

TOOLS = {"trialyard": "trialyard", "threads": "Optuna, threads", "processes": "Optuna, processes"}
FEW, REPORTS, REPORTING_TRIALS = 2, 100, 10
SCRIPT = """
    import sys, time, {library}

    open("starts", "a").write(f"{{time.time()}}\\n")
    print("score", sys.argv[-1])
"""


class Run(NamedTuple):
    seconds: float
    cpu: float
    first: float | None  # seconds until the first trial's own code
    last_line: str


def busy_seconds():
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


def run(*command, script=""):
    with temporary_lab() as lab:
        lab.write("train.py", script)
        if command[0] == "python":
            lab.env["OMP_NUM_THREADS"] = "1"  # as a trial has, with as many jobs as cores
        started, cpu = time.time(), busy_seconds()
        output = lab.run(*command).stdout
        seconds, cpu = time.time() - started, busy_seconds() - cpu
        starts = lab.folder / "starts"
        first = min(map(float, starts.read_text().split())) - started if starts.exists() else None
    return Run(seconds, cpu, first, output.splitlines()[-1])


def search(tool, trials, reports=0):
    return run("python", PEERS / "short_trials.py", tool, trials, reports)


def costs(tool, trials):
    """The start's CPU time drops out of each difference."""
    whole, start = search(tool, trials), search(tool, FEW)
    long, short = (search(tool, REPORTING_TRIALS, count) for count in (REPORTS + 1, 1))
    return {
        "seconds": whole.seconds,
        "best": float(whole.last_line),
        "first": start.first,
        "trial": 1000 * (whole.cpu - start.cpu) / (trials - FEW),
        "report": 1000 * (long.cpu - short.cpu) / (REPORTING_TRIALS * REPORTS),
    }


def searches(tools, trials, repeats):
    found = medians(repeats, {t: lambda t=t: costs(t, trials) for t in ("loop", *tools)})
    print(f"\nThe function takes {found['loop', 'trial']:.0f} ms of CPU.")
    for tool in tools:
        added = {key: found[tool, key] - found["loop", key] for key in ("first", "trial", "report")}
        yield {
            "": TOOLS[tool],
            f"Seconds for {trials} trials": f"{found[tool, 'seconds']:.1f}",
            "Best accuracy": f"{found[tool, 'best']:.3f}",
            "Seconds added before the first": f"{added['first']:.1f}",
            "CPU ms added to a trial": f"{added['trial']:.0f}",
            "CPU ms for a report": f"{added['report']:.2f}",
        }


def wait(command, script):
    return {"": run(*command, script=script).first}


def sweeps(repeats):
    sweep = ("trialyard", "sweep", "--maximize", "score", "--trials", 1, "--")
    for library in ("json", "sklearn.ensemble", "torch"):
        script = SCRIPT.format(library=library)
        commands = {
            "alone": ("python", "train.py", 1),
            "sweep": (*sweep, "python", "train.py", "uniform(0,1)"),
        }
        found = medians(repeats, {n: partial(wait, commands[n], script) for n in commands})
        alone, swept = found["alone", ""], found["sweep", ""]
        yield {
            "A script that imports": library,
            "Seconds to its own code, alone": f"{alone:.2f}",
            "In a sweep": f"{swept:.2f}",
            "Added": f"{swept - alone:.2f}",
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=TOOLS, default=list(TOOLS))
    args = parser.parse_args()
    print_table(list(searches(args.only, args.trials, args.repeats)))
    print_table(list(sweeps(args.repeats)))

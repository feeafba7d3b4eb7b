"""What a search adds to the user's code, beside Optuna and Rustuna, each with SQLite.

CPU time is that of a command and all its descendants, also those that outlive their parents.
"""

import argparse
import contextlib
import ctypes
import os
import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import PEERS, medians, print_table, temporary_lab

TOOLS = {
    "trialyard": "trialyard",
    "reused": "trialyard, reused workers",
    "threads": "Optuna, threads",
    "processes": "Optuna, processes",
    "rustuna": "Rustuna, processes",
    "fork": "A bare fork, with no search",
}
WITHOUT_REPORTS = ("rustuna", "fork")  # Rustuna 0.2 takes no intermediate results
FEW, REPORTS, REPORTING_TRIALS = 2, 250, 4
SCORES, MEGABYTES = 2000, 20
PR_SET_CHILD_SUBREAPER = 36

SWEEP = ("trialyard", "sweep", "--maximize", "score", "--trials", 1, "--")
SCRIPT = """
    import os, sys, time, {library}

    with open(os.environ["STARTS"], "a") as starts:
        print(time.time(), file=starts)
    # At once, since a sweep unbuffers the output, and this measures the cost of reading it.
    line = "{{:08}} loaded the next part of the training data, and found nothing amiss\\n"
    print("".join(map(line.format, range({lines}))), end="")
    for epoch in range({scores}):
        print(f"epoch {{epoch + 1}} score {{float(sys.argv[-1]) + epoch / 10_000:.4f}}")
"""
LINE_BYTES = 76


class Run(NamedTuple):
    seconds: float
    cpu: float
    first: float | None  # seconds until the first trial's own code
    last_line: str


def descendants_cpu():
    """Wait for every descendant, since only those that have been waited for count."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def run(*command, script=""):
    with temporary_lab() as lab, tempfile.NamedTemporaryFile("r") as starts:
        folder = lab.write("projects/own/work/train.py", script).parent
        lab.env["STARTS"] = starts.name
        for unusual in ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED"):
            lab.env.pop(unusual, None)
        if command[0] == "python":
            lab.env["OMP_NUM_THREADS"] = "1"  # as a trial has, with as many jobs as cores
        cpu, started = descendants_cpu(), time.time()
        output = lab.run(*command, cwd=folder).stdout
        seconds, cpu = time.time() - started, descendants_cpu() - cpu
        times = [float(line) - started for line in Path(starts.name).read_text().split()]
    return Run(seconds, cpu, min(times, default=None), output.splitlines()[-1])


def search(tool, trials, reports=0):
    return run("python", PEERS / "short_trials.py", tool, trials, reports)


def costs(tool, trials):
    """The start's CPU time drops out of each difference."""
    whole, start = search(tool, trials), search(tool, FEW)
    found = {
        "seconds": whole.seconds,
        "best": float(whole.last_line),
        "first": start.first,
        "trial": 1000 * (whole.cpu - start.cpu) / (trials - FEW),
    }
    if tool not in WITHOUT_REPORTS:
        long, short = (search(tool, REPORTING_TRIALS, count) for count in (REPORTS + 1, 1))
        found["report"] = 1000 * (long.cpu - short.cpu) / (REPORTING_TRIALS * REPORTS)
    return found


def searches(tools, trials, repeats):
    found = medians(repeats, {tool: partial(costs, tool, trials) for tool in ("loop", *tools)})
    print(f"\nThe function takes {found['loop', 'trial']:.0f} ms of CPU.", end=" ")
    print(f"Two plain loops over it take {found['loop', 'seconds']:.1f} s.")

    def added(tool, key, digits):
        return (
            f"{found[tool, key] - found['loop', key]:.{digits}f}" if (tool, key) in found else "-"
        )

    for tool in tools:
        yield {
            "": TOOLS[tool],
            f"Seconds for {trials} trials": f"{found[tool, 'seconds']:.1f}",
            "Best accuracy": "-" if tool == "fork" else f"{found[tool, 'best']:.3f}",
            "Seconds added before the first": added(tool, "first", 2),
            "CPU ms added to a trial": added(tool, "trial", 1),
            "CPU ms for a report": added(tool, "report", 2),
        }


def alone_and_swept(repeats, library="json", scores=1, lines=0):
    """Return the medians of a script's runs, by how it ran and by the field of `Run`."""

    def measure(*command):
        found = run(*command, script=SCRIPT.format(library=library, scores=scores, lines=lines))
        return {"first": found.first, "seconds": found.seconds, "cpu": found.cpu}

    alone = partial(measure, "python", "train.py", 0.5)
    swept = partial(measure, *SWEEP, "python", "train.py", "uniform(0,0.5)")
    return medians(repeats, {"alone": alone, "swept": swept})


def starts(repeats):
    for library in ("json", "sklearn.ensemble", "torch"):
        found = alone_and_swept(repeats, library)
        alone, swept = found["alone", "first"], found["swept", "first"]
        yield {
            "A script that imports": library,
            "Seconds to its own code, alone": f"{alone:.2f}",
            "In a sweep": f"{swept:.2f}",
            "Added": f"{swept - alone:.2f}",
        }


def outputs(repeats):
    """What the sweep adds to a script that prints one score is the cost of its start and end."""
    scripts = {
        "One score": {},
        f"{SCORES:,} scores": {"scores": SCORES},
        f"{MEGABYTES} MB, and one score": {"lines": MEGABYTES * 10**6 // LINE_BYTES},
    }
    for name, options in scripts.items():
        found = alone_and_swept(repeats, **options)
        added = {key: found["swept", key] - found["alone", key] for key in ("seconds", "cpu")}
        if not options:
            least = added
        yield {
            "A script that prints": name,
            "Seconds alone": f"{found['alone', 'seconds']:.2f}",
            "The whole sweep": f"{found['swept', 'seconds']:.2f}",
            "Added by its output": f"{added['seconds'] - least['seconds']:.2f}",
            "CPU seconds added by its output": f"{added['cpu'] - least['cpu']:.2f}",
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200, help="an even number")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--only", nargs="*", choices=TOOLS, default=list(TOOLS))
    args = parser.parse_args()
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1):
        sys.exit("cannot adopt orphaned processes, whose CPU time would be missed")
    for tool in {"trialyard"} | {"processes", "rustuna"} & {*args.only}:  # to warm the disk's cache
        search(tool, FEW)
    if args.only:
        print_table(list(searches(args.only, args.trials, args.repeats)))
    print_table(list(starts(3 * args.repeats)))
    print_table(list(outputs(3 * args.repeats)))

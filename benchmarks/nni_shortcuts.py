"""What the two shortcuts through NNI save in CPU time: deferred imports, and plain JSON."""

import functools
import resource
import statistics
import subprocess
import sys
import time

import nni

from benchmarks.common import print_table

REPEATS, REPORTS = 3, 2000
IMPORT = "import trialyard.engine.nni_fixes.hook as hook; {}; import nni"
REPORT = {"default": 0.93, "loss": 0.21, "epoch": 7}


def import_seconds(is_deferred):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    code = IMPORT.format("pass" if is_deferred else "hook.DEFERRED.clear()")
    subprocess.run([sys.executable, "-c", code], check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def report_seconds(is_plain):
    """A report is encoded twice and decoded three times on its way to the tuner."""
    dump, load = (one if is_plain else one.__wrapped__ for one in (nni.dump, nni.load))
    start = time.process_time()
    for _ in range(REPORTS):
        text = dump({"type": "PERIODICAL", "sequence": 7, "value": dump(REPORT)})
        load(text)
        load(load(text)["value"])
    return (time.process_time() - start) / REPORTS


def milliseconds(measure):
    return f"{1000 * statistics.median(measure() for _ in range(REPEATS)):.2f}"


if __name__ == "__main__":
    measures = {"`import nni`": import_seconds, "Encoding one report": report_seconds}
    print_table(
        [
            {
                "CPU ms": name,
                "With the shortcut": milliseconds(functools.partial(measure, True)),
                "Without": milliseconds(functools.partial(measure, False)),
            }
            for name, measure in measures.items()
        ]
    )

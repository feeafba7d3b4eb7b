"""Many short trials at concurrency 4: is every metric stored, and under its own parameters?"""

import argparse
import time

from benchmarks.common import isolate, print_table, temporary_lab
from tests.harness import choice

METRICS = 20
TRIAL = f"""
    import sys, types

    # Stock NNI imports these for 1.4 s a trial without using them. Spare it that.
    unused = types.SimpleNamespace(norm=None, lognorm=None, uniform=None, loguniform=None)
    sys.modules.update({{"pandas": None, "scipy.stats": unused}})
    import nni

    x = nni.get_next_parameter()["x"]
    for _ in range({METRICS}):
        nni.report_intermediate_result(x)
    nni.report_final_result(x)
"""
COMMANDS = {"stock": "python", "cold": "python", "warm": "trialyard-exec"}


def watch(experiment, marks):
    """Return the manager's descriptors and memory as each count of trials has started."""
    # Counting folders leaves the database alone: a reader can make stock NNI's writes fail.
    trials = experiment.folder / "environments/local-env/trials"
    manager, samples = experiment.manager, {}
    for mark in marks:
        while len(list(trials.glob("*"))) < mark:
            assert experiment.status() != "ERROR", experiment.get("check-status")
            time.sleep(0.25)
        samples[mark] = (manager.num_fds(), manager.memory_info().rss / 2**20)
    return samples


def soak(name, count):
    early = count // 10
    with temporary_lab(stock=name == "stock") as lab:
        experiment = lab.create(
            TRIAL,
            {"x": choice(*range(count))},
            trialCommand=f"{COMMANDS[name]} trial.py",
            trialConcurrency=4,
            maxTrialNumber=count,
        )
        samples = watch(experiment, (early, count))
        trials = experiment.wait()
        rows = experiment.query("select timestamp from TrialJobEvent where event = 'SUCCEEDED'")
    ends = sorted(timestamp for (timestamp,) in rows)
    pace = [(part[-1] - part[0]) / (early - 1) for part in (ends[:early], ends[-early:])]
    return {
        "": name,
        "Wrong parameters": sum(any(f != t.parameters["x"] for f in t.finals) for t in trials),
        "Metrics lost": count * (METRICS + 1) - sum(len(t.curve + t.finals) for t in trials),
        f"Descriptors at {early}, {count}": f"{samples[early][0]}, {samples[count][0]}",
        "Manager MiB": f"{samples[early][1]:.0f}, {samples[count][1]:.0f}",
        f"ms a trial, first and last {early}": f"{pace[0]:.0f}, {pace[1]:.0f}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    args = parser.parse_args()
    isolate()
    print_table([soak(name, args.trials) for name in args.only])

"""Interrupts a search or an export at a random moment, goes on with it, and counts faults."""

import argparse
import contextlib
import errno
import json
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from functools import partial

import psutil

from benchmarks.common import print_table, temporary_lab
from tests.harness import ROOT, Experiment, Lab, choice, free_port, wait_for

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
TIME_LIMIT = 8  # seconds, for a trial that is suspended for longer
BUNDLES = ROOT / "tests/released/stored/bundles"
OWN_MOUNTS = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
FAULTS = (
    "Results lost",
    "Processes left",
    "Points skipped",
    "Points finished twice",
    "Wrong curves",
    "Wrong answers",  # an exit code, a message, a trial's status or a bundle
)


class Record(Experiment):
    """An experiment's database, whether or not NNI lists it."""

    def __init__(self, folder):
        self.id, self.folder = folder.name, folder

    def rows(self, table):
        with contextlib.suppress(sqlite3.OperationalError):  # it is not made yet
            return self.query(f"select * from {table}")
        return []


class Round:
    """One search of a small grid, and the faults found in it."""

    def __init__(self, lab, rng, launcher):
        self.lab, self.rng, self.launcher = lab, rng, launcher
        self.points, self.recorded, self.faults = set(range(POINTS)), Counter(), Counter()

    def config(self, **settings):
        settings |= {"trialCommand": f"{self.launcher} trial.py", "trialConcurrency": 2}
        return self.lab.config(TRIAL, {"x": choice(*range(POINTS))}, **settings)

    def create(self, **settings):
        experiment = self.lab.start(self.config(**settings))
        self.await_moment()
        return experiment

    def run(self):
        return self.lab.spawn("trialyard", "run", self.config(), "--port", free_port())

    def record(self):
        databases = (self.lab.home / "nni-experiments").glob("[!_]*/db")
        return next((Record(database.parent) for database in databases), None)

    def await_moment(self):
        """A random number of metrics, and a random part of an epoch."""
        metrics, record = self.rng.randrange(1, (POINTS - 2) * EPOCHS), wait_for(self.record)
        wait_for(lambda: len(record.rows("MetricData")) >= metrics)
        time.sleep(self.rng.uniform(0, 0.04))

    def kill(self, find):
        """Unless the search has got to its end meanwhile."""
        with contextlib.suppress(psutil.NoSuchProcess, TimeoutError):
            wait_for(find, timeout=10)[0].kill()

    def running_trials(self):
        return [
            one for one in self.lab.processes() if (self.lab.folder / f"pid-{one.pid}").exists()
        ]

    def expect(self, is_right):
        self.faults["Wrong answers"] += not is_right

    def note_stop(self):
        with contextlib.suppress(TimeoutError):
            wait_for(lambda: not self.lab.processes(), timeout=30)
        self.faults["Processes left"] += len(self.lab.processes())
        if record := self.record():
            self.recorded = Counter(record.rows("MetricData"))

    def resume(self):
        self.note_stop()
        resume = ["resume", self.record().folder, "--port", free_port()]
        self.expect(self.lab.run("trialyard", *resume, check=False).returncode == 0)
        self.check()

    def check(self):
        record = self.record()
        trials = record.trials()
        finished = Counter(t.parameters["x"] for t in trials for final in t.finals)
        self.faults["Results lost"] += (self.recorded - Counter(record.rows("MetricData"))).total()
        self.faults["Points skipped"] += len(self.points - set(finished))
        self.faults["Points finished twice"] += finished.total() - len(finished)
        for trial in trials:
            x = trial.parameters["x"]
            right = [*(x + epoch / 10 for epoch in range(EPOCHS)), x]
            self.faults["Wrong curves"] += trial.curve + trial.finals != right
            self.expect(trial.status == "SUCCEEDED")
        self.expect(len({trial.number for trial in trials}) == len(self.points))


DOOM = "doom"
MORTAL_TUNER = f"""
    import pathlib
    from nni.algorithms.hpo.gridsearch_tuner import GridSearchTuner

    class Mortal(GridSearchTuner):
        def generate_parameters(self, *arguments, **options):
            if pathlib.Path(__file__).with_name({DOOM!r}).exists():
                raise SystemExit("killed")
            return super().generate_parameters(*arguments, **options)
"""


def mortal_tuner(lab):
    """A grid search that dies at its next point once the lab has the file DOOM."""
    lab.write("mortal.py", MORTAL_TUNER)
    return {"className": "mortal.Mortal", "classArgs": {"optimize_mode": "maximize"}}


def kill_manager(round_):
    round_.create().manager.kill()
    round_.resume()


def kill_and_stop(round_, victim):
    experiment = round_.create(tuner=mortal_tuner(round_.lab))
    if victim == "tuner":
        round_.lab.write(DOOM, "")
    else:
        round_.kill(round_.running_trials)
    time.sleep(round_.rng.uniform(0, 0.4))
    experiment.manager.terminate()
    wait_for(lambda: not round_.lab.processes())
    (round_.lab.folder / DOOM).unlink(missing_ok=True)
    round_.resume()


def kill_trial(round_):
    experiment = round_.create()
    round_.kill(round_.running_trials)
    experiment.wait()
    round_.check()


def resume_twice(round_):
    experiment = round_.create()
    experiment.manager.terminate()
    round_.note_stop()
    ports = [free_port(), free_port()]
    resumes = [round_.lab.spawn("nnictl", "resume", experiment.id, "--port", one) for one in ports]
    errors = [one.communicate(timeout=300)[1] for one in resumes]
    codes = [one.returncode for one in resumes]
    round_.expect(codes.count(0) == 1 and "in use by" in "".join(errors))
    if 0 in codes:
        experiment.port = ports[codes.index(0)]
        experiment.wait()
    round_.check()


def kill_launch(round_):
    run = round_.run()
    wait_for(lambda: psutil.Process(run.pid).children())
    time.sleep(round_.rng.uniform(0, 1.5))
    run.kill()
    run.wait()
    round_.note_stop()
    if (record := round_.record()) and record.rows("ExperimentProfile"):
        return round_.resume()
    if record:  # it had not begun, so there is nothing to resume
        shutil.rmtree(record.folder)
    (run := round_.run()).communicate(timeout=300)
    round_.expect(run.returncode == 0)
    return round_.check()


def hang_up(round_):
    run = round_.run()
    round_.await_moment()
    run.send_signal(signal.SIGHUP)
    output = run.communicate(timeout=300)[0]
    is_stopped = run.returncode == 128 + signal.SIGHUP and "trialyard resume" in output
    round_.expect(is_stopped or run.returncode == 0)  # it may have been done just before
    round_.resume()


def suspend(round_):
    experiment = round_.create(maxTrialDuration=f"{TIME_LIMIT}s")
    for number, pause in ((signal.SIGSTOP, TIME_LIMIT + 1), (signal.SIGCONT, 0)):
        for process in round_.lab.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        time.sleep(pause)
    experiment.wait()
    round_.check()


def add_trial_and_stop(round_):
    experiment = round_.create()
    manager = experiment.manager
    experiment.request("POST", "trial-jobs", json={"x": POINTS}).raise_for_status()
    manager.send_signal(round_.rng.choice([signal.SIGKILL, signal.SIGTERM]))
    round_.points.add(POINTS)
    round_.resume()


def fill_disk(round_):
    """In a process with mounts of its own, so that the small disk goes with it."""
    lab, seed = round_.lab, round_.rng.random()
    arguments = f"{str(lab.folder)!r}, {seed}, {round_.launcher!r}"
    program = f"from benchmarks.faults import on_a_small_disk; on_a_small_disk({arguments})"
    output = subprocess.check_output([*OWN_MOUNTS, sys.executable, "-c", program], cwd=ROOT)
    round_.faults.update(json.loads(output))


def on_a_small_disk(folder, seed, launcher):
    with contextlib.closing(Lab(folder)) as lab:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", lab.home], check=True)
        round_, ballast = Round(lab, random.Random(seed), launcher), lab.home / "ballast"
        run = round_.run()
        round_.await_moment()
        with ballast.open("wb", buffering=0) as file:
            while run.poll() is None:  # also whatever is set free, as by SQLite's journal
                try:
                    file.write(bytes(2**20))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                    time.sleep(0.02)
        errors = run.communicate()[1]
        is_clear = "the disk is full" in errors and "Traceback" not in errors
        is_clear &= f"trialyard resume {round_.record().id}" in errors
        round_.expect(run.returncode == 0 or (run.returncode == 1 and is_clear))
        print(errors, end="", file=sys.stderr)
        ballast.unlink()
        round_.resume()
        print(json.dumps(round_.faults))


def interrupt_export(round_):
    lab, old, new = round_.lab, BUNDLES / "table", BUNDLES / "table_network"
    folder = shutil.copytree(old, lab.folder / "model")

    def model_in(bundle):
        names = json.loads((bundle / "manifest.json").read_text())["files"]
        return {name: (bundle / name).read_bytes() for name in names}

    export = lab.spawn("trialyard", "export", new, "-o", folder, "--force")
    while export.poll() is None and not any(folder.glob(".trialyard-draft*")):
        time.sleep(0.0005)
    time.sleep(round_.rng.uniform(0, 0.01))
    export.send_signal(round_.rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGHUP]))
    round_.expect("Traceback" not in export.communicate(timeout=300)[1])
    opens = lab.run("trialyard", "export", folder, "-o", "copy", check=False).returncode == 0
    is_whole = opens and model_in(lab.folder / "copy") in (model_in(old), model_in(new))
    round_.faults["Results lost"] += not is_whole
    again = lab.run("trialyard", "export", new, "-o", folder, "--force", check=False)
    round_.expect(again.returncode == 0 and model_in(folder) == model_in(new))


KINDS = {
    "manager": kill_manager,
    "tuner": partial(kill_and_stop, victim="tuner"),
    "trial": partial(kill_and_stop, victim="trial"),
    "retry": kill_trial,
    "two-resumes": resume_twice,
    "launch": kill_launch,
    "hang-up": hang_up,
    "suspend": suspend,
    "full-disk": fill_disk,
    "waiting-rerun": add_trial_and_stop,
    "export": interrupt_export,
}


def play_round(lab, kind, rng, launcher):
    """Returns how often each fault occurred."""
    KINDS[kind](round_ := Round(lab, rng, launcher))
    return +round_.faults


def play(kinds, launchers, rounds, seed):
    """The kinds take turns, and after each pass through them, so do the launchers."""
    totals = {kind: Counter() for kind in kinds}
    for number in range(rounds):
        turn, place = divmod(number, len(kinds))
        kind, rng = kinds[place], random.Random(f"{seed} {number}")
        with temporary_lab() as lab:
            faults = play_round(lab, kind, rng, launchers[turn % len(launchers)])
        print(f"round {number}, {kind}: {dict(faults) or 'no fault'}", file=sys.stderr)
        totals[kind] += faults + Counter(Rounds=1)
    return [{"": kind, **{n: totals[kind][n] for n in ("Rounds", *FAULTS)}} for kind in kinds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="of all kinds together")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--launchers", nargs="+", default=["trialyard-exec", "python"])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    signal.signal(signal.SIGHUP, lambda *_: None)  # under nohup, the searches would ignore it too
    print_table(play(args.kinds, args.launchers, args.rounds, args.seed))

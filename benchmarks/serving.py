"""One row through a table's ensemble, beside AutoGluon's `predict`; 32 clients; the command line.

Both tools train for the same time on one core. The models are kept, so a rerun only measures.
"""

import argparse
import http.client
import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, redirect_stderr
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import PEERS, print_table, temporary_lab
from benchmarks.tables import TABLES, cut
from tests.harness import free_port
from trialyard import load_model

CLIENTS, COMMANDS = 32, 5


def on_one_core(lab, folder, *command):
    core = str(min(os.sched_getaffinity(0)))
    return lab.run("/usr/bin/taskset", "-c", core, *command, cwd=folder, timeout=None).stdout


def train(lab, flags, table, folder):
    rows, test, target = cut(flags.folder, table, seed=0)
    folder.mkdir(parents=True, exist_ok=True)
    rows.to_csv(folder / "train.csv", index=False)
    test.drop(columns=target).to_csv(folder / "test.csv", index=False)
    test.drop(columns=target)[:1].to_csv(folder / "one.csv", index=False)
    metric = TABLES[table][1]
    if not (folder / "bundle/manifest.json").exists():
        options = ["--target", target, "--metric", metric, "--budget", f"{flags.seconds}s"]
        options += ["--port", free_port(), "-o", "bundle", "--force"]
        on_one_core(lab, folder, lab.programs / "trialyard", "tune", "train.csv", *options)
    if flags.autogluon and not (folder / "predictions.csv").exists():
        script = PEERS / "with_autogluon.py"
        on_one_core(lab, folder, flags.autogluon, script, "medium", target, metric, flags.seconds)


def timed(call, items):
    seconds = []
    for item in items:
        started = time.perf_counter()
        call(item)
        seconds.append(time.perf_counter() - started)
    return seconds


def connect(port):
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60))


def ask(connection, row):
    """The row's probabilities or its number, or None after an error."""
    try:
        connection.request("POST", "/predict", row, {"Content-Type": "application/json"})
        answer = json.load(connection.getresponse())
    except (OSError, ValueError, http.client.HTTPException):
        return None
    if "probabilities" in answer:
        return list(answer["probabilities"][0].values())
    return answer.get("predictions")


def crowd(port, rows, expected):
    """Each client sends other rows, and each answer must be exactly that of its row alone."""

    def client(first):
        with connect(port) as connection:
            return [(at, ask(connection, rows[at])) for at in range(first, len(rows), CLIENTS)]

    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        answers = [pair for some in pool.map(client, range(CLIENTS)) for pair in some]
    rate = len(rows) / (time.perf_counter() - started)
    errors = sum(answer is None for _, answer in answers)
    wrong = sum(answer != expected[at] for at, answer in answers if answer)
    return f"{rate:.0f} a second, {errors} errors, {wrong} wrong of {len(rows)}"


def measure(lab, flags, table, folder):
    bundle, test = folder / "bundle", pd.read_csv(folder / "test.csv")
    places = np.arange(flags.rows) % len(test)
    model = load_model(bundle)
    frames = [test.iloc[[at]] for at in places]
    with open(os.devnull, "w") as quiet, redirect_stderr(quiet):  # notes about drift
        in_python = timed(model.predict, frames)
        alone = [next(model.batches(frame)).values[0].tolist() for frame in frames]
    peer = None
    if flags.autogluon:
        script = PEERS / "time_autogluon.py"
        peer = json.loads(lab.run(flags.autogluon, script, flags.rows, cwd=folder).stdout)
    one_row = ("trialyard", "predict", bundle, folder / "one.csv")
    command = timed(lambda _: lab.run(*one_row), range(COMMANDS))

    lab.run("trialyard", "predict", bundle, folder / "test.csv", "-o", "all.csv")
    printed = pd.read_csv(lab.folder / "all.csv")
    # A matrix product in single precision rounds one row otherwise than many.
    rounding = abs((printed.iloc[:, 1:] if model.classes else printed).to_numpy()[places] - alone)
    records = test.astype(object).where(test.notna(), None).iloc[places].to_dict("records")
    rows = [json.dumps(row).encode() for row in records]
    server = lab.spawn("trialyard", "serve", bundle, "--port", port := free_port())
    server.stdout.readline()
    with connect(port) as connection:
        served = timed(lambda row: ask(connection, row), rows)
    together = crowd(port, rows, alone)
    server.terminate()
    server.communicate()

    def median(seconds):
        return f"{1000 * statistics.median(seconds):.1f} ms" if seconds else "-"

    return {
        "Table": table,
        "Members": len(model.manifest["table"]["members"]),
        "Over HTTP": median(served),
        "In Python": median(in_python),
        "AutoGluon": median(peer),
        f"{CLIENTS} clients": together,
        "Off a whole file's values by": f"{rounding.max():.0e}",
        "Command": f"{statistics.median(command):.2f} s",
    }


def main(description, measure, timed_rows):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="holds the tables")
    parser.add_argument("--autogluon", help="the Python of an environment that has it")
    parser.add_argument("--seconds", type=int, default=30, help="of training, for each tool")
    parser.add_argument("--rows", type=int, default=timed_rows, help="that are timed")
    parser.add_argument(
        "--only", nargs="+", choices=TABLES, default=["titanic", "taxis", "spambase"]
    )
    parser.add_argument("--models", type=Path, default=Path("runs/serving"), help="keeps them")
    flags = parser.parse_args()
    rows = []
    for table in flags.only:
        folder = flags.models.absolute() / f"{table}-{flags.seconds}"
        with temporary_lab() as lab:
            train(lab, flags, table, folder)
            rows.append(measure(lab, flags, table, folder))
    print_table(rows)


if __name__ == "__main__":
    main(__doc__, measure, timed_rows=96)

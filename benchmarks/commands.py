"""The wall time of every command, on a small and a large input.

python -m benchmarks.commands [--only small large]

The search is a real sweep of a script that prints a made-up curve at once. The table is made up.
"""

import argparse
import contextlib
import time
from urllib.request import urlopen

from benchmarks.common import print_table, temporary_lab
from benchmarks.table_reading import write_table
from tests.harness import free_port

SIZES = {"small": (10, 1_000), "large": (500, 1_000_000)}  # trials and rows
BUDGET = {"small": 10, "large": 30}  # seconds, for tune
SCRIPT = """
    import pathlib, random, sys
    x, seed, out = float(sys.argv[1]), int(sys.argv[2]), pathlib.Path(sys.argv[3])
    for epoch in range(1, 11):
        print(f"epoch {epoch} loss {(x - 1) ** 2 + 1 / epoch + random.Random(seed).random() / 100}")
    (out / "model.txt").write_text(str(x))
"""


def first_answer(lab, path, *arguments):
    """Start a server, wait until it answers at `path`, and stop it."""
    port = free_port()
    with lab.spawn("trialyard", *arguments, "--port", port) as server:
        while server.poll() is None:
            with contextlib.suppress(OSError), urlopen(f"http://127.0.0.1:{port}{path}"):
                server.kill()
                return
            time.sleep(0.01)
        raise RuntimeError(server.stderr.read())


def time_commands(lab, size):
    (trials, rows), found = SIZES[size], {}
    lab.write("train.py", SCRIPT)
    write_table(lab.folder / "table.csv", rows)
    write_table(lab.folder / "new.csv", rows + 1)
    script = [lab.programs / "python", "train.py", "uniform(-5,5)", "{seed}", "{trial_dir}"]
    sweep = ["--name", "first", "--minimize", "loss", "--trials", trials, "--jobs", 2]
    commands = [
        ["--help"],
        ["init", "work"],
        ["check", "work/experiments/fashion.yml"],
        ["data", "fashion-mnist"],
        ["sweep", *sweep, "--", *script],
        ["ls"],
        ["results", "first"],
        ["report", "first", "-o", "report.html"],
        ["export", "first", "-o", "best"],
        ["ui"],
        ["resume", "first", "--more", 1],
        ["rerun", "first", "--top", 2, "--seeds", 2],
        ["rm", "first", "--yes"],
        ["tune", "table.csv", "--target", "target", "--budget", BUDGET[size], "-o", "model"],
        ["predict", "model", "new.csv", "-o", "predictions.csv"],
        ["evaluate", "model", "new.csv"],
        ["serve", "model"],
    ]
    servers = {"ui": "/", "serve": "/health"}
    for name, *arguments in commands:
        started = time.perf_counter()
        if name in servers:
            first_answer(lab, servers[name], name, *arguments)
        else:
            lab.run("trialyard", name, *arguments, timeout=None)
        found[name] = time.perf_counter() - started
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SIZES, default=list(SIZES))
    seconds = {}
    for size in parser.parse_args().only:
        with temporary_lab() as lab:
            seconds[size] = time_commands(lab, size)
    print_table(
        [
            {"Command": f"`{name}`", **{size: f"{x[name]:.2f} s" for size, x in seconds.items()}}
            for name in next(iter(seconds.values()))
        ]
    )


if __name__ == "__main__":
    main()

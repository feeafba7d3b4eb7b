"""`results`, the report and `--help` on a very large experiment, beside Optuna's command.

python -m benchmarks.large_experiment [--trials 10000] [--repeats 5]

The scores are made up, and written straight into each tool's database.
"""

import argparse
import contextlib
import json
import shutil
import sqlite3
import statistics
import time

import optuna
from playwright.sync_api import sync_playwright

from benchmarks.common import PAINTED, print_table, temporary_lab
from tests.results.stored import simulated_search
from trialyard.results.experiment import open_experiment


def median_seconds(action, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def store_for_optuna(experiment, path):
    """The same parameters and curves. Optuna's own API would take minutes to write them."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    optuna.create_study(storage=f"sqlite:///{path}", study_name="large", direction="maximize")
    kinds = optuna.distributions
    ranges = {
        name: kinds.CategoricalDistribution(spec["_value"])
        if spec["_type"] == "choice"
        else kinds.FloatDistribution(*spec["_value"], log="log" in spec["_type"])
        for name, spec in experiment.space.items()
    }
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        for key, trial in enumerate(experiment.trials, 1):
            state, when = "COMPLETE" if trial.succeeded else "FAIL", "2027-01-01 00:00:00.000000"
            row = (key, trial.number, state, when, when)
            db.execute("insert into trials values (?, ?, 1, ?, ?, ?)", row)
            if trial.succeeded:
                row = (key, trial.score)
                db.execute("insert into trial_values values (null, ?, 0, ?, 'FINITE')", row)
            for name, kind in ranges.items():
                value = kind.to_internal_repr(trial.parameters[name])
                row = (key, name, value, kinds.distribution_to_json(kind))
                db.execute("insert into trial_params values (null, ?, ?, ?, ?)", row)
            db.executemany(
                "insert into trial_intermediate_values values (null, ?, ?, ?, 'FINITE')",
                [(key, step, score) for step, score in enumerate(trial.curve)],
            )


def time_commands(lab, folder, trials, repeats):
    study = ("trials", "--storage", "sqlite:///optuna.db", "--study-name", "large", "--format")
    pairs = {
        f"results --format {kind}": (("results", folder, "--format", kind), (*study, theirs))
        for kind, theirs in (("json", "json"), ("table", "table"), ("csv", None))
    }
    pairs["--help"] = (("--help",), ("--help",))
    pairs["report"] = (("report", folder, "-o", "report.html"), (None,))
    for program, arguments in zip(
        ("trialyard", "optuna"), pairs["results --format json"], strict=True
    ):
        assert len(json.loads(lab.run(program, *arguments).stdout)) == trials

    def seconds(program, arguments):
        return median_seconds(lambda: lab.run(program, *arguments), repeats)

    for name, (ours, theirs) in pairs.items():
        own = seconds("trialyard", ours)
        peer = None if None in theirs else seconds("optuna", theirs)
        yield {
            "Command": name,
            "trialyard": f"{own:.2f} s",
            "Optuna": f"{peer:.2f} s" if peer else "-",
            "Optuna / trialyard": f"{peer / own:.1f}" if peer else "-",
        }


def time_page(report, repeats):
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium") or shutil.which("google-chrome")
        page = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)

        def load():
            page.goto(report.as_uri())
            page.wait_for_function("!document.querySelector('.chart:not(:has(.trace))')")

        def refilter():
            page.fill("#filter", "" if page.input_value("#filter") else "adam")

        actions = {
            f"Load {report.stat().st_size / 1e6:.1f} MB and draw every chart": load,
            "Sort the table": lambda: page.click("#table th:has-text('lr')"),
            "Filter the table": refilter,
        }
        for name, action in actions.items():
            seconds = median_seconds(lambda act=action: (act(), page.evaluate(PAINTED)), repeats)
            yield {"In Chromium": name, "Time": f"{seconds:.2f} s"}
        rates = list(map(float, page.locator("#table td:nth-child(7)").all_inner_texts()))
        assert rates
        assert rates == sorted(rates, reverse=repeats % 2 == 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with temporary_lab() as lab:
        folder = simulated_search(lab.folder / "large", args.trials, epochs=20).save()
        store_for_optuna(open_experiment(folder), lab.folder / "optuna.db")
        print(f"{args.trials:,} trials of 20 epochs; the median of {args.repeats} runs")
        print_table(list(time_commands(lab, folder, args.trials, args.repeats)))
        print_table(list(time_page(lab.folder / "report.html", args.repeats)))


if __name__ == "__main__":
    main()

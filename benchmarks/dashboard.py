"""The dashboard on a very large experiment: how soon it shows, and what an open page costs.

python -m benchmarks.dashboard [--trials 10000] [--repeats 5] [--seconds 40]

The first trials are made up. A real search then goes on from them.
"""

import argparse
import contextlib
import shutil
import statistics
import time

import psutil
from playwright.sync_api import sync_playwright

from benchmarks.common import PAINTED, print_table, temporary_lab
from tests.harness import free_port
from tests.results.stored import simulated_search

# Its score is the time at which it reports that, so each is the best, and a page shows its age.
TRIAL = """
    import random, time, nni

    nni.get_next_parameter()
    for epoch in range(20):
        time.sleep(random.uniform(0.1, 0.3))
        nni.report_intermediate_result({"default": epoch / 20, "val_loss": 1, "train_loss": 1})
    nni.report_final_result(time.time() - START)
"""
NOTE_DELAYS = """start => {
    const tile = document.querySelector('#best .value');
    let shown = tile.textContent;
    window.delays = [];
    new MutationObserver(() => {
        if (tile.textContent !== shown) {
            const reported = start + Number((shown = tile.textContent));
            requestAnimationFrame(() => delays.push(Date.now() / 1000 - reported));
        }
    }).observe(tile, { subtree: true, childList: true, characterData: true });
}"""
SCREEN, WHOLE_PAGE = {"width": 1440, "height": 900}, {"width": 1440, "height": 3200}
SETTLING_SECONDS = 8


def address_of(process):
    return next(line.split()[1] for line in process.stdout if line.startswith("Dashboard: "))


def opening_times(browser, address):
    """With nothing in the browser's cache."""
    with browser.new_context(viewport=SCREEN) as context:
        page, start = context.new_page(), time.perf_counter()
        page.goto(address, wait_until="commit")
        for shown in (("#best a", ".trials td"), ("#progress .trace", "#curves .trace")):
            for selector in shown:
                page.wait_for_selector(selector, state="attached")
            page.evaluate(PAINTED)
            yield time.perf_counter() - start


def opening_row(name, useful, charts):
    return {"Opened from": name, "Best and table": f"{useful:.2f} s", "Charts": f"{charts:.2f} s"}


def time_opening(lab, browser, folder, repeats):
    times = {"`trialyard ui`, as it prints its address": [], "The same server again": []}
    for _ in range(repeats):
        server = lab.spawn("trialyard", "ui", folder, "--port", free_port())
        address = address_of(server)
        for some in times.values():
            some.append(list(opening_times(browser, address)))
        server.terminate()
        server.wait()
    for name, some in times.items():
        yield opening_row(name, *map(statistics.median, zip(*some, strict=True)))


def cpu_seconds(processes):
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


def watch(lab, page, start, seconds):
    """One row of figures, for a page that stays open."""
    page.wait_for_timeout(1000 * SETTLING_SECONDS)
    chromium = [one for one in psutil.Process().children(recursive=True) if "chrom" in one.name()]
    groups, answers = (lab.processes("trialyard.ui"), chromium), []
    page.on("requestfinished", lambda request: answers.append(request))
    page.evaluate(NOTE_DELAYS, start)
    before = list(map(cpu_seconds, groups))
    page.wait_for_timeout(1000 * seconds)
    server, browser = ((cpu_seconds(a) - b) / seconds for a, b in zip(groups, before, strict=True))
    delays = page.evaluate("delays")
    sizes = [(one.url, one.sizes()["responseBodySize"]) for one in list(answers)]
    polls = [size for url, size in sizes if "cursor=" in url]
    return {
        "Results": len(delays),
        "On screen after, median": f"{statistics.median(delays):.2f} s",
        "Longest": f"{max(delays):.2f} s",
        "An update, median": f"{statistics.median(polls):,.0f} B",
        "All answers": f"{sum(size for _, size in sizes) / seconds:,.0f} B/s",
        "Server's CPU": f"{server:.1%}",
        "Chromium's CPU": f"{browser:.0%}",
    }


def resumed(lab, folder, start):
    """Returns the address that the search prints, once a trial has ended."""
    lab.write("trial.py", TRIAL.replace("START", repr(start)))
    search = lab.spawn("trialyard", "resume", folder, "--more", 1000, "--port", free_port())
    address = address_of(search)
    next(line for line in search.stdout if line.startswith("trial "))
    return address


def watch_search(lab, browser, address, start, seconds):
    for name, viewport in {"The top of the page": SCREEN, "Every chart": WHOLE_PAGE}.items():
        with browser.new_context(viewport=viewport) as context:
            page = context.new_page()
            page.goto(address)
            page.wait_for_selector("#curves .trace", state="attached")
            yield {"In sight": name} | watch(lab, page, start, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=40, help="for which a page stays open")
    args = parser.parse_args()
    with temporary_lab() as lab, sync_playwright() as playwright:
        stored = simulated_search(lab.home / "nni-experiments/large", args.trials, epochs=20)
        stored.config |= {
            "trialCommand": "trialyard-exec trial.py",
            "trialCodeDirectory": str(lab.folder),
            "trialConcurrency": 2,
            "tuner": {"name": "Random", "classArgs": {"optimize_mode": "maximize"}},
            "trainingService": {"platform": "local"},
        }
        folder = stored.save()
        chromium = shutil.which("chromium") or shutil.which("google-chrome")
        browser = playwright.chromium.launch(executable_path=chromium)
        print(f"{args.trials:,} trials of 20 epochs; the median of {args.repeats} runs")
        openings = list(time_opening(lab, browser, folder, args.repeats))
        address = resumed(lab, folder, start := time.time())
        name = "A search's address, which starts the server (one run)"
        print_table([*openings, opening_row(name, *opening_times(browser, address))])
        print_table(list(watch_search(lab, browser, address, start, args.seconds)))


if __name__ == "__main__":
    main()

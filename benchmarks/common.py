"""What the benchmarks share: isolation, labs and tables."""

import contextlib
import os
import statistics
import sys
import tempfile
from collections import defaultdict

import platformdirs

from tests.harness import ROOT, Lab

PEERS = ROOT / "benchmarks/peers"
# Resolves once the browser has drawn what came before.
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"

os.environ.setdefault("TRIALYARD_DATA", platformdirs.user_cache_dir("trialyard"))


def isolate():
    """Restart in a network namespace, since stock NNI and Ray listen on every interface."""
    if os.environ.get("BENCHMARK_ISOLATED"):
        return
    os.environ["BENCHMARK_ISOLATED"] = "1"
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    shell = ["sh", "-c", 'PATH=$PATH:/usr/sbin ip link set lo up && exec "$@"', "sh"]
    os.execvp("unshare", ["unshare", "--net", *user, *shell, sys.executable, *sys.orig_argv[1:]])


@contextlib.contextmanager
def temporary_lab(stock=False):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Lab(folder)) as lab:
        if stock:
            # Stock NNI at its best: the environment active, and one thread a trial.
            path = f"{lab.programs}:{lab.env['PATH']}"
            lab.env.update(TRIALYARD_PATCHES="0", PATH=path, OMP_NUM_THREADS="1")
        yield lab


def medians(repeats, measures):
    """`measures` take turns. Each returns numbers by name."""
    found = defaultdict(list)
    for _ in range(repeats):
        for name, measure in measures.items():
            for key, value in measure().items():
                found[name, key].append(value)
    return {key: statistics.median(values) for key, values in found.items()}


def print_table(rows):
    """Print dictionaries with the same keys as a Markdown table."""
    print(f"\n| {' | '.join(rows[0])} |\n|{'---|' * len(rows[0])}")
    for row in rows:
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)

"""`experiments/fashion.yml` on a head and two workers, one of which is killed while it trains."""

import argparse
import contextlib
import sys

from benchmarks.common import print_table
from tests.engine.backends.machines import ADDRESS, CLIENT_ADDRESS, Cluster, why_no_namespaces
from tests.engine.backends.ray.fashion import search_through_a_death

TIMEOUT = 1800  # one worker runs what is left, and a search may favour the widest network


def search(through_client, trials):
    settings = {"maxTrialNumber": trials} if trials else {}
    with contextlib.closing(Cluster()) as cluster:
        cluster.start("--num-cpus=1")
        machine, address = (
            (cluster.laptop, CLIENT_ADDRESS) if through_client else (cluster.head, ADDRESS)
        )
        after = trials // 4 if trials else 10
        outcome = search_through_a_death(
            cluster, machine.lab(), address, after_trials=after, timeout=TIMEOUT, **settings
        )
    scores = [one.final["default"] for one in outcome.trials if one.finals and not one.message]
    return {
        "Address": "ray://" if through_client else "host:port",
        "Trials": len(outcome.trials),
        "Seconds": f"{outcome.seconds:.0f}",
        "Retried": outcome.retried,
        "From a checkpoint": outcome.resumed,
        **outcome.faults,
        "Best validation accuracy": f"{max(scores):.4f}",
        "Exported: validation": f"{outcome.exported_score:.4f}",
        "Exported: test": f"{outcome.exported_test_score:.4f}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--client", action="store_true", help="from a machine that is no node")
    parser.add_argument("--trials", type=int, help="by default, as many as the config has")
    args = parser.parse_args()
    if reason := why_no_namespaces():
        sys.exit(f"no network namespace can be made: {reason}")
    print_table([search(args.client, args.trials)])

"""Suits a search to a Ray cluster."""

from dataclasses import replace

from trialyard.core.process import usable_cores
from trialyard.engine.backends.ray.connection import query_node_sizes
from trialyard.engine.config import TUNER
from trialyard.engine.config.cluster import Cluster
from trialyard.tune.search import Search
from trialyard.tune.task import Task

MOST_AT_ONCE = 64


def fit_cluster(cluster: Cluster, task: Task) -> tuple[Cluster, int]:
    """What each trial asks for, and how many of them run at once."""
    sizes = query_node_sizes(cluster)
    if task.uses_all_cores and not cluster.has_chosen_cpus:  # the plan rests on this machine
        most = max(cpus for cpus, gpus in sizes if gpus >= cluster.gpus)
        cluster = Cluster(cluster.address, min(usable_cores(), most), cluster.gpus)
    return cluster, min(cluster.capacity(sizes), MOST_AT_ONCE)


def on_cluster(search: Search, cluster: Cluster, capacity: int) -> Search:
    # A staged search needs each trial's result before the last one starts.
    count = capacity if search.tuner == TUNER else 1
    line = f"Cluster: {cluster.address}; {count} at once, each with {cluster.needs}."
    return replace(search, lines=[*search.lines, line], concurrency=count, cluster=cluster)

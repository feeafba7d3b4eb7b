"""Suits a search to a Ray cluster."""

import dataclasses
from dataclasses import dataclass

from trialyard.config.cluster import Cluster
from trialyard.host import usable_cores
from trialyard.launch.cluster.preflight import query_node_sizes
from trialyard.tune.search import TUNER, Search

MOST_AT_ONCE = 64


@dataclass(frozen=True)
class Seats:
    cluster: Cluster
    count: int


def find_seats(cluster: Cluster, *, for_images: bool) -> Seats:
    sizes = query_node_sizes(cluster)
    if for_images and not cluster.has_chosen_cpus:  # the plan rests on this machine's speed
        most = max(cpus for cpus, gpus in sizes if gpus >= cluster.gpus)
        cluster = Cluster(cluster.address, min(usable_cores(), most), cluster.gpus)
    return Seats(cluster, min(cluster.capacity(sizes), MOST_AT_ONCE))


def seated(search: Search, seats: Seats) -> Search:
    # A staged search needs each trial's result before the last one starts.
    count, cluster = seats.count if search.tuner == TUNER else 1, seats.cluster
    line = f"Cluster: {cluster.address}; {count} at once, each with {cluster.needs}."
    return dataclasses.replace(
        search, lines=[*search.lines, line], concurrency=count, launcher_flags=cluster.flags()
    )

from pathlib import Path
from typing import Annotated

import typer

from trialyard.cli.cluster_options import Cpus, Gpus, Ray

PORT_HELP = "Of the web UI. Default: 8080, or the next that is free."


def run(
    config: Annotated[Path, typer.Argument(help="An NNI experiment config.")],
    port: Annotated[int | None, typer.Option(metavar="N", help=PORT_HELP)] = None,
    ray: Ray = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
) -> None:
    """Run a search in the foreground, and print its best trial."""
    from trialyard.config.cluster import chosen_cluster
    from trialyard.runner.progress import closing_lines
    from trialyard.runner.search import SearchFailed, SearchInterrupted, run_search

    try:
        experiment = run_search(config, port=port, cluster=chosen_cluster(ray, cpus, gpus))
    except SearchInterrupted as stop:
        print(*closing_lines(stop.experiment), "", stop, sep="\n")
        raise typer.Exit(stop.exit_code) from None
    except SearchFailed as failure:
        print(*closing_lines(failure.experiment), sep="\n", flush=True)
        raise
    print(*closing_lines(experiment), sep="\n", flush=True)
    experiment.best()  # a search with no best trial has failed, and this says why

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from trialyard.cli.cluster_options import Cpus, Gpus, Ray
from trialyard.cli.search_options import Detach, Port


def run(
    config: Annotated[Path, typer.Argument(help="An NNI experiment config.")],
    port: Port = None,
    ray: Ray = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    detach: Detach = False,
) -> None:
    """Run a search in the foreground, and print its best trial."""
    from trialyard.engine.config.cluster import chosen_cluster
    from trialyard.engine.runner.detached import detachable
    from trialyard.engine.runner.search import run_search

    with detachable(detach):
        show_end(lambda: run_search(config, port=port, cluster=chosen_cluster(ray, cpus, gpus)))


def show_end(search: Callable[[], Any]) -> None:
    """Run a search, and however it ends, say what it found."""
    from trialyard.engine.runner.progress import closing_lines
    from trialyard.engine.runner.search import SearchFailed, SearchInterrupted
    from trialyard.sweep.command_search import best_lines

    def show(experiment: Any) -> None:
        print(*closing_lines(experiment, best_lines(experiment)), sep="\n", flush=True)

    try:
        experiment = search()
    except SearchInterrupted as stop:
        show(stop.experiment)
        print("", stop, sep="\n")
        raise typer.Exit(stop.exit_code) from None
    except SearchFailed as failure:
        show(failure.experiment)
        raise
    show(experiment)
    experiment.best()  # a search with no best trial has failed, and this says why

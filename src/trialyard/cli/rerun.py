from typing import Annotated

import typer

from trialyard.cli.results import ExperimentArgument
from trialyard.cli.search_options import Jobs, Port


def rerun(
    exp: ExperimentArgument = None,
    top: Annotated[int, typer.Option(min=1, metavar="K", help="How many of the best trials.")] = 3,
    seeds: Annotated[int, typer.Option(min=2, metavar="N", help="Runs of each.")] = 5,
    jobs: Jobs = None,
    port: Port = None,
) -> None:
    """Run the best trials again on fresh seeds, and tell a true lead from luck."""
    from trialyard.engine.runner.search import SearchInterrupted
    from trialyard.results.experiment import open_experiment
    from trialyard.sweep.comparison import comparison_lines
    from trialyard.sweep.rerun import best_trials, rerun, reruns_of

    experiment = open_experiment(exp)
    trials, stop = best_trials(experiment, top), None
    try:
        again = rerun(experiment, trials, seeds, jobs, port)
    except SearchInterrupted as error:
        again, stop = error.experiment, error
    print("", *comparison_lines(reruns_of(trials, again), experiment.objective), sep="\n")
    if stop:
        raise typer.Exit(stop.exit_code)
    again.best()  # with no score at all it has failed, and this says why

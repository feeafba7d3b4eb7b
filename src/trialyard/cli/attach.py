import typer

from trialyard.cli.results import ExperimentArgument
from trialyard.cli.run import show_end


def attach(exp: ExperimentArgument = None) -> None:
    """Follow a running search, and end with its result. Ctrl-C leaves it running."""
    from trialyard.engine.runner.attach import follow_command, follow_search, outcome_of
    from trialyard.engine.runner.detached import how_to_go_on
    from trialyard.results.experiment import open_experiment

    experiment = open_experiment(exp)
    try:
        follow_search(experiment)
        exit_code = follow_command(experiment.folder)
    except KeyboardInterrupt:
        print("", how_to_go_on(experiment.id), sep="\n")
        raise typer.Exit(130) from None
    if exit_code is not None:
        raise typer.Exit(exit_code)
    show_end(lambda: outcome_of(experiment.folder))

from typing import Annotated

import typer

from trialyard.cli.results import ExperimentArgument
from trialyard.cli.run import show_end
from trialyard.cli.search_options import Budget, Detach, Jobs, Port


def resume(
    exp: ExperimentArgument = None,
    more: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Trials beyond those that it has.")
    ] = None,
    budget: Budget = None,
    jobs: Jobs = None,
    port: Port = None,
    detach: Detach = False,
) -> None:
    """Go on with a search, in the foreground."""
    import time

    from trialyard.core.text import parse_duration
    from trialyard.engine.runner.detached import detachable
    from trialyard.engine.runner.limits import raised_limits
    from trialyard.engine.runner.search import resume_search
    from trialyard.results.experiment import open_experiment
    from trialyard.sweep.command_search import record_code
    from trialyard.sweep.search import Watch

    seconds = None if budget is None else parse_duration("--budget", budget)
    deadline = seconds and time.time() + seconds
    experiment = open_experiment(exp)
    changes = raised_limits(experiment, more, seconds) | (
        {"trialConcurrency": jobs} if jobs else {}
    )
    record_code(experiment)
    watch = Watch() if "trialyard.sweep." in experiment.trial_command else None
    with detachable(detach):
        show_end(
            lambda: resume_search(experiment, changes, port=port, deadline=deadline, watch=watch)
        )

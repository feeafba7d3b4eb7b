import functools
from typing import Annotated

import typer

from trialyard.cli.cluster_options import Cpus, Gpus, Ray
from trialyard.cli.run import show_end
from trialyard.cli.search_options import Budget, Detach, Jobs, Port

COMMAND_HELP = (
    "After --, with a distribution in quotes for each value to tune: uniform(LOW,HIGH), "
    "loguniform, int, logint or choice(A,B), with step= and start=. {trial_dir} and {seed} are "
    "filled in."
)
Names = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="The score, as it is printed. Repeat for several goals."),
]


def sweep(
    command: Annotated[list[str] | None, typer.Argument(help=COMMAND_HELP)] = None,
    maximize: Names = None,
    minimize: Names = None,
    require: Annotated[
        list[str] | None,
        typer.Option(metavar="LIMIT", help="Such as 'latency_ms <= 5'. Repeatable."),
    ] = None,
    trials: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Default: 30, unless there is a budget.")
    ] = None,
    budget: Budget = None,
    jobs: Jobs = None,
    name: Annotated[
        str | None, typer.Option(help="Of the experiment. Default: the script's.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**31 - 1, metavar="N", help="Of the tuner and {seed}.")
    ] = None,
    pattern: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Finds the score, in its first group.")
    ] = None,
    score: Annotated[
        str,
        typer.Option(metavar="last|best|mean:K", help="The value of a trial's curve that counts."),
    ] = "last",
    progress: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A printed share of the training, from 0 to 1."),
    ] = None,
    grace: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Of its length, before which no trial is stopped."),
    ] = None,
    no_early_stopping: Annotated[
        bool, typer.Option("--no-early-stopping", help="Run every trial to its end.")
    ] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Stops a trial that runs longer.")
    ] = None,
    port: Port = None,
    ray: Ray = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    detach: Detach = False,
) -> None:
    """Tune the arguments of any script, unedited."""
    from trialyard.core.text import parse_duration
    from trialyard.engine.config.cluster import chosen_cluster
    from trialyard.engine.runner.detached import detachable
    from trialyard.sweep.command import Command
    from trialyard.sweep.command_search import sweep
    from trialyard.sweep.search import Limits, Rules, objective_of

    seconds = None if budget is None else parse_duration("--budget", budget)
    longest = None if timeout is None else parse_duration("--timeout", timeout)
    search = functools.partial(
        sweep,
        Command(command or []),
        objective_of(maximize, minimize, require),
        Limits(trials, seconds, jobs or 1),
        Rules(score, progress, grace, not no_early_stopping, longest),
        name=name,
        seed=seed,
        pattern=pattern,
        port=port,
        cluster=chosen_cluster(ray, cpus, gpus),
    )
    with detachable(detach):
        show_end(search)

"""The commands that prepare a search of a user's own code, start, follow or go on with one."""

import functools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from trialyard.cli.options import (
    Budget,
    Cpus,
    Detach,
    ExperimentArgument,
    Gpus,
    Jobs,
    Port,
    Ray,
    Slurm,
)
from trialyard.core.errors import InputError

COMMAND_HELP = (
    "After --, with a distribution in quotes for each value to tune: uniform(LOW,HIGH), "
    "loguniform, int, logint or choice(A,B), with step= and start=, and after it a condition "
    "such as `if optimizer=sgd`. {NAME} follows a tuned value. {trial_dir}, {seed} and "
    "{config} are filled in."
)
Names = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME", help="The score, as it is printed or logged. Repeat for several goals."
    ),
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
    config: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The script's YAML, JSON or TOML settings, for --set."),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=DISTRIBUTION",
            help="Tunes a key of --config, such as optim.lr. Repeatable.",
        ),
    ] = None,
    pattern: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Finds the score, in its first group.")
    ] = None,
    metrics_file: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="A CSV or JSON Lines file of metrics that it writes."),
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
    slurm: Slurm = None,
    ray: Ray = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    detach: Detach = False,
) -> None:
    """Tune the arguments of any script, unedited."""
    from trialyard.core.process import active_environment
    from trialyard.core.text import parse_duration
    from trialyard.engine.config.cluster import chosen_place
    from trialyard.engine.runner.detached import detachable
    from trialyard.sweep.command import Command
    from trialyard.sweep.search import Limits, Rules, objective_of, sweep

    seconds = None if budget is None else parse_duration("--budget", budget)
    longest = None if timeout is None else parse_duration("--timeout", timeout)
    cluster = chosen_place(slurm, ray, cpus, gpus)
    environment = None if ray else active_environment()  # a Ray node has its own
    search = functools.partial(
        sweep,
        Command(command or [], config, assignments or [], environment),
        objective_of(maximize, minimize, require),
        Limits(trials, seconds, jobs or 1, None if cluster else gpus),
        Rules(score, progress, grace, not no_early_stopping, longest),
        name=name,
        seed=seed,
        pattern=pattern,
        metrics_file=metrics_file,
        port=port,
        cluster=cluster,
    )
    with detachable(detach):
        run_and_summarize(search)


def run(
    config: Annotated[Path, typer.Argument(help="An NNI experiment config.")],
    port: Port = None,
    slurm: Slurm = None,
    ray: Ray = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    detach: Detach = False,
) -> None:
    """Run a search in the foreground, and print its best trial."""
    from trialyard.engine.config.cluster import chosen_place
    from trialyard.engine.runner.detached import detachable
    from trialyard.engine.runner.search import run_search

    with detachable(detach):
        run_and_summarize(
            lambda: run_search(
                config, port=port, cluster=chosen_place(slurm, ray, cpus, gpus), gpus=gpus
            )
        )


def run_and_summarize(search: Callable[[], Any]) -> None:
    """Run a search, and print what it found however it ends."""
    from trialyard.engine.runner.progress import closing_lines
    from trialyard.engine.runner.search import SearchFailed, SearchInterrupted
    from trialyard.sweep.search import best_lines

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
    from trialyard.engine.runner.search import raised_limits, resume_search
    from trialyard.results.experiment import open_experiment
    from trialyard.sweep.search import SweepWatch, record_code

    seconds = None if budget is None else parse_duration("--budget", budget)
    deadline = seconds and time.time() + seconds
    experiment = open_experiment(exp)
    changes = raised_limits(experiment, more, seconds) | (
        {"trialConcurrency": jobs} if jobs else {}
    )
    record_code(experiment)
    watch = SweepWatch() if "trialyard.sweep." in experiment.trial_command else None
    with detachable(detach):
        run_and_summarize(
            lambda: resume_search(experiment, changes, port=port, deadline=deadline, watch=watch)
        )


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
    from trialyard.sweep.rerun import best_trials, comparison_lines, rerun, reruns_of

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


def attach(exp: ExperimentArgument = None) -> None:
    """Follow a running search, and end with its result. Ctrl-C leaves it running."""
    from trialyard.engine.runner.detached import how_to_go_on
    from trialyard.engine.runner.search import follow_command, follow_search, outcome_of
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
    run_and_summarize(lambda: outcome_of(experiment.folder))


FOLDERS = ("trials", "evaluators", "search_spaces", "experiments")


def init(directory: Annotated[Path, typer.Argument(help="Made if it is missing.")]) -> None:
    """Write the workspace: trials, evaluators, search spaces and experiments."""
    package = Path(__file__).parents[1]
    # A wheel carries the folders; an editable install finds them in the checkout.
    source = package / "workspace" if (package / "workspace").is_dir() else package.parents[1]
    copies = {
        directory / file.relative_to(source): file
        for folder in FOLDERS
        for file in sorted((source / folder).glob("*.*"))
    }
    try:
        edited = [
            str(copy)
            for copy, file in copies.items()
            if copy.exists() and copy.read_bytes() != file.read_bytes()
        ]
        if edited:
            raise InputError(f"would overwrite {', '.join(edited)}; choose another folder")
        for copy, file in copies.items():
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
    except OSError as error:
        raise InputError(f"cannot write to {directory}: {error.strerror}") from None
    print(f"Wrote the workspace to {directory}. From there, run:")
    print("  trialyard run experiments/fashion.yml")


def check(config: Annotated[Path, typer.Argument(help="An NNI experiment config.")]) -> None:
    """List every problem of a config and its search space."""
    from trialyard.engine.config.loading import load_config

    _, warnings = load_config(config)
    for warning in warnings:
        print(f"warning: {warning}")
    print(f"{config} is ready to run.")


NAME_HELP = "fashion-mnist, mnist, cifar-10, flowers-102, digits, diabetes, or an image folder."


def data(name: Annotated[str, typer.Argument(help=NAME_HELP)]) -> None:
    """Fetch, verify and cache a data set."""
    from trialyard.core.process import cache_folder
    from trialyard.data import load

    found = load(name)
    splits = {"train": found.train, "validation": found.validation, "test": found.test}
    counts = ", ".join(f"{len(split):,} {label}" for label, split in splits.items() if split)
    shape = "x".join(map(str, found.shape))
    target = f"{len(found.classes)} classes" if found.classes else "a numeric target"
    print(f"{found.name}: {counts}; inputs of {shape}, {target}; cached in {cache_folder()}")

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
    "The command to run, after --. In place of each value to tune, write a distribution in quotes: "
    "`uniform(LOW,HIGH)`, `loguniform(LOW,HIGH)`, `int(LOW,HIGH)`, `logint(LOW,HIGH)` or "
    "`choice(A,B)`. `{trial_dir}` becomes the folder for the trial's files, `{seed}` its seed, "
    "`{config}` its copy of --config, and `{NAME}` the value of the parameter NAME."
)
GOAL_HELP = "A metric to {}, named as the script prints or logs it. Repeat for several goals."
REQUIRE_HELP = "A limit that the best trial must meet, such as 'latency_ms <= 5'. Repeatable."
TRIALS_HELP = "The number of trials. Default: 30, or no limit with --budget."
SEED_HELP = "Seeds the tuner. A trial's `{seed}` is this, or 0, plus the trial's number."
CONFIG_HELP = "The script's YAML, JSON or TOML settings. Each trial gets a copy, changed by --set."
SET_HELP = "Tune a key of --config, as in 'optim.lr=uniform(0,1)', or fix its value. Repeatable."
PATTERN_HELP = "Take the score from the first group of this pattern, or metrics from named groups."
METRICS_HELP = "Read metrics from this CSV or JSON Lines file of the script's. It may have a `*`."
SCORE_HELP = "Which of a trial's scores counts: the last, the best, or the mean of the last K."
PROGRESS_HELP = "The metric that tells how much of a trial is done, from 0 to 1."
GRACE_HELP = "Stop no trial early before this share of its length, such as 0.2."
Texts = list[str] | None


def sweep(
    command: Annotated[list[str] | None, typer.Argument(help=COMMAND_HELP)] = None,
    maximize: Annotated[Texts, typer.Option(metavar="NAME", help=GOAL_HELP.format("raise"))] = None,
    minimize: Annotated[Texts, typer.Option(metavar="NAME", help=GOAL_HELP.format("lower"))] = None,
    require: Annotated[Texts, typer.Option(metavar="LIMIT", help=REQUIRE_HELP)] = None,
    trials: Annotated[int | None, typer.Option(min=1, metavar="N", help=TRIALS_HELP)] = None,
    budget: Budget = None,
    jobs: Jobs = None,
    name: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="The experiment's name. Default: the script's."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**31 - 1, metavar="N", help=SEED_HELP)
    ] = None,
    config: Annotated[str | None, typer.Option(metavar="FILE", help=CONFIG_HELP)] = None,
    assignments: Annotated[
        Texts, typer.Option("--set", metavar="KEY=DISTRIBUTION", help=SET_HELP)
    ] = None,
    pattern: Annotated[str | None, typer.Option(metavar="REGEX", help=PATTERN_HELP)] = None,
    metrics_file: Annotated[str | None, typer.Option(metavar="PATH", help=METRICS_HELP)] = None,
    score: Annotated[str, typer.Option(metavar="last|best|mean:K", help=SCORE_HELP)] = "last",
    progress: Annotated[str | None, typer.Option(metavar="NAME", help=PROGRESS_HELP)] = None,
    grace: Annotated[float | None, typer.Option(metavar="SHARE", help=GRACE_HELP)] = None,
    no_early_stopping: Annotated[
        bool, typer.Option("--no-early-stopping", help="Run every trial to its end.")
    ] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Stop a trial that runs longer than this.")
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
    """Run an NNI config in the foreground, and print its best trial."""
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
        int | None, typer.Option(min=1, metavar="N", help="Raise the trial limit by this many.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="TIME", help="Search this long from now, such as 10m.")
    ] = None,
    jobs: Jobs = None,
    port: Port = None,
    detach: Detach = False,
) -> None:
    """Go on with a search that has stopped or ended."""
    import time

    from trialyard.core.text import parse_duration, say
    from trialyard.engine.config import JOBS
    from trialyard.engine.runner import limits
    from trialyard.engine.runner.detached import detachable
    from trialyard.engine.runner.search import resume_search
    from trialyard.results.experiment import open_experiment
    from trialyard.results.folders import refuse_in_use
    from trialyard.sweep.search import SweepWatch, record_code

    seconds = None if budget is None else parse_duration("--budget", budget)
    deadline = seconds and time.time() + seconds
    experiment = open_experiment(exp)
    refuse_in_use(experiment.folder)
    changes, notes = limits.limits_for_resume(experiment, more, seconds)
    changes |= {JOBS: jobs} if jobs else {}
    for line in notes + limits.describe_changes(limits.limits_of(experiment.config), changes):
        say(line)
    if not (more or seconds) and experiment.has_reached_a_limit():
        say("note: this search has reached its limit; --more N or --budget TIME raises it")
    settings = limits.as_settings(changes)
    record_code(experiment)
    watch = SweepWatch() if "trialyard.sweep." in experiment.trial_command else None
    with detachable(detach):
        run_and_summarize(
            lambda: resume_search(experiment, settings, port=port, deadline=deadline, watch=watch)
        )


def rerun(
    exp: ExperimentArgument = None,
    top: Annotated[int, typer.Option(min=1, metavar="K", help="Rerun the best K trials.")] = 3,
    seeds: Annotated[int, typer.Option(min=2, metavar="N", help="Run each on N new seeds.")] = 5,
    jobs: Jobs = None,
    port: Port = None,
) -> None:
    """Run the best trials again on fresh seeds, and tell a true lead from luck."""
    from trialyard.results.experiment import open_experiment
    from trialyard.sweep.rerun import best_trials, rerun

    experiment = open_experiment(exp)
    trials = best_trials(experiment, top)
    run_and_summarize(lambda: rerun(experiment, trials, seeds, jobs, port))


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


def init(directory: Annotated[Path, typer.Argument(help="The folder to write to.")]) -> None:
    """Copy the shipped scripts, search spaces and configs into a folder, to edit."""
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
    print("  trialyard run experiments/digits.yml")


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

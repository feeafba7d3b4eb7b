"""The search for a table."""

from pathlib import Path

from trialyard.host import usable_cores
from trialyard.results.experiment import Experiment
from trialyard.tables.conclusion import conclude
from trialyard.tables.options import Options
from trialyard.tables.prepare import prepare
from trialyard.tables.space import search_space, starting_points
from trialyard.text import counted, duration
from trialyard.tune.budget import Budget
from trialyard.tune.search import PREPARED, Search

LARGE_ROWS, LARGE_CONCURRENCY = 200_000, 4  # each trial holds its own copy of the rows
FEWEST_TRIALS = 7
SPARE_SHARE, MOST_SPARE_SECONDS = 0.1, 6  # after the search, for families with no finished trial


def table_search(
    data: str, options: Options, folder: Path, budget: Budget, seats: int | None = None
) -> Search:
    """`seats` is how many trials a cluster runs at once."""
    plan = prepare(data, folder / PREPARED, options, budget.left)
    concurrency = seats or usable_cores()  # a trial uses one
    if plan.rows > LARGE_ROWS and not seats:
        concurrency = min(concurrency, LARGE_CONCURRENCY)
    seconds = max(5, budget.left)  # the config must be worth running again
    each = seconds * min(0.5, concurrency / FEWEST_TRIALS)
    return Search(
        name=Path(data).name,
        lines=[
            *plan.lines,
            f"Search: {counted(concurrency, 'trial')} at once, each {duration(each)} at most.",
        ],
        warnings=plan.warnings,
        module="trialyard.tables.trial",
        arguments=[PREPARED, "--seconds", f"{each:.1f}"],
        space=search_space(plan),
        tuner_arguments={
            "optimize_mode": plan.direction,
            "seed": options.seed,
            "initial_points": starting_points(plan),
        },
        seconds=seconds,
        concurrency=concurrency,
        stops_early=True,
        needs_trial=False,
    )


def export_table(budget: Budget, experiment: Experiment, folder: Path) -> list[str]:
    spare = min(SPARE_SHARE * budget.seconds, MOST_SPARE_SECONDS)
    return conclude(folder / PREPARED, spare, experiment, folder)

"""The task for a table. It never loads torch."""

from dataclasses import asdict
from pathlib import Path

from trialyard.core.process import usable_cores
from trialyard.core.text import counted, duration
from trialyard.results.experiment import Experiment
from trialyard.tables.families.portfolio import search_space, starting_points
from trialyard.tables.prepare.writing import prepare
from trialyard.tables.prepared import open_table
from trialyard.tables.selection import export_best
from trialyard.tune.task import PREPARED, Request, Search, refuse_flags

LARGE_ROWS, LARGE_CONCURRENCY = 200_000, 4  # each trial holds its own copy of the rows
LONGEST_SHARE = 0.23  # of all workers' time, for one trial; each family then gets a turn
LONGEST_SHARE_WHEN_SHORT = 0.45  # where a fit on all rows is worth more than another family
SPARE_SECONDS, SPARE_SHARE, MAX_SPARE_SECONDS = 1, 0.015, 30


class TableTask:
    """The `Task` for a table."""

    uses_all_cores = False
    needs_trial = False
    overtime = 0.0

    def __init__(self, request: Request) -> None:
        hint = "if it lists image files, name their column with --image"
        refuse_flags(
            asdict(request.images), f"is for images, and {request.data} is a table; {hint}"
        )
        self._request = request
        self.spare = min(SPARE_SECONDS + SPARE_SHARE * request.budget.seconds, MAX_SPARE_SECONDS)

    def prepare(self, capacity: int | None, prepared: Path) -> Search:
        request, budget = self._request, self._request.budget
        plan = prepare(request.data, prepared, request.options, budget.left)
        concurrency = capacity or usable_cores()
        if plan.rows > LARGE_ROWS and not capacity:
            concurrency = min(concurrency, LARGE_CONCURRENCY)
        seconds = max(5, budget.left)  # the config must be worth running again
        share = LONGEST_SHARE_WHEN_SHORT if plan.is_short_of_time else LONGEST_SHARE
        each = seconds * min(0.5, concurrency * share)
        pace = f"Search: {counted(concurrency, 'trial')} at once, each {duration(each)} at most."
        return Search(
            name=Path(request.data).name,
            lines=[*plan.lines, pace],
            warnings=plan.warnings,
            command=["trialyard.tables.trial", str(prepared), "--seconds", f"{each:.1f}"],
            space=search_space(plan),
            direction=plan.direction,
            tuner_arguments={"seed": plan.seed, "initial_points": starting_points(plan)},
            seconds=seconds,
            concurrency=concurrency,
        )

    def export(self, experiment: Experiment) -> list[str]:
        folder = self._request.folder
        # An earlier release, whose search this may finish, kept the rows in the working folder.
        home = folder if (folder / PREPARED).exists() else experiment.folder
        return export_best(open_table(home / PREPARED), self.spare, experiment, folder)

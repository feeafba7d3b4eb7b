"""Fills the page's template."""

import contextlib
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from plotly.offline import get_plotlyjs

from trialyard.core.errors import InputError
from trialyard.core.files import DATABASE, write_output
from trialyard.core.space import distributions_of
from trialyard.models.bundles.folder import Exported, find_exported
from trialyard.report import charts, exported, model, ranges, repeat
from trialyard.report.clock import search_clock
from trialyard.report.importance import importance_of
from trialyard.report.templates import joined, template
from trialyard.results.experiment import Experiment
from trialyard.results.failures import by_cause
from trialyard.results.formats import code_column, objective_columns, spread
from trialyard.results.masked import masked_experiment
from trialyard.results.provenance import read_starts
from trialyard.results.records import TrialRecord, dotted_names, flattened, leaves

CHART_MODULES = ("cells.js", "axes.js", "plot.js", "charts.js", "parallel.js", "report.js")


def write_report(experiment: Experiment, path: str | Path, bundle: Exported | None = None) -> None:
    """Write the page to `path`, in one step. Missing folders are made.

    It leads with the model in `bundle`, by default the one that was exported of the experiment.
    """
    bundle = bundle or find_exported(experiment.id, experiment.config)
    path = Path(path).expanduser()
    with contextlib.suppress(OSError):
        if path.samefile(experiment.folder / DATABASE):
            raise InputError(f"{path} is the experiment's database; choose another file")
    page = _render(masked_experiment(experiment), bundle)
    write_output(path, [page.encode(errors="backslashreplace")])


def _render(experiment: Experiment, bundle: Exported | None) -> str:
    assets = {
        "page.css": joined("colors.css", "page.css"),
        "table.js": joined("cells.js", "table.js"),
        "charts.js": joined(*CHART_MODULES),
        "model.css": joined("model.css"),
        "model.js": joined("model.js"),
    }
    return template("page.html").render(
        **_content(experiment, bundle),
        assets=assets | {"plotly.js": get_plotlyjs()},
        written=time.time(),
        version=metadata.version("trialyard"),
    )


def _content(experiment: Experiment, bundle: Exported | None) -> dict[str, Any]:
    ranked = experiment.ranked()
    best = None if experiment.why_no_best() else ranked[0]
    importance = importance_of(experiment.trials, experiment.objective)
    shares = importance and importance.printable_shares
    clock = search_clock(experiment)
    starts = read_starts(experiment.folder)
    manifest = model.manifest_of(best) if best else None
    errors = model.errors_of(bundle.files if bundle else best.folder if best else None)
    data = {
        "search": charts.search_data(experiment, ranked) | {"shares": shares},
        "residuals": errors.get("residuals"),
        "table": _table(experiment, ranked + experiment.ranked_imports()),
    }
    return {
        "experiment": experiment,
        "best": best and _best(experiment, best, starts),
        "manifest": manifest,
        "exported": bundle and exported.describe(bundle, experiment, best),
        "clock": clock,
        "importance": importance,
        "confusion": errors.get("confusion"),
        "pictures": model.mistakes_of(experiment, bundle, best),
        "causes": by_cause(experiment.trials),
        "starts": starts,
        "seeds": repeat.seeds_of(experiment, best, manifest),
        "data": data,
    }


def _best(experiment: Experiment, best: TrialRecord, starts: list[Any]) -> dict[str, Any]:
    distributions = dict(distributions_of(experiment.space, best.parameters))
    names = dotted_names({keys for trial in experiment.trials for keys in leaves(trial.parameters)})
    parameters = []
    for keys, value in leaves(best.parameters).items():
        row = {"name": names[keys], "value": value}
        if found := distributions.get(keys):
            row |= {"range": ranges.describe(found), "edge": ranges.edge_of(found, value)}
        parameters.append(row)
    return {
        "trial": best,
        "parameters": parameters,
        "metrics": {name: x for name, x in flattened(best.metrics).items() if name != "default"},
        "command": repeat.repeat_command(experiment, best, repeat.cores_of(best, starts)),
    }


def _table(experiment: Experiment, ranked: list[TrialRecord]) -> dict[str, Any]:
    columns: list[tuple[str, list[Any]]] = [
        ("Rank", list(range(1, len(ranked) + 1))),
        ("Trial", [trial.number for trial in ranked]),
        ("Id", [trial.id for trial in ranked]),
        ("Status", [trial.status_word for trial in ranked]),
        ("Score", [trial.score for trial in ranked]),
        *objective_columns(experiment, ranked).items(),
        *((name.title(), marks) for name, marks in code_column(experiment, ranked).items()),
        ("Seconds", [trial.seconds and round(trial.seconds, 1) for trial in ranked]),
    ]
    for name, values in spread([trial.parameters for trial in ranked]).items():
        columns.append((name, [x if x is None else charts.parameter_cell(x) for x in values]))
    if any(trial.error for trial in ranked):
        columns.append(("Error", [trial.error for trial in ranked]))
    cells = ([x if isinstance(x, list | None) else charts.cell(x) for x in xs] for _, xs in columns)
    return {"names": [name for name, _ in columns], "rows": [*map(list, zip(*cells, strict=True))]}

"""Fills the page's template."""

import contextlib
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from trialyard.bundles.exported import Exported, find_exported
from trialyard.core.layout import DATABASE
from trialyard.core.space import distributions_of
from trialyard.core.status import Status
from trialyard.errors import InputError
from trialyard.files import write_output
from trialyard.report import charts, exported, model, ranges, repeat
from trialyard.report.importance import importance_of
from trialyard.results.experiment import Experiment
from trialyard.results.failures import by_cause
from trialyard.results.formats import objective_columns, spread, strict
from trialyard.results.provenance import read_starts
from trialyard.results.records import TrialRecord, dotted_names, flattened, leaves
from trialyard.text import brief, counted, duration, literal, printable

ASSETS = Path(__file__).with_name("assets")


def write_report(experiment: Experiment, path: str | Path, bundle: Exported | None = None) -> None:
    """Write the page to `path`, in one step. Missing folders are made.

    It leads with the model in `bundle`, by default the one that was exported of the experiment.
    """
    bundle = bundle or find_exported(experiment.id, experiment.config)
    path = Path(path).expanduser()
    with contextlib.suppress(OSError):
        if path.samefile(experiment.folder / DATABASE):
            raise InputError(f"{path} is the experiment's database; choose another file")
    write_output(path, [_render(experiment, bundle).encode(errors="backslashreplace")])


def _render(experiment: Experiment, bundle: Exported | None) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS), autoescape=True, trim_blocks=True
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    templates.filters |= {
        "brief": brief,
        "counted": counted,
        "duration": duration,
        "literal": literal,
        "printable": printable,
        "rounded": exported.rounded,
        "algorithm": repeat.algorithm_name,
        "date": lambda when: time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(when)),
    }
    templates.tests["failed"] = lambda status: status is Status.FAILED
    names = ("page.css", "charts.js", "table.js", "model.css", "model.js")
    assets = {name: (ASSETS / name).read_text("utf-8") for name in names}
    return templates.get_template("page.html").render(
        **_content(experiment, bundle),
        assets=assets | {"plotly.js": get_plotlyjs()},
        written=time.time(),
        version=metadata.version("trialyard"),
    )


def _content(experiment: Experiment, bundle: Exported | None) -> dict[str, Any]:
    ranked = experiment.ranked()
    best = None if experiment.why_no_best() else ranked[0]
    judged = [trial for trial in ranked if trial.was_judged]
    axes = charts.parameter_axes(experiment.space, judged)
    importance = importance_of(axes, list(map(experiment.objective.standing, judged)))
    clock = charts.search_clock(experiment)
    starts = read_starts(experiment.folder)
    manifest = model.manifest_of(best) if best else None
    errors = model.errors_of(bundle.files if bundle else best and best.folder)
    is_log = charts.needs_log_scale(experiment)
    data = {
        "progress": charts.progress_chart(experiment, clock),
        "front": charts.front_chart(experiment),
        "curves": charts.curves_chart(ranked, best, is_log),
        "parallel": charts.parallel_chart(judged, axes, importance, is_log),
        "hasBest": best is not None,
        "residuals": errors.get("residuals"),
        "table": _table(experiment),
    }
    return {
        "experiment": experiment,
        "best": best and _best(experiment, best, starts),
        "manifest": manifest,
        "exported": bundle and exported.describe(bundle, experiment, best),
        "clock": clock,
        "importance": importance,
        "confusion": errors.get("confusion"),
        "causes": by_cause(experiment.trials),
        "starts": starts,
        "seeds": repeat.seeds_of(experiment, best, manifest),
        "data": strict(data),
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
    before = [start for start in starts if start["time"] <= (best.ended or 0)]
    return {
        "trial": best,
        "parameters": parameters,
        "metrics": {name: x for name, x in flattened(best.metrics).items() if name != "default"},
        "command": repeat.repeat_command(experiment, best, before[-1]["cores"] if before else None),
    }


def _table(experiment: Experiment) -> dict[str, Any]:
    ranked = experiment.listed()
    columns: list[tuple[str, list[Any]]] = [
        ("Rank", list(range(1, len(ranked) + 1))),
        ("Trial", [trial.number for trial in ranked]),
        ("Id", [trial.id for trial in ranked]),
        ("Status", [trial.status.word for trial in ranked]),
        ("Score", [trial.score for trial in ranked]),
        *objective_columns(experiment, ranked).items(),
        ("Seconds", [trial.seconds and round(trial.seconds, 1) for trial in ranked]),
    ]
    for name, values in spread([trial.parameters for trial in ranked]).items():
        columns.append((name, list(map(_parameter_cell, values))))
    if any(trial.error for trial in ranked):
        columns.append(("Error", [trial.error for trial in ranked]))
    cells = ([x if isinstance(x, tuple) else _cell(x) for x in values] for _, values in columns)
    return {"names": [name for name, _ in columns], "rows": [*map(list, zip(*cells, strict=True))]}


def _parameter_cell(value: Any) -> Any:
    """JavaScript would show 1.0 as 1, so that goes as a pair: to sort by, and to show."""
    if isinstance(value, float) and value.is_integer():
        return value, literal(value)
    return literal(value) if isinstance(value, str) else value


def _cell(value: Any) -> Any:
    """A number stays one, to sort as one, unless JavaScript would round it."""
    is_exact = isinstance(value, float) or (type(value) is int and abs(value) < 2**53)
    return value if value is None or is_exact else printable(brief(value))

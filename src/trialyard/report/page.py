"""Writes the report, and holds the templates and assets of pages that stand alone in one file."""

import contextlib
import re
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from trialyard.core import metrics
from trialyard.core.errors import InputError
from trialyard.core.files import DATABASE, write_output
from trialyard.core.masking import Mask
from trialyard.core.space import distributions_of
from trialyard.core.status import Status
from trialyard.core.text import brief, counted, duration, literal, printable
from trialyard.models.bundles.folder import Exported, find_exported
from trialyard.models.bundles.manifest import Manifest
from trialyard.report import charts, model
from trialyard.report.charts import search_clock
from trialyard.report.importance import importance_of
from trialyard.results.experiment import Experiment, masked_experiment
from trialyard.results.formats import as_columns, code_column, objective_columns, strict_json
from trialyard.results.provenance import (
    SWEEP_COMMAND,
    cores_of,
    is_rerun,
    is_seed,
    read_starts,
    repeat_command,
    seed_given,
)
from trialyard.results.records import TrialRecord, by_cause, dotted_names, flattened, leaves
from trialyard.results.reruns import finding_of, reruns_of
from trialyard.results.retention import saved_files

ASSETS = Path(__file__).with_name("assets")
CHART_MODULES = (
    *("cells.js", "axes.js", "plot.js", "charts.js"),
    *("parallel.js", "candidates.js", "report.js"),
)


def write_report(
    experiment: Experiment,
    path: str | Path,
    bundle: Exported | None = None,
    *,
    score_reading: Sequence[str] = (),
    failure: str | None = None,
) -> None:
    """Write the page to `path`, in one step. Missing folders are made.

    It leads with the model in `bundle`, by default the one that was exported of the experiment.
    `score_reading` says how the best trial's score was read, and `failure` why the search failed.
    """
    bundle = bundle or find_exported(experiment.id, experiment.config)
    path = Path(path).expanduser()
    with contextlib.suppress(OSError):
        if path.samefile(experiment.folder / DATABASE):
            raise InputError(f"{path} is the experiment's database; choose another file")
    mask = Mask(experiment.config)
    told = {
        "score_reading": list(map(mask.output, score_reading)),
        "failure": failure and mask.output(failure),
        "findings": [finding_of(rerun, experiment) for rerun in reruns_of(experiment)],
    }
    page = _render(masked_experiment(experiment), bundle, told)
    write_output(path, [page.encode(errors="backslashreplace")])


def _render(experiment: Experiment, bundle: Exported | None, told: dict[str, Any]) -> str:
    from plotly.offline import get_plotlyjs  # an evaluation's page needs no Plotly

    assets = {
        "page.css": joined("colors.css", "page.css"),
        "table.js": joined("cells.js", "table.js"),
        "charts.js": joined(*CHART_MODULES),
        "model.css": joined("model.css"),
        "model.js": joined("model.js"),
    }
    return template("page.html").render(
        **_content(experiment, bundle),
        **told,
        assets=assets | {"plotly.js": get_plotlyjs()},
        written=time.time(),
        version=metadata.version("trialyard"),
    )


def _content(experiment: Experiment, bundle: Exported | None) -> dict[str, Any]:
    ranked = experiment.ranked()
    best = None if experiment.why_no_best() else ranked[0]
    comparison = experiment.comparison
    importance = None if comparison else importance_of(experiment.trials, experiment.objective)
    shares = importance and importance.shares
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
        "comparison": comparison,
        "best": best and _best(experiment, best, starts),
        "manifest": manifest,
        "exported": bundle and model.describe_bundle(bundle, experiment, best),
        "clock": clock,
        "importance": importance,
        "confusion": errors.get("confusion"),
        "pictures": model.mistakes_of(experiment, bundle, best),
        "causes": by_cause(experiment.trials),
        "starts": starts,
        "seeds": seeds_of(experiment, best, manifest),
        "data": data,
    }


def _best(experiment: Experiment, best: TrialRecord, starts: list[Any]) -> dict[str, Any]:
    distributions = dict(distributions_of(experiment.space, best.parameters))
    names = dotted_names({keys for trial in experiment.trials for keys in leaves(trial.parameters)})
    parameters = []
    for keys, value in leaves(best.parameters).items():
        row = {"name": names[keys], "value": value}
        if found := distributions.get(keys):
            row |= {"range": charts.describe_range(found), "edge": charts.edge_of(found, value)}
        parameters.append(row)
    return {
        "trial": best,
        "parameters": parameters,
        "files": saved_files(best),
        "metrics": {name: x for name, x in flattened(best.metrics).items() if name != "default"},
        "command": repeat_command(experiment, best, cores_of(best, starts)),
    }


def _table(experiment: Experiment, ranked: list[TrialRecord]) -> dict[str, Any]:
    comparison = experiment.comparison
    columns: list[tuple[str, list[Any]]] = [
        ("Rank", list(range(1, len(ranked) + 1))),
        ("Run" if comparison else "Trial", [trial.number for trial in ranked]),
        ("Id", [trial.id for trial in ranked]),
        ("Status", [trial.status_word for trial in ranked]),
        ("Score", [trial.score for trial in ranked]),
        *objective_columns(experiment, ranked).items(),
        *((name.title(), marks) for name, marks in code_column(experiment, ranked).items()),
        ("Seconds", [trial.seconds and round(trial.seconds, 1) for trial in ranked]),
    ]
    if comparison:
        candidates = (comparison.by_run.get(trial.id) for trial in ranked)
        columns[0] = ("Candidate", [one and one.name for one in candidates])
    if any(shares := [None if trial.succeeded else trial.progress for trial in ranked]):
        columns.append(("Progress", [None if x is None else [x, f"{x:.0%}"] for x in shares]))
    if any(trial.place for trial in ranked):
        columns.append(("Ran on", [trial.place or None for trial in ranked]))
    for name, values in as_columns([trial.parameters for trial in ranked]).items():
        columns.append((name, [x if x is None else charts.parameter_cell(x) for x in values]))
    if any(trial.error for trial in ranked):
        columns.append(("Error", [trial.error for trial in ranked]))
    cells = ([x if isinstance(x, list | None) else charts.cell(x) for x in xs] for _, xs in columns)
    return {"names": [name for name, _ in columns], "rows": [*map(list, zip(*cells, strict=True))]}


def algorithm_name(section: dict[str, Any]) -> str:
    """Return the name of a config's tuner, assessor or advisor."""
    return str(section.get("name") or section.get("className") or "unknown")


def seeds_of(
    experiment: Experiment, best: TrialRecord | None, saved: Manifest | None
) -> dict[str, str]:
    """Return the tuner's and the best trial's seeds. `saved` is that trial's manifest."""
    tuner = experiment.config.get("tuner") or experiment.config.get("advisor") or {}
    arguments = tuner.get("classArgs") or {}
    given = [value for name, value in arguments.items() if is_seed(name) and value is not None]
    tuner_seeds = [brief(seed) for seed in given] or _drawn_seeds(experiment)
    seeds = {"Tuner's seed": ", then ".join(tuner_seeds) or "none recorded"}
    whose = "Typical run's" if is_rerun(experiment) else "Best trial's"
    if best:
        command, seed = experiment.trial_command, seed_given(experiment, best)
        is_used = is_rerun(experiment) or "{seed}" in command or ".function_trial" in command
        command = command.partition(" -- ")[2] if SWEEP_COMMAND.search(command) else command
        known = dict(re.findall(r"--([\w-]+)[= ]+(\d+)", command))
        known |= {"seed": str(seed)} if is_used and seed is not None else {}
        known |= flattened(saved.settings if saved else {}) | flattened(best.parameters)
        found = {f"{whose} {name}": brief(v) for name, v in known.items() if is_seed(name)}
        if not found and saved and saved.torch_seed is not None:
            found = {f"{whose} torch seed": str(saved.torch_seed)}
        seeds |= found or {f"{whose} seed": "none recorded; whatever its script sets"}
    return seeds


def _drawn_seeds(experiment: Experiment) -> list[str]:
    """Return the seeds that a tuner without one drew, which it logs at each start."""
    with contextlib.suppress(OSError):
        log = (experiment.folder / "log" / "dispatcher.log").read_text(errors="replace")
        return list(dict.fromkeys(re.findall(r"Using random seed (\d+)", log)))
    return []


def template(name: str) -> jinja2.Template:
    """Load a template from the assets, with our filters and with escaping on."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS), autoescape=True, trim_blocks=True
    )
    templates.policies["json.dumps_function"] = strict_json
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters |= {
        "breakable": _breakable,
        "brief": brief,
        "counted": counted,
        "duration": duration,
        "literal": literal,
        "printable": printable,
        "rounded": model.rounded,
        "algorithm": algorithm_name,
        "date": lambda when: time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(when)),
    }
    templates.globals["meanings"] = metrics.MEANINGS
    templates.tests["failed"] = lambda status: status is Status.FAILED
    return templates.get_template(name)


def _breakable(name: str) -> Markup:
    """Let a line end between the parts of a name like `a.b_c=1`, so that no word is cut."""
    return Markup("<wbr>").join(re.split(r"(?<=[_=])|(?<=[a-z]\.)", name))


def joined(*names: str) -> str:
    """Join assets into one text. Modules lose their imports, since a lone page has no others."""
    text = "\n".join((ASSETS / name).read_text("utf-8") for name in names)
    return re.sub(r"^import [^;]+;$", "", text, flags=re.MULTILINE)

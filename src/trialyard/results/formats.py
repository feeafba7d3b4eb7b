"""Ranked trials as a table, CSV, JSON or a DataFrame."""

import csv
import io
import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len

from trialyard.core.text import (
    assignments,
    brief,
    duration,
    literal,
    printable,
    spreadsheet_text,
)
from trialyard.results.comparison import CONFIDENCE, Comparison
from trialyard.results.experiment import Experiment, open_experiment
from trialyard.results.records import TrialRecord, dotted_names, flattened, leaves

FIELDS = ("id", "number", "status", "parameters", "score", "metrics", "curve", "seconds", "error")
RERUN_COLUMNS = ("candidate", "candidate_mean", "candidate_lower", "candidate_upper", "verdict")
WIDEST_VALUE = 40
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")  # but for tabs and line ends


def columns_of(
    trials: list[TrialRecord],
    keep_types: Callable[[list[Any]], Any],
    added: Mapping[str, list[Any]] = {},
) -> dict[str, Any]:
    """Return a column for each parameter and metric. A taken name gets its kind as a prefix.

    `keep_types` makes a column of one parameter's values.
    """
    first, last = ("id", "number", "status", "score"), ("seconds", "error", "curve")
    columns = {name: [getattr(trial, name) for trial in trials] for name in first}
    columns |= {"status": list(map(str, columns["status"])), **added}
    for kind in ("parameters", "metrics"):
        for name, values in as_columns([getattr(trial, kind) for trial in trials]).items():
            if (kind, name) != ("metrics", "default"):
                while name in columns or name in last:
                    name = f"{kind}.{name}"
                columns[name] = keep_types(values) if kind == "parameters" else values
    return columns | {name: [getattr(trial, name) for trial in trials] for name in last}


def objective_columns(experiment: Experiment, trials: list[TrialRecord]) -> dict[str, list[Any]]:
    """Return columns for further goals and limits, and for where each trial stands."""
    if (objective := experiment.objective).is_plain:
        return {}
    front = {trial.id for trial in experiment.front()} if len(objective.goals) > 1 else ()

    def standing(trial: TrialRecord) -> str | None:
        if trial.succeeded and not objective.is_feasible(trial):
            return "breaks a limit"
        return "on the front" if trial.id in front else None

    columns = {name: [t.metrics.get(name) for t in trials] for name in objective.metrics[1:]}
    return columns | {"standing": list(map(standing, trials))}


def code_column(experiment: Experiment, trials: list[TrialRecord]) -> dict[str, list[Any]]:
    """Return a column that tells which trials ran older code, if the code was edited."""
    older = experiment.with_older_code()
    return {"code": ["older" if one.id in older else "latest" for one in trials]} if older else {}


def mark_columns(experiment: Experiment, trials: list[TrialRecord]) -> dict[str, list[Any]]:
    """Return the columns that mark older code and time-outs, and those of a rerun.

    To a program, a trial that timed out has the status of one that stopped early.
    """
    marks = code_column(experiment, trials)
    if any(trial.ending.timed_out for trial in experiment.trials):
        marks["timed_out"] = [trial.ending.timed_out for trial in trials]
    if comparison := experiment.comparison:
        facts = {
            one: (one.number, one.mean, *(one.interval.bounds or (None, None)), verdict.words)
            for one, verdict in comparison.verdicts.items()
        }
        candidates = [comparison.by_run.get(trial.id) for trial in trials]
        for at, name in enumerate(RERUN_COLUMNS):
            marks[name] = [facts[one][at] if one else None for one in candidates]
    return marks


def comparison_lines(comparison: Comparison) -> list[str]:
    """Return a table of a rerun's candidates, and the verdict on each of the leader's leads."""
    first, interval = "trial" if comparison.search else "candidate", f"{CONFIDENCE:.0%} interval"
    rows = [[first, "in the search", "mean", interval, "seeds", "verdict", "parameters"]]
    for one, verdict in comparison.verdicts.items():
        scores = short(one.search_score), short(one.mean), str(one.interval)
        values = printable(assignments(flattened(one.parameters)))
        rows.append([str(one.number), *scores, one.seeds, verdict.words, values])
    table, sentences = aligned(list(map(list, zip(*rows, strict=True)))), comparison.sentences()
    return [*table, "", *sentences] if sentences else table


def results_text(experiment: Experiment, trials: list[TrialRecord]) -> str:
    """Return what `results` shows in a terminal. A rerun's candidates come before its runs."""
    lines = [printable(experiment.headline()), ""]
    added = objective_columns(experiment, trials) | code_column(experiment, trials)
    if not (comparison := experiment.comparison):
        return "\n".join([*lines, as_table(trials, added)])
    names = [(one := comparison.by_run.get(trial.id)) and one.name for trial in trials]
    runs = as_table(trials, {"of": names} | added, "run")
    return "\n".join([*lines, *comparison_lines(comparison), "", runs])


def as_columns(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Turn nested dictionaries into columns, with None where one lacks a name."""
    flat = [leaves(row) for row in rows]
    names = dotted_names(dict.fromkeys(keys for row in flat for keys in row))
    return {name: [row.get(keys) for row in flat] for keys, name in names.items()}


def finite_or_none(value: Any) -> Any:
    """Return a nested value with None for NaN and the infinities, which JSON lacks."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {name: finite_or_none(item) for name, item in value.items()}
    return [finite_or_none(item) for item in value] if isinstance(value, list | tuple) else value


def strict_json(value: Any, **options: Any) -> str:
    """Return standard JSON, with null for NaN and the infinities."""
    try:
        return json.dumps(value, allow_nan=False, **options)  # most need no walk through them
    except ValueError:
        return json.dumps(finite_or_none(value), **options)


def as_json(trials: list[TrialRecord], added: Mapping[str, list[Any]] = {}) -> str:
    """Format the trials as a JSON list, with one on each line."""
    columns = {**{name: [getattr(trial, name) for trial in trials] for name in FIELDS}, **added}
    rows = (
        strict_json(dict(zip(columns, row, strict=True)))
        for row in zip(*columns.values(), strict=True)
    )
    return "[\n" + ",\n".join(rows) + "\n]\n" if trials else "[]\n"


def _quote_lookalikes(values: list[Any]) -> list[Any]:
    """Quote text such as "1" among numbers, since a CSV has no types."""
    if all(isinstance(value, str | None) for value in values):
        return values
    return [literal(value) if isinstance(value, str) else value for value in values]


def as_csv(trials: list[TrialRecord], added: Mapping[str, list[Any]] = {}) -> str:
    """Format the trials as CSV that a spreadsheet can open safely."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return spreadsheet_text(_CONTROLS.sub(lambda found: printable(found[0]), value))
        return strict_json(value) if isinstance(value, dict | list) else finite_or_none(value)

    text = io.StringIO()
    named = columns_of(trials, _quote_lookalikes, added)
    columns = ([name, *values] for name, values in named.items())
    csv.writer(text).writerows(map(cell, row) for row in zip(*columns, strict=True))
    return text.getvalue()


def as_table(
    trials: list[TrialRecord], added: Mapping[str, list[Any]] = {}, noun: str = "trial"
) -> str:
    """Format the trials for a terminal. Rich would take seconds over thousands of rows."""
    columns = [
        [noun, *(str(trial.number) for trial in trials)],
        ["id", *(short(trial.id) for trial in trials)],
        ["status", *(trial.status_word for trial in trials)],
        ["score", *(short(trial.score) for trial in trials)],
        *([short(name), *map(short, values)] for name, values in added.items()),
        ["time", *("-" if t.seconds is None else duration(t.seconds) for t in trials)],
    ]
    parameters = as_columns([trial.parameters for trial in trials])
    for name, values in zip(_short_apart(list(parameters)), parameters.values(), strict=True):
        columns.append([name, *_short_apart(values, literal)])
    if any(trial.error for trial in trials):
        columns.append(["error", *(printable(trial.error or "") for trial in trials)])
    return "".join(f"{line}\n" for line in aligned(columns))


def aligned(columns: list[list[str]]) -> list[str]:
    """Pad the columns, and return a line for each row."""
    padded = [*map(_padded, columns[:-1]), columns[-1]]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def short(value: Any, spelled: Callable[[Any], str] = brief) -> str:
    """Format a value for a cell of a terminal's table, and cut it if it is long."""
    text = "-" if value is None else printable(spelled(value))
    return text if len(text) <= WIDEST_VALUE else f"{text[: WIDEST_VALUE - 3]}..."


def _short_apart(values: list[Any], spelled: Callable[[Any], str] = brief) -> list[str]:
    """Format values as `short` does, but leave those whole that would then look alike."""
    texts = ["-" if value is None else printable(spelled(value)) for value in values]
    cut = {text: short(text) for text in set(texts) if len(text) > WIDEST_VALUE}
    counts = Counter(cut.values())
    return [cut[text] if text in cut and counts[cut[text]] == 1 else text for text in texts]


def _padded(cells: list[str]) -> list[str]:
    widths = [len(cell) if cell.isascii() else cell_len(cell) for cell in cells]
    widest = max(widths)
    return [cell + " " * (widest - width) for cell, width in zip(cells, widths, strict=True)]


if TYPE_CHECKING:
    import pandas as pd


def load_results(exp: str | Path | None = None) -> "pd.DataFrame":
    """Return an experiment's trials as a DataFrame, the best first.

    It only reads, so the search may be running, stopped or crashed, and may be one of stock NNI.

    Parameters
    ----------
    exp : str or Path, optional
        The experiment's folder, id or name, tried in this order. A name that several share means
        the latest of them. By default it is the experiment that was started or resumed last.

    Returns
    -------
    pandas.DataFrame
        A row for each trial. Finished trials come first, then those that were stopped early, then
        the rest, and last any imported results. The columns are:

        - ``id``, ``number`` and ``status``, such as ``"SUCCEEDED"`` or ``"EARLY_STOPPED"``.
        - ``score``: the final result, or the last report of a trial that was stopped early. It is
          NaN if there is no finite one.
        - ``code`` (``"older"`` or ``"latest"``) if the code was edited during the search, and
          ``timed_out`` if any trial reached its time limit.
        - In a rerun, ``candidate``, the number that the trial's parameters had in the search, with
          ``candidate_mean``, its 95% interval from ``candidate_lower`` to ``candidate_upper``, and
          the ``verdict``. The rows then go by candidate, and each one's typical run comes first.
        - One for each parameter and each further metric. Nested names are joined by dots, and a
          name that is taken gets the prefix ``parameters.`` or ``metrics.``.
        - ``seconds`` that the trial ran, its ``error`` in one line, and its ``curve``, the list of
          its intermediate scores.

        The frame's ``attrs`` hold the experiment's ``id``, ``name`` and ``direction``.

    Raises
    ------
    ValueError
        If there is no such experiment, or its database is damaged.

    Warns
    -----
    UserWarning
        If stock NNI had swapped scores between trials. The frame has the true pairs.

    Examples
    --------
    >>> import trialyard
    >>> trials = trialyard.load_results("digits")
    >>> best = trials.iloc[0]
    >>> trials[trials.status == "SUCCEEDED"].plot.scatter("lr", "score", logx=True)
    """
    experiment = open_experiment(exp)
    if experiment.moved:
        warnings.warn(experiment.notes()[0], stacklevel=2)
    return as_frame(experiment)


def as_frame(experiment: Experiment) -> "pd.DataFrame":
    """Return the experiment's trials as the frame of `load_results`."""
    import pandas as pd  # which the other formats do without

    with pd.option_context("mode.string_storage", "python"):  # Arrow's takes only valid Unicode
        trials = experiment.listed()
        frame = pd.DataFrame(columns_of(trials, _typed, mark_columns(experiment, trials)))
        frame = frame.astype({"number": int, "score": float, "seconds": float})
    direction = experiment.objective.direction.value
    frame.attrs = {"id": experiment.id, "name": experiment.name, "direction": direction}
    return frame


def _typed(values: list[Any]) -> Any:
    """Keep a column's integers, which pandas makes floats beside a float or a gap."""
    import pandas as pd

    kinds = set(map(type, values))
    if int not in kinds or kinds == {int}:
        return values
    fits = all(value is None or (type(value) is int and abs(value) < 2**63) for value in values)
    return pd.Series(values, dtype="Int64" if fits else object)

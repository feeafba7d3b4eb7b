"""Write an evaluation as tables, as JSON, or as a page that stands alone."""

import contextlib
import json
import time
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.files import write_output
from trialyard.core.text import counted, printable
from trialyard.data.sheets.cell_text import quoted
from trialyard.models.bundles.diagnostics import Confusion, ImageMistake, thumbnail_url
from trialyard.models.bundles.manifest import CONSTANT
from trialyard.report.model import confusion_of, coverage_rows, rounded
from trialyard.results.formats import aligned, short
from trialyard.serving.evaluation import Evaluation, Score
from trialyard.tables.measures import describe_costs

Rows = list[list[str]]  # the first has the headings


def as_json(evaluation: Evaluation) -> str:
    fields = asdict(replace(evaluation, files={}))
    del fields["files"]
    for finding in fields["drift"]:
        del finding["first"]
    return json.dumps(fields, indent=2, allow_nan=False)


def as_tables(evaluation: Evaluation) -> str:
    of = f" of {quoted(evaluation.target)}" if evaluation.target else ""
    by = f", weighted by {quoted(evaluation.weight)}" if evaluation.weight else ""
    opening = f"Scored on {counted(evaluation.examples, 'example')}{of}{by}."
    parts = [[opening, *(f"Note: {warning}" for warning in evaluation.warnings)]]
    parts.append([_prices(evaluation)] if evaluation.costs else [])
    for title, scores in score_sets(evaluation).items():
        parts.append(_lines(title, _scores(scores, evaluation.metric)))
        for split, (low, high) in scores[evaluation.metric].recorded_intervals.items():
            ends = f"{_figure(low)} to {_figure(high)}"
            parts[-1].append(f"Training's {split} {evaluation.metric} had an interval of {ends}.")
    if coverage := evaluation.coverage:
        title = f"Prediction intervals at {100 * coverage.level:g}%"
        parts.append([*_lines(title, coverage_rows(coverage)), _coverage_verdict(evaluation)])
    parts += [_lines(title, rows) for title, rows in tables_of(evaluation).items()]
    found = [one.message for one in evaluation.drift] or ["none found."] * evaluation.drift_checked
    parts.append(
        [
            *(f"Drift: {message}" for message in found),
            *(f"Not checked: {gap}" for gap in evaluation.not_checked),
            *(f"At training: {warning}" for warning in evaluation.training_warnings),
        ]
    )
    return "\n\n".join("\n".join(map(printable, lines)) for lines in parts if lines)


def score_sets(evaluation: Evaluation) -> dict[str, dict[str, Score]]:
    """Return the sets of scores by title, with the one that says most about new data first."""
    if not (overlap := evaluation.overlap):
        return {"Scores": evaluation.scores}
    whole = {name: replace(one, is_worse=False) for name, one in evaluation.scores.items()}
    new = {f"Scores on {counted(overlap.examples, 'new example')}": overlap.scores}
    return (new if overlap.scores else {}) | {"Scores with training examples": whole}


def tables_of(evaluation: Evaluation) -> dict[str, Rows]:
    """Return the tables of classes and of mistakes, by title."""
    classes = [
        [short(one.label), f"{one.examples:,}", *map(_figure, (one.precision, one.recall, one.f1))]
        for one in evaluation.classes
    ]
    tables = {
        "By class": [["class", "examples", "precision", "recall", "f1"], *classes],
        "Worst mistakes": _mistakes(evaluation),
    }
    return {title: rows for title, rows in tables.items() if len(rows) > 1}


def _prices(evaluation: Evaluation) -> str:
    return describe_costs(evaluation.costs, [str(one.label) for one in evaluation.classes])


def _coverage_verdict(evaluation: Evaluation) -> str:
    if not (coverage := evaluation.coverage):
        return ""
    is_apart = evaluation.overlap and evaluation.overlap.scores
    examples = counted(coverage.examples, "new example" if is_apart else "example")
    verdict = f"The intervals hold the true value in {coverage.share:.1%} of {examples}"
    if coverage.interval:
        verdict += " (95% interval: {:.1%} to {:.1%})".format(*coverage.interval)
    return verdict + ", which is too few, by more than chance explains" * coverage.is_too_low + "."


def _lines(title: str, rows: Rows) -> list[str]:
    return [f"{title}:", *aligned([*map(list, zip(*rows, strict=True))])]


def _scores(scores: dict[str, Score], metric: str) -> Rows:
    splits = [s for s in ("validation", "test") if any(s in x.recorded for x in scores.values())]
    rows = [
        [
            "metric",
            "now",
            "95% interval",
            CONSTANT,
            *(f"training's {split}" for split in splits),
            "",
        ]
    ]
    for name, score in sorted(scores.items(), key=lambda pair: pair[0] != metric):
        interval = " to ".join(map(_figure, score.interval or [None]))
        others = map(_figure, (score.constant, *map(score.recorded.get, splits)))
        rows.append([name, _figure(score.value), interval, *others, "worse" * score.is_worse])
    return rows


def _mistakes(evaluation: Evaluation) -> Rows:
    last = "its probability" if evaluation.classes else "error"
    rows = [["file" if evaluation.files else "row", "actual", "predicted", last]]
    for one in evaluation.mistakes:
        size = one.probability or float(one.predicted) - float(one.actual)
        rows.append([str(one.place), short(one.actual), short(one.predicted), _figure(size)])
    return rows


def _figure(value: Any) -> str:
    return "-" if value is None else rounded(value, 4)


# An evaluation as a page that stands alone.

_SIGNATURE = b'<p class="kicker">Evaluation</p>'  # near the top of every such page
_TOP_BYTES = 2**16


def refuse_other_files(path: Path) -> None:
    """Refuse to replace any file but an earlier evaluation's page."""
    with contextlib.suppress(OSError):  # writing says what is wrong
        if not path.is_file():
            return
        with path.open("rb") as file:
            top = file.read(_TOP_BYTES)
        if top and _SIGNATURE not in top:
            raise InputError(f"{path} exists and is no evaluation; choose another output")


def write_page(evaluation: Evaluation, bundle: Path, data: Path, path: Path) -> None:
    from trialyard.report.page import joined, template  # only the page needs Jinja

    names, files = [str(one.label) for one in evaluation.classes], evaluation.files
    shown = evaluation.mistakes if files else []
    page = template("evaluation.html").render(
        evaluation=evaluation,
        model=bundle.resolve().name,
        source=data.resolve().name,
        score_sets=score_sets(evaluation),
        tables=tables_of(evaluation),
        prices=evaluation.costs and _prices(evaluation),
        coverage_rows=evaluation.coverage and coverage_rows(evaluation.coverage),
        coverage_verdict=_coverage_verdict(evaluation),
        confusion=names and confusion_of(Confusion(names, evaluation.confusion)),
        pictures=[ImageMistake(one, thumbnail_url(files[str(one.place)])) for one in shown],
        style=joined("colors.css", "page.css"),
        written=time.time(),
        version=metadata.version("trialyard"),
    )
    write_output(path, [page.encode(errors="backslashreplace")])

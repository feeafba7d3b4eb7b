"""An evaluation as tables or as JSON."""

import json
from dataclasses import asdict, replace
from typing import Any

from trialyard.evaluation.scores import Evaluation
from trialyard.report.exported import rounded
from trialyard.results.formats import aligned, short
from trialyard.text import counted, printable

Rows = list[list[str]]  # the first has the headings


def as_json(evaluation: Evaluation) -> str:
    fields = asdict(replace(evaluation, files={}))
    del fields["files"]
    for finding in fields["drift"]:
        del finding["first"]
    return json.dumps(fields, indent=2, allow_nan=False)


def as_tables(evaluation: Evaluation) -> str:
    parts = [[f"Scored on {counted(evaluation.examples, 'example')}."]]
    for title, rows in tables_of(evaluation).items():
        parts.append([f"{title}:", *aligned([*map(list, zip(*rows, strict=True))])])
    parts.append([f"Drift: {finding.message}" for finding in evaluation.drift])
    parts.append([f"Note: {warning}" for warning in evaluation.warnings])
    return "\n\n".join("\n".join(map(printable, lines)) for lines in parts if lines)


def tables_of(evaluation: Evaluation) -> dict[str, Rows]:
    """By their titles."""
    classes = [
        [short(one.label), f"{one.examples:,}", *map(_figure, (one.precision, one.recall, one.f1))]
        for one in evaluation.classes
    ]
    tables = {
        "Scores": _scores(evaluation),
        "By class": [["class", "examples", "precision", "recall", "f1"], *classes],
        "Worst mistakes": _mistakes(evaluation),
    }
    return {title: rows for title, rows in tables.items() if len(rows) > 1}


def _scores(evaluation: Evaluation) -> Rows:
    scores = evaluation.scores
    splits = [s for s in ("validation", "test") if any(s in x.recorded for x in scores.values())]
    rows = [["metric", "now", "95% interval", *(f"training's {split}" for split in splits), ""]]
    for name, score in sorted(scores.items(), key=lambda pair: pair[0] != evaluation.metric):
        interval = " to ".join(map(_figure, score.interval or [None]))
        recorded = (_figure(score.recorded.get(split)) for split in splits)
        rows.append([name, _figure(score.value), interval, *recorded, "worse" * score.is_worse])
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

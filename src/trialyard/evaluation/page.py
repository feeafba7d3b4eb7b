"""An evaluation as a page that stands alone."""

import time
from importlib import metadata
from pathlib import Path

from trialyard.bundles.diagnostics import Confusion
from trialyard.bundles.mistakes import Pictured, picture_of
from trialyard.evaluation.scores import Evaluation
from trialyard.evaluation.terminal import tables_of
from trialyard.files import write_output
from trialyard.report.model import confusion_of
from trialyard.report.templates import joined, template


def write_page(evaluation: Evaluation, bundle: Path, data: Path, path: Path) -> None:
    names, files = [str(one.label) for one in evaluation.classes], evaluation.files
    shown = evaluation.mistakes if files else []
    page = template("evaluation.html").render(
        evaluation=evaluation,
        model=bundle.resolve().name,
        source=data.resolve().name,
        tables=tables_of(evaluation),
        confusion=names and confusion_of(Confusion(names, evaluation.confusion)),
        pictures=[Pictured(one, picture_of(files[str(one.place)])) for one in shown],
        style=joined("colors.css", "page.css"),
        written=time.time(),
        version=metadata.version("trialyard"),
    )
    write_output(path, [page.encode(errors="backslashreplace")])

"""An evaluation as a page that stands alone."""

import contextlib
import time
from importlib import metadata
from pathlib import Path

from trialyard.core.errors import InputError
from trialyard.core.files import write_output
from trialyard.models.bundles.diagnostics import Confusion, ImageMistake, thumbnail_url
from trialyard.report.model import confusion_of
from trialyard.report.page import joined, template
from trialyard.serving.evaluation.scores import Evaluation
from trialyard.serving.evaluation.terminal import score_sets, tables_of

_SIGNATURE = b'<p class="kicker">Evaluation</p>'  # near the top of every such page
_TOP_BYTES = 2**16


def refuse_other_files(path: Path) -> None:
    """The page may replace only an earlier one of its kind."""
    with contextlib.suppress(OSError):  # writing says what is wrong
        if not path.is_file():
            return
        with path.open("rb") as file:
            top = file.read(_TOP_BYTES)
        if top and _SIGNATURE not in top:
            raise InputError(f"{path} exists and is no evaluation; choose another output")


def write_page(evaluation: Evaluation, bundle: Path, data: Path, path: Path) -> None:
    names, files = [str(one.label) for one in evaluation.classes], evaluation.files
    shown = evaluation.mistakes if files else []
    page = template("evaluation.html").render(
        evaluation=evaluation,
        model=bundle.resolve().name,
        source=data.resolve().name,
        score_sets=score_sets(evaluation),
        tables=tables_of(evaluation),
        confusion=names and confusion_of(Confusion(names, evaluation.confusion)),
        pictures=[ImageMistake(one, thumbnail_url(files[str(one.place)])) for one in shown],
        style=joined("colors.css", "page.css"),
        written=time.time(),
        version=metadata.version("trialyard"),
    )
    write_output(path, [page.encode(errors="backslashreplace")])

"""An evaluation as a page that stands alone."""

import base64
import io
import time
from importlib import metadata
from pathlib import Path

from trialyard.bundles.diagnostics import Confusion
from trialyard.evaluation.scores import Evaluation
from trialyard.evaluation.terminal import tables_of
from trialyard.files import write_output
from trialyard.report.model import confusion_of
from trialyard.report.templates import joined, template

PICTURE = (3, 160, 160)


def write_page(evaluation: Evaluation, bundle: Path, data: Path, path: Path) -> None:
    names, folder = [str(one.label) for one in evaluation.classes], evaluation.folder
    page = template("evaluation.html").render(
        evaluation=evaluation,
        model=bundle.resolve().name,
        source=data.resolve().name,
        tables=tables_of(evaluation),
        confusion=names and confusion_of(Confusion(names, evaluation.confusion)),
        pictures=folder and [_picture(folder / str(one.place)) for one in evaluation.mistakes],
        style=joined("colors.css", "page.css"),
        written=time.time(),
        version=metadata.version("trialyard"),
    )
    write_output(path, [page.encode(errors="backslashreplace")])


def _picture(path: Path) -> str:
    from PIL import Image

    from trialyard.image_files import read_image  # with Pillow, which a table can spare

    content = io.BytesIO()
    Image.fromarray(read_image(str(path), PICTURE).transpose(1, 2, 0)).save(content, "jpeg")
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"

import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from trialyard.cli import spelling_options
from trialyard.core.errors import InputError
from trialyard.core.text import say
from trialyard.data.sheets.spelling import Spelling

Threshold = Annotated[
    float | None,
    typer.Option(
        metavar="P", help="Of two classes, choose the positive one from this probability on."
    ),
]
ImageColumn = Annotated[
    str | None,
    typer.Option(metavar="COL", help="A table's column of image files. By default training's."),
]


def predict(
    bundle: Annotated[Path, typer.Argument(help="A folder from export or tune.")],
    source: Annotated[
        Path,
        typer.Argument(metavar="INPUT", help="An image, a folder of them, a table or a .npy file."),
    ],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="The CSV file. By default stdout.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COL", help="Copy this column, such as an id, to the output. Repeatable."
        ),
    ] = None,
    image: ImageColumn = None,
    threshold: Threshold = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add each row's three main reasons.")
    ] = False,
    separator: spelling_options.Separator = None,
    encoding: spelling_options.Encoding = None,
    decimal: spelling_options.Decimal = None,
    date_order: spelling_options.DateOrder = None,
    sheet: spelling_options.Sheet = None,
    header_row: spelling_options.HeaderRow = None,
    missing: spelling_options.Missing = None,
) -> None:
    """Write CSV with a prediction for each input, in order, and the class probabilities."""
    from trialyard.core.files import write_output
    from trialyard.core.process import interruptible
    from trialyard.serving.loading import image_column, load_standalone, refuse_overwriting
    from trialyard.serving.predictions import as_csv

    spelling = Spelling(
        separator, encoding, decimal, date_order, sheet, header_row, tuple(missing or ())
    )
    bundle, source = bundle.expanduser(), source.expanduser()
    output = output and output.expanduser()
    refuse_overwriting(output, bundle, source)
    model = load_standalone(bundle)
    model.spelling = spelling
    if (least := model.decision(threshold).threshold) is not None:
        own = "" if threshold is not None else ", as tuned; --threshold changes that"
        say(f"Predicting {model.positive_class!r} from a probability of {least:.4g} on{own}.")
    for_terminal = not output and sys.stdout.isatty()
    image = image_column(model, source, image)
    pieces = as_csv(
        model,
        source,
        for_terminal,
        threshold=threshold,
        keep=keep or (),
        explain=explain,
        image=image,
    )
    if output:
        with interruptible(lambda: f"{output} was not finished; run the command again"):
            write_output(output, pieces)
    else:
        _print(pieces)


def _print(pieces: Iterator[bytes]) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` ends it quietly
    try:
        sys.stdout.buffer.writelines(pieces)
        sys.stdout.flush()
    except OSError as error:
        raise InputError(f"cannot write the output: {error.strerror}") from None

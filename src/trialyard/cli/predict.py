import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from trialyard.cli import spelling_options
from trialyard.errors import InputError
from trialyard.sheets.spelling import Spelling
from trialyard.text import say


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
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="P", help="Of two classes, choose the positive one from this probability on."
        ),
    ] = None,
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
    from trialyard.bundles.manifest import NAME, read_manifest
    from trialyard.bundles.replacement import current_bundle
    from trialyard.files import write_output
    from trialyard.serving.loading import load_model
    from trialyard.serving.predictions import as_csv
    from trialyard.signals import interruptible

    spelling = Spelling(
        separator, encoding, decimal, date_order, sheet, header_row, tuple(missing or ())
    )
    bundle, source = bundle.expanduser(), source.expanduser()
    output = output and output.expanduser()
    manifest = read_manifest(current_bundle(bundle), verify=False)
    if output:
        _refuse_overwriting(output, [source, *(bundle / name for name in (NAME, *manifest.files))])
    model = load_model(bundle, onnx=manifest.network.get("kind") == "own")
    model.spelling = spelling
    if (least := model.decision(threshold).threshold) is not None:
        own = "" if threshold is not None else ", as tuned; --threshold changes that"
        say(f"Predicting {model.positive_class!r} from a probability of {least:.4g} on{own}.")
    for_terminal = not output and sys.stdout.isatty()
    pieces = as_csv(
        model, source, for_terminal, threshold=threshold, keep=keep or (), explain=explain
    )
    if output:
        with interruptible(lambda: f"{output} was not finished; run the command again"):
            write_output(output, pieces)
    else:
        _print(pieces)


def _refuse_overwriting(output: Path, read: list[Path]) -> None:
    if os.path.realpath(output) in map(os.path.realpath, read):
        raise InputError(f"{output} is the input or a part of the bundle; choose another output")


def _print(pieces: Iterator[bytes]) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` ends it quietly
    try:
        sys.stdout.buffer.writelines(pieces)
        sys.stdout.flush()
    except OSError as error:
        raise InputError(f"cannot write the output: {error.strerror}") from None

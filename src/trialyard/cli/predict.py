import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from trialyard.errors import InputError
from trialyard.tables.options import HELP, Spelling


def predict(
    bundle: Annotated[Path, typer.Argument(help="A folder from export or tune.")],
    source: Annotated[
        Path,
        typer.Argument(metavar="INPUT", help="An image, a folder of them, a table or a .npy file."),
    ],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="The CSV file. By default stdout.")
    ] = None,
    separator: Annotated[str | None, typer.Option(help=HELP["separator"])] = None,
    encoding: Annotated[str | None, typer.Option(help=HELP["encoding"])] = None,
    decimal: Annotated[str | None, typer.Option(help=HELP["decimal"])] = None,
    date_order: Annotated[str | None, typer.Option(help=HELP["date_order"])] = None,
    sheet: Annotated[str | None, typer.Option(help=HELP["sheet"])] = None,
    header_row: Annotated[int | None, typer.Option(help=HELP["header_row"])] = None,
    missing: Annotated[list[str] | None, typer.Option(help=HELP["missing"])] = None,
) -> None:
    """Write CSV with a prediction for each input, in order, and the class probabilities."""
    from trialyard.bundles.loading import load_model
    from trialyard.bundles.manifest import NAME, read_manifest
    from trialyard.bundles.predictions import as_csv

    spelling = Spelling(
        separator, encoding, decimal, date_order, sheet, header_row, tuple(missing or ())
    )
    bundle = bundle.expanduser()
    manifest = read_manifest(bundle, verify=False)
    if output:
        _refuse_overwriting(output, [source, *(bundle / name for name in (NAME, *manifest.files))])
    model = load_model(bundle, onnx=manifest.network.get("kind") == "own")
    model.spelling = spelling
    _write(as_csv(model, source, for_terminal=not output and sys.stdout.isatty()), output)


def _refuse_overwriting(output: Path, read: list[Path]) -> None:
    if os.path.realpath(output) in map(os.path.realpath, read):
        raise InputError(f"{output} is the input or a part of the bundle; choose another output")


def _write(pieces: Iterator[bytes], output: Path | None) -> None:
    from trialyard.files import atomic_write

    try:
        if output is None:
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` ends it quietly
            sys.stdout.buffer.writelines(pieces)
            sys.stdout.flush()
        elif output.exists() and not output.is_file():  # /dev/stdout or a pipe is not replaced
            with output.open("wb") as stream:
                stream.writelines(pieces)
        else:
            output.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(output.resolve()) as file:
                file.writelines(pieces)
    except OSError as error:
        raise InputError(f"cannot write {output or 'the output'}: {error.strerror}") from None

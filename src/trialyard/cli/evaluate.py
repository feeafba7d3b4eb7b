from pathlib import Path
from typing import Annotated

import typer

from trialyard.cli import spelling_options
from trialyard.cli.ls import Format
from trialyard.cli.predict import ImageColumn, Threshold
from trialyard.data.sheets.spelling import Spelling


def evaluate(
    bundle: Annotated[Path, typer.Argument(help="A folder from export or tune.")],
    data: Annotated[
        Path, typer.Argument(help="A table with labels, a folder of images by class, or an .npz.")
    ],
    target: Annotated[
        str | None,
        typer.Option(metavar="COL", help="The true values. By default the column of training."),
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(
            metavar="COL", help="Rows that share this are not independent. By default training's."
        ),
    ] = None,
    weight: Annotated[
        str | None,
        typer.Option(metavar="COL", help="How much each row counts. By default training's."),
    ] = None,
    image: ImageColumn = None,
    threshold: Threshold = None,
    format_: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.table,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="Also write an HTML page to this file.")
    ] = None,
    separator: spelling_options.Separator = None,
    encoding: spelling_options.Encoding = None,
    decimal: spelling_options.Decimal = None,
    date_order: spelling_options.DateOrder = None,
    sheet: spelling_options.Sheet = None,
    header_row: spelling_options.HeaderRow = None,
    missing: spelling_options.Missing = None,
) -> None:
    """Score a model on new labelled data, beside its scores at training."""
    from trialyard.core.text import say
    from trialyard.serving.evaluation.labelled import Columns
    from trialyard.serving.evaluation.scores import evaluate_model
    from trialyard.serving.evaluation.terminal import as_json, as_tables
    from trialyard.serving.loading import image_column, load_standalone, refuse_overwriting

    spelling = Spelling(
        separator, encoding, decimal, date_order, sheet, header_row, tuple(missing or ())
    )
    bundle, data, output = bundle.expanduser(), data.expanduser(), output and output.expanduser()
    refuse_overwriting(output, bundle, data)
    if output:
        from trialyard.serving.evaluation.page import refuse_other_files, write_page

        refuse_other_files(output)
    model = load_standalone(bundle)
    model.spelling = spelling
    columns = Columns(target, group, weight, image_column(model, data, image))
    evaluation = evaluate_model(model, data, columns, threshold)
    if output:
        write_page(evaluation, bundle, data, output)
        say(f"Wrote {output}.")
    print(as_json(evaluation) if format_ is Format.json else as_tables(evaluation))

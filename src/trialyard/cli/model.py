"""The commands that export a model and use it."""

import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from trialyard.cli.options import (
    FORMAT_HELP,
    DateOrder,
    Decimal,
    Encoding,
    Format,
    HeaderRow,
    Missing,
    Separator,
    Sheet,
)
from trialyard.core.errors import InputError
from trialyard.core.text import say
from trialyard.data.sheets.dialect import Dialect


def export(
    exp: Annotated[
        str | None,
        typer.Argument(
            help="An experiment's name, id or folder, or a bundle. Default: the latest."
        ),
    ] = None,
    *,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="DIR", help="The folder to write the model to."),
    ] = None,
    mlflow: Annotated[
        str | None,
        typer.Option(metavar="URI", help="Write the search and its model to this MLflow store."),
    ] = None,
    trial: Annotated[
        str | None, typer.Option(metavar="N", help="A trial's number or id. Default: the best.")
    ] = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Add an ONNX file.")] = False,
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Write into a folder that is not empty, or replace MLflow's runs."
        ),
    ] = False,
) -> None:
    """Write the best trial's model as a bundle, or else the files that it saved."""
    if output is None and mlflow is None:
        raise InputError("give -o DIR for the model, or --mlflow URI for the whole search")
    if output is not None:
        _export_to_folder(exp, output, trial, onnx, force)
    if mlflow is not None:
        from trialyard.core.process import interruptible
        from trialyard.core.text import printable
        from trialyard.results.experiment import open_experiment
        from trialyard.serving.mlflow_export import export_to_mlflow

        with interruptible(lambda: "nothing is lost: run the command again"):
            lines = export_to_mlflow(open_experiment(exp), mlflow, trial, onnx, force)
        print(*map(printable, lines), sep="\n")


def _export_to_folder(
    exp: str | None, output: Path, trial: str | None, onnx: bool, force: bool
) -> None:
    import os
    import shlex

    from trialyard.core.process import interruptible
    from trialyard.core.text import assignments, printable
    from trialyard.models.bundles.folder import bundle_stamp, current_bundle, is_foreign
    from trialyard.models.bundles.manifest import GUIDE, NAME
    from trialyard.results.experiment import open_experiment
    from trialyard.results.folders import folders_named
    from trialyard.serving.export import copy_bundle, copy_files, export, own_files, trial_to_export

    output = output.expanduser()
    source = Path(os.path.expanduser(exp or ""))
    # `export NAME -o NAME`, run again, means the experiment and not its earlier bundle.
    is_again = not onnx and source.resolve() == output.resolve() and folders_named(exp or "")
    stamp_before = bundle_stamp(output)

    def outcome() -> str:
        if bundle_stamp(output) != stamp_before:
            return f"{output} holds the new model"
        state = f"{output} keeps its earlier model" if stamp_before else "no model was written"
        return f"{state}. Nothing is lost: run the command again"

    with interruptible(outcome):
        if exp and os.path.exists(current_bundle(source) / NAME) and not (is_again or trial):
            manifest = copy_bundle(source, output, onnx, force)
        else:
            experiment = open_experiment(exp)
            chosen = trial_to_export(experiment, trial) if experiment.trials else None
            if chosen and not onnx and (names := own_files(chosen)):
                copy_files(chosen, names, output, force)
                listed = ", ".join(names[:10]) + f" and {len(names) - 10} more" * (len(names) > 10)
                owner = f"{experiment.name_of(chosen)} of {experiment.id}"
                return print(printable(f"Wrote the files of {owner} to {output}: {listed}"))
            manifest = export(experiment, output, onnx=onnx, overwrite=force, trial=trial)
    origin = manifest.trial
    model = f"trial {origin.number} of {origin.experiment}" if origin else "the model"
    guide = [name for name in GUIDE if not is_foreign(output / name)]
    lines = [f"Wrote {model} to {output}: {', '.join([NAME, *manifest.files, *guide])}"]
    lines += [f"  {split}: {assignments(scores)}" for split, scores in manifest.scores.items()]
    if problem := manifest.network.get("why_no_onnx"):
        lines.append(f"It has no ONNX file, which trialyard predict needs: {problem}")
        lines.append(f"Use it with: trialyard.load_model({str(output)!r}, model=...)")
    else:
        lines.append(f"Use it with: trialyard predict {shlex.quote(str(output))} INPUT")
    print(*map(printable, lines), sep="\n")


Threshold = Annotated[
    float | None,
    typer.Option(
        metavar="P", help="Predict the positive class of two if its probability is at least P."
    ),
]
PREDICT_INTERVAL_HELP = (
    "Add the columns lower and upper, between which the true value lies with this probability, "
    "such as 0.9. It needs a table's model that predicts a number."
)
EVALUATE_INTERVAL_HELP = (
    "Measure how often the prediction intervals of this probability hold the true value. "
    "Default: 0.9, if the model has intervals."
)
SERVE_INTERVAL_HELP = (
    "Add lower and upper to each answer, as predict --interval does. A request's ?interval=P "
    "takes its place."
)
ImageColumn = Annotated[
    str | None,
    typer.Option(metavar="COL", help="A table's column of image files. Default: as in training."),
]


def predict(
    bundle: Annotated[Path, typer.Argument(help="A folder from export or tune.")],
    source: Annotated[
        Path,
        typer.Argument(metavar="INPUT", help="An image, a folder of them, a table or a .npy file."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="The CSV file. Default: stdout."),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COL", help="Copy this column, such as an id, to the output. Repeatable."
        ),
    ] = None,
    image: ImageColumn = None,
    threshold: Threshold = None,
    interval: Annotated[float | None, typer.Option(metavar="P", help=PREDICT_INTERVAL_HELP)] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add each row's three main reasons.")
    ] = False,
    separator: Separator = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    sheet: Sheet = None,
    header_row: HeaderRow = None,
    missing: Missing = None,
) -> None:
    """Write CSV with a prediction for each input, in order, and the class probabilities."""
    from trialyard.core.files import write_output
    from trialyard.core.process import interruptible
    from trialyard.serving.loading import image_column, load_standalone, refuse_overwriting
    from trialyard.serving.predictions import as_csv

    dialect = Dialect(
        separator, encoding, decimal, date_order, sheet, header_row, tuple(missing or ())
    )
    bundle, source = bundle.expanduser(), source.expanduser()
    output = output and output.expanduser()
    refuse_overwriting(output, bundle, source)
    model = load_standalone(bundle)
    model.dialect = dialect
    if interval is not None:
        model.check_level(interval)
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
        level=interval,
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


def evaluate(
    bundle: Annotated[Path, typer.Argument(help="A folder from export or tune.")],
    data: Annotated[
        Path, typer.Argument(help="A table with labels, a folder of images by class, or an .npz.")
    ],
    target: Annotated[
        str | None,
        typer.Option(metavar="COL", help="The column of true values. Default: as in training."),
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(
            metavar="COL", help="The column of groups, for the intervals. Default: as in training."
        ),
    ] = None,
    weight: Annotated[
        str | None,
        typer.Option(metavar="COL", help="The column of row weights. Default: as in training."),
    ] = None,
    image: ImageColumn = None,
    threshold: Threshold = None,
    interval: Annotated[
        float | None, typer.Option(metavar="P", help=EVALUATE_INTERVAL_HELP)
    ] = None,
    format_: Annotated[
        Format, typer.Option("--format", case_sensitive=False, help=FORMAT_HELP)
    ] = Format.table,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="Also write an HTML page.")
    ] = None,
    separator: Separator = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    sheet: Sheet = None,
    header_row: HeaderRow = None,
    missing: Missing = None,
) -> None:
    """Score a model on new labelled data, beside its scores at training."""
    from trialyard.core.text import say
    from trialyard.serving.evaluation import evaluate_model
    from trialyard.serving.evaluation_output import (
        as_json,
        as_tables,
        refuse_other_files,
        write_page,
    )
    from trialyard.serving.labelled import ColumnFlags
    from trialyard.serving.loading import image_column, load_standalone, refuse_overwriting

    dialect = Dialect(
        separator, encoding, decimal, date_order, sheet, header_row, tuple(missing or ())
    )
    bundle, data, output = bundle.expanduser(), data.expanduser(), output and output.expanduser()
    refuse_overwriting(output, bundle, data)
    if output:
        refuse_other_files(output)
    model = load_standalone(bundle)
    model.dialect = dialect
    columns = ColumnFlags(target, group, weight, image_column(model, data, image))
    evaluation = evaluate_model(model, data, columns, threshold, interval)
    if output:
        write_page(evaluation, bundle, data, output)
        say(f"Wrote {output}.")
    print(as_json(evaluation) if format_ is Format.json else as_tables(evaluation))


DEFAULT_PORTS = range(8000, 8080)


def serve(
    bundle: Annotated[Path, typer.Argument(help="A folder from export or tune.")],
    port: Annotated[
        int | None,
        typer.Option(metavar="N", help="The port. Default: 8000, or the next that is free."),
    ] = None,
    interval: Annotated[float | None, typer.Option(metavar="P", help=SERVE_INTERVAL_HELP)] = None,
) -> None:
    """Answer requests for predictions over HTTP, until Ctrl-C."""
    from trialyard.core import server
    from trialyard.core.listener import listen, to_print
    from trialyard.core.text import say
    from trialyard.serving.app import IDLE_SECONDS, LAST_REQUEST_SECONDS, build_app
    from trialyard.serving.loading import load_standalone

    app = build_app(load_standalone(bundle), bundle.expanduser().resolve().name, interval)
    # A client can only ask for predictions, and an application often runs as a user of its own.
    listener = listen(port, DEFAULT_PORTS, any_local_user=True)
    print(f"Serving: {to_print(listener.address())}", flush=True)
    say("POST rows or images to /predict, or try one on that page. Ctrl-C ends it.")
    server.serve(app, listener, LAST_REQUEST_SECONDS, IDLE_SECONDS)

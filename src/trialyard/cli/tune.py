from pathlib import Path
from typing import Annotated

import typer

from trialyard.cli import spelling_options
from trialyard.cli.cluster_options import Cpus, Gpus, Ray
from trialyard.tables.options import HELP

DATA_HELP = (
    "A table (CSV, TSV, Parquet or xlsx), a folder with a subfolder of images for each class, or a "
    "name such as fashion-mnist, digits, diabetes or breast-cancer."
)
METRIC_HELP = f"{HELP['metric']} Images take accuracy, balanced-accuracy, f1 or log-loss."
Texts = list[str] | None


def tune(
    data: Annotated[str, typer.Argument(help=DATA_HELP)],
    *,
    output: Annotated[
        Path, typer.Option("-o", "--output", help="For the model, its report and its config.")
    ],
    budget: Annotated[str, typer.Option(help="Wall time of the whole command.")] = "2m",
    target: Annotated[str | None, typer.Option(help=HELP["target"])] = None,
    task: Annotated[str | None, typer.Option(help=HELP["task"])] = None,
    metric: Annotated[str | None, typer.Option(help=METRIC_HELP)] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Of all random choices.")] = 0,
    port: Annotated[int | None, typer.Option(help="Of the web UI. By default a free one.")] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Write into a folder that is not empty.")
    ] = False,
    pretrained: Annotated[
        str | None, typer.Option(help="Start from a network of timm's, such as resnet18.a1_in1k.")
    ] = None,
    size: Annotated[int | None, typer.Option(help="Fit images to this side, in pixels.")] = None,
    device: Annotated[
        str | None, typer.Option(help="For images: auto, cpu, cuda, cuda:N or mps.")
    ] = None,
    ray: Ray = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    drop: Annotated[Texts, typer.Option(help=HELP["drop"])] = None,
    types: Annotated[Texts, typer.Option("--type", help=HELP["types"])] = None,
    test_share: Annotated[float | None, typer.Option(help=HELP["test_share"])] = None,
    separator: spelling_options.Separator = None,
    encoding: spelling_options.Encoding = None,
    decimal: spelling_options.Decimal = None,
    date_order: spelling_options.DateOrder = None,
    sheet: spelling_options.Sheet = None,
    header_row: spelling_options.HeaderRow = None,
    missing: spelling_options.Missing = None,
    not_missing: Annotated[Texts, typer.Option(help=HELP["not_missing"])] = None,
) -> None:
    """Search for a model of your data within a budget, and export the best."""
    from trialyard.config.cluster import chosen_cluster
    from trialyard.sheets.spelling import Spelling
    from trialyard.tables.options import Options
    from trialyard.tune.budget import Budget, parse_budget

    clock = Budget(parse_budget(budget))
    cluster = chosen_cluster(ray, cpus, gpus)
    spelling = Spelling(
        separator=separator,
        encoding=encoding,
        decimal=decimal,
        date_order=date_order,
        sheet=sheet,
        header_row=header_row,
        missing=tuple(missing or ()),
        not_missing=tuple(not_missing or ()),
    )
    options = Options(
        target=target,
        task=task,
        metric=metric,
        drop=tuple(drop or ()),
        types=tuple(types or ()),
        test_share=test_share,
        seed=seed,
        spelling=spelling,
    )

    from trialyard.tune.request import ImageOptions, tune_model

    images = ImageOptions(pretrained=pretrained, size=size, device=device)
    tune_model(
        data, output.expanduser(), clock, options, images, port=port, force=force, cluster=cluster
    )

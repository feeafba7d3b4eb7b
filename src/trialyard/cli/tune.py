"""The command that searches for a model of a user's data."""

from pathlib import Path
from time import time as now
from typing import Annotated

import typer

from trialyard.cli.options import (
    Cpus,
    DateOrder,
    Decimal,
    Detach,
    Encoding,
    Gpus,
    HeaderRow,
    Missing,
    Port,
    Ray,
    Separator,
    Sheet,
)

DATA_HELP = (
    "A table (CSV, TSV, Parquet or xlsx), a folder with a subfolder of images for each class, or a "
    "name such as fashion-mnist, digits, diabetes or breast-cancer."
)
METRIC_HELP = (
    "accuracy (default), balanced-accuracy, f1, mcc, roc-auc, average-precision or log-loss for "
    "classes; rmse (default), mae, r2, rmsle or mape for a table's numbers. "
    "Images take accuracy, balanced-accuracy, f1, log-loss, rmse, mae or r2."
)
COST_HELP = (
    "The price of a mistake in a table's classes: ACTUAL=PRICE for missing that class, or "
    "ACTUAL:PREDICTED=PRICE. Other mistakes cost 1. The model then predicts the class with the "
    "lowest expected cost, which is also the default metric. Repeatable."
)
TARGET_HELP = "The column to predict. Default: the last one."
IMAGE_HELP = "A table's column of image files to learn from, absolute or relative to the table."
PRETRAINED_HELP = (
    "For images, auto downloads DINOv2 and starts from it if that promises the better model. "
    "none trains from scratch. Or name a network of timm's, such as resnet18.a1_in1k. "
    "Default: auto."
)
TASK_HELP = "classification or regression. Default: judged from the target's values."
TYPES_HELP = "Read a column as a number, category, date or text, even one like an id. Repeatable."
TEST_SHARE_HELP = "The share of rows to hold out for a test score. Default: 0.1 from 5,000 rows on."
TEST_HELP = "A table with the same columns that gives the test score. No model trains on it."
GROUP_HELP = "Keep rows with the same value here, such as a customer's id, in the same split."
TIME_HELP = "Validate and test on later rows by this column, or by several, as in year,month,day."
SPLIT_HELP = (
    "auto splits by the groups and the time that a table turns out to have. Give random if new "
    "rows will come from the same groups and period."
)
WEIGHT_HELP = "A column that says how much each row counts, in training and in scores."
MERGE_HELP = (
    "Whether labels that differ only by case are one class. Default: if one is a rare slip."
)
NOT_MISSING_HELP = "A text, such as NA, that is a real value here. Repeatable."
OUTPUT_HELP = "The folder for the model, its report and its config. It must be new or empty."
BUDGET_HELP = "The time for the whole command, such as 90s or 1h30m, and at least 10s."
FORCE_HELP = "Write into a folder that is not empty. Only an earlier model's files are replaced."
Texts = list[str] | None


def tune(
    data: Annotated[str, typer.Argument(help=DATA_HELP)],
    *,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help=OUTPUT_HELP)],
    budget: Annotated[str, typer.Option(metavar="TIME", help=BUDGET_HELP)] = "2m",
    target: Annotated[str | None, typer.Option(metavar="COL", help=TARGET_HELP)] = None,
    task: Annotated[str | None, typer.Option(help=TASK_HELP)] = None,
    metric: Annotated[str | None, typer.Option(help=METRIC_HELP)] = None,
    cost: Annotated[Texts, typer.Option(metavar="CLASS=PRICE", help=COST_HELP)] = None,
    scorer: Annotated[str | None, typer.Option(hidden=True)] = None,  # from an estimator
    seed: Annotated[
        int,
        typer.Option(min=0, max=2**31 - 1, metavar="N", help="Seeds the splits and the search."),
    ] = 0,
    port: Port = None,
    force: Annotated[bool, typer.Option("--force", help=FORCE_HELP)] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the folder's unfinished search, if any.")
    ] = False,
    detach: Detach = False,
    image: Annotated[str | None, typer.Option(metavar="COL", help=IMAGE_HELP)] = None,
    pretrained: Annotated[str | None, typer.Option(metavar="NAME", help=PRETRAINED_HELP)] = None,
    size: Annotated[
        int | None, typer.Option(metavar="N", help="Scale and crop images to N by N pixels.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="For images: auto, cpu, cuda, cuda:N or mps.")
    ] = None,
    ray: Ray = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    drop: Annotated[
        Texts, typer.Option(metavar="COL", help="A column to leave out. Repeatable.")
    ] = None,
    types: Annotated[Texts, typer.Option("--type", metavar="COL=KIND", help=TYPES_HELP)] = None,
    test_share: Annotated[float | None, typer.Option(metavar="SHARE", help=TEST_SHARE_HELP)] = None,
    test: Annotated[str | None, typer.Option(metavar="FILE", help=TEST_HELP)] = None,
    group: Annotated[str | None, typer.Option(metavar="COL", help=GROUP_HELP)] = None,
    time: Annotated[str | None, typer.Option(metavar="COL", help=TIME_HELP)] = None,
    split: Annotated[str | None, typer.Option(help=SPLIT_HELP, show_default="auto")] = None,
    weight: Annotated[str | None, typer.Option(metavar="COL", help=WEIGHT_HELP)] = None,
    merge_labels: Annotated[
        bool | None, typer.Option("--merge-labels/--no-merge-labels", help=MERGE_HELP)
    ] = None,
    separator: Separator = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    sheet: Sheet = None,
    header_row: HeaderRow = None,
    missing: Missing = None,
    not_missing: Annotated[Texts, typer.Option(metavar="TEXT", help=NOT_MISSING_HELP)] = None,
) -> None:
    """Search for a model of your data within a budget, and export the best."""
    started = now()  # the imports count against the budget
    from trialyard.data.sheets.dialect import Dialect
    from trialyard.engine.config.cluster import chosen_cluster
    from trialyard.engine.runner.detached import detachable
    from trialyard.tables.options import Options
    from trialyard.tune.task import Budget, ImageOptions, Request, parse_budget

    clock = Budget(parse_budget(budget), started)
    cluster = chosen_cluster(ray, cpus, gpus)
    blanks = tuple(missing or ()), tuple(not_missing or ())
    dialect = Dialect(separator, encoding, decimal, date_order, sheet, header_row, *blanks)
    options = Options(
        target=target,
        task=task,
        metric=metric,
        drop=tuple(drop or ()),
        types=tuple(types or ()),
        test_share=test_share,
        seed=seed,
        dialect=dialect,
        group=group,
        time=time,
        weight=weight,
        test=test,
        merge_labels=merge_labels,
        split=split,
        cost=tuple(cost or ()),
        scorer=scorer,
    )

    with detachable(detach):  # which forks, and so comes before libraries start their threads
        from trialyard.tune.command import tune_model

        images = ImageOptions(pretrained, size, device, image)
        request = Request(data, output.expanduser(), clock, options, images, None if ray else gpus)
        tune_model(request, port=port, force=force, resume=resume, cluster=cluster)

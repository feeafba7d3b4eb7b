"""Tells a table from images, and checks that the flags suit it. A table never loads torch."""

import dataclasses
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import cast, get_args

from trialyard.config.cluster import Cluster
from trialyard.errors import InputError, one_of, suggest
from trialyard.images.recipe import LARGEST_SIDE, Metric, Recipe
from trialyard.tables.options import NAMED, Options, is_table
from trialyard.tune.budget import Budget
from trialyard.tune.output import claimed
from trialyard.tune.search import PREPARED, Search

SHARED_OPTIONS = ("metric", "seed", "task", "spelling")


@dataclass(frozen=True)
class ImageOptions:
    pretrained: str | None = None
    size: int | None = None
    device: str | None = None


def tune_model(
    data: str,
    folder: Path,
    budget: Budget,
    options: Options,
    images: ImageOptions,
    *,
    port: int | None,
    force: bool,
    cluster: Cluster | None = None,
) -> None:
    if not data:
        raise InputError("DATA is empty; give a table, an image folder or a data set's name")
    if Path(data).expanduser().resolve().is_relative_to(folder.resolve() / PREPARED):
        raise InputError(f"the search would replace {folder / PREPARED}; choose another folder")
    with claimed(folder, force):
        from trialyard.tune.cluster import find_seats, seated
        from trialyard.tune.command import Conclude, search_and_export
        from trialyard.tune.image_export import export_network

        seats = find_seats(cluster, for_images=not is_table(data)) if cluster else None
        conclude: Conclude
        if is_table(data):
            _refuse(dataclasses.asdict(images), f"is for images, and {data} is a table")
            from trialyard.tune.tables import export_table, table_search

            search = table_search(data, options, folder, budget, seats.count if seats else None)
            conclude = functools.partial(export_table, budget)
        else:
            search, conclude = _for_images(data, options, images, budget), export_network
        search = seated(search, seats) if seats else search
        search_and_export(search, conclude, folder, budget, port)


def _for_images(data: str, options: Options, images: ImageOptions, budget: Budget) -> Search:
    if images.size is not None and not 1 <= images.size <= LARGEST_SIDE:
        raise InputError(f"--size must be from 1 to {LARGEST_SIDE} pixels, got {images.size}")
    # On a busy machine, threads that spin while they wait for each other are many times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    from trialyard.data.catalog import NAMES, known_name
    from trialyard.tune.images import image_search

    path = Path(data).expanduser()
    dataset = str(path.resolve()) if os.path.isdir(path) else known_name(data)
    if dataset is None:
        hint = suggest(data, dict.fromkeys([*NAMES, *NAMED]))
        raise InputError(f"{data!r} is no file, no folder and no data set's name; {hint}")
    given = dataclasses.asdict(options)
    for_tables = {name: given[name] for name in given if name not in SHARED_OPTIONS}
    _refuse(for_tables | given["spelling"], f"is for tables, and {data} holds images")
    if options.task == "regression":
        raise InputError(f"{data} holds images, and those can only be classified")
    recipe = Recipe(
        dataset=dataset,
        metric=cast(Metric, one_of("--metric", options.metric, get_args(Metric)) or "accuracy"),
        seed=options.seed,
        pretrained=images.pretrained,
        size=images.size,
        device=images.device or "auto",
    )
    return image_search(recipe, budget)


def _refuse(values: dict[str, object], reason: str) -> None:
    for name, value in values.items():
        if value not in (None, ()):
            flag = "type" if name == "types" else name.replace("_", "-")
            raise InputError(f"--{flag} {reason}")

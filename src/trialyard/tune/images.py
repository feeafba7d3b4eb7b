"""The task for an image folder, a table that lists images, or a named set of them."""

import contextlib
import os
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import cast, get_args

import torch

from trialyard.core.errors import InputError, one_of, suggest
from trialyard.core.metrics import FOR_NUMBERS, chance_score, direction_of, metric_for
from trialyard.core.process import usable_cores
from trialyard.data import load
from trialyard.data.cache import DecodingTooSlow
from trialyard.data.catalog import NAMES, known_name, load_within
from trialyard.data.folder import scan
from trialyard.data.image_files import Listing, write_listing
from trialyard.models.pretrained import Pretrained, published_settings, timm_name
from trialyard.results.experiment import Experiment
from trialyard.tables.options import NAMED
from trialyard.training.device import describe_device, pick_device
from trialyard.training.images.recipe import Metric, Recipe
from trialyard.training.images.training import build_network, seconds_to_predict
from trialyard.tune.budget import Budget
from trialyard.tune.image_export import export_network, keep_for_export
from trialyard.tune.image_plans import plan_from_scratch, plan_pretrained
from trialyard.tune.image_summary import describe, left_out_warnings, score_warnings
from trialyard.tune.image_workload import can_be_finer, measure, side_for
from trialyard.tune.search import LISTING, Search
from trialyard.tune.task import Request, refuse_flags

DECODING_SHARE, FINER_SHARE = 0.7, 0.1  # of the time that is left; to decode again, larger
FLOWERS, FLOWERS_SIDE, FLOWERS_COUNT = "flowers-102", 64, 8189  # the one set that is photos
SIDES = (32, 64, 96, 128, 160, 224, 288, 384)
PASSES = 6  # through all images, that a pretrained network must have the time for
SHARED_OPTIONS = ("metric", "seed", "task", "spelling")
OPTIONS_OF_LABELS = ("target", "group", "split", "test", "test_share", "merge_labels")
TRIAL_FLAGS = {"recipe", "dataset", "labels", "size", "pretrained", "metric", "seed", "device"}


class ImageTask:
    uses_all_cores = True
    needs_trial = True
    spare = 0.0
    overtime = 0.1

    def __init__(self, request: Request) -> None:
        self._request, self._recipe = request, _recipe_of(request)

    def prepare(self, capacity: int | None, prepared: Path) -> Search:
        request, recipe, budget = self._request, self._recipe, self._request.budget
        table = None
        if request.images.image is not None:
            from trialyard.tune.image_table import read_image_table  # a folder can spare pandas

            table = read_image_table(request.data, request.images.image, request.options)
            write_listing(table.listing, prepared / LISTING)
            recipe = _with_listing(recipe, request, table.root, table.listing, prepared / LISTING)
            if capacity is not None:
                _refuse_unshipped(Path(table.root), request.folder)
        listing = table.listing if table else None
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(usable_cores())  # as the trials will have it
        if recipe.pretrained:
            recipe, latency = _fit_pretrained(recipe, _count(recipe.dataset, listing), budget)
        elif recipe.dataset == FLOWERS and recipe.size is None:
            recipe = recipe.model_copy(update={"size": FLOWERS_SIDE})
        try:
            data = load_within(DECODING_SHARE * budget.left, recipe.dataset, recipe.size, listing)
        except DecodingTooSlow as error:
            raise budget.too_small(str(error), needed=3 * error.seconds) from None
        if recipe.pretrained:
            plan = plan_pretrained(data, latency, budget)
        else:
            work = measure(data, recipe, budget)
            side = side_for(work.widest_in(budget.left))
            if request.images.size is None and can_be_finer(data, side):
                with contextlib.suppress(DecodingTooSlow):
                    data = load_within(FINER_SHARE * budget.left, recipe.dataset, side, listing)
                    recipe = recipe.model_copy(update={"size": side})
                    work = measure(data, recipe, budget)
            plan = plan_from_scratch(work, budget)
        if plan.stages:
            actual = data.validation.targets.numpy().ravel()
            plan.stages["chance"] = round(chance_score(recipe.metric, actual), 6)

        if not data.classes:  # numbers are not smoothed
            for settings in (plan.space, *plan.starts):
                settings.pop("smoothing", None)

        device = describe_device(pick_device(recipe.device), recipe.device)
        flags = recipe.model_dump(include=TRIAL_FLAGS, exclude_none=True)
        flags |= {} if recipe.pretrained else {"network": recipe.network}
        warnings = [*left_out_warnings(data, table, request.folder), *score_warnings(data)]
        keep_for_export(data, warnings, request.folder)
        return Search(
            name=Path(data.name).name,
            lines=[
                *describe(data, table),
                f"Metric: {recipe.metric} on the validation images.",
                f"Search: {recipe.pretrained or 'a convolutional network'}; {plan.summary}.",
                *([f"Device: {device}."] if capacity is None else []),  # a cluster has its own
            ],
            warnings=warnings,
            command=["trialyard.tune.image_trial", *(f"--{name}={flags[name]}" for name in flags)],
            space=plan.space,
            direction=direction_of(recipe.metric),
            tuner=plan.tuner,
            tuner_arguments={"seed": recipe.seed, "initial_points": plan.starts}
            | (plan.stages or {}),
            seconds=plan.seconds,
        )

    def export(self, experiment: Experiment) -> list[str]:
        return export_network(experiment, self._request.folder)


def _recipe_of(request: Request) -> Recipe:
    options, images = request.options, request.images
    metric = one_of("--metric", options.metric, get_args(Metric))
    dataset = _dataset_of(request, metric) if images.image is None else _table_of(request)
    return Recipe(
        dataset=dataset,
        metric=cast(Metric, metric or "accuracy"),
        seed=options.seed,
        pretrained=images.pretrained,
        network="residual_convnet",
        size=images.size,
        device=images.device or "auto",
    )


def _dataset_of(request: Request, metric: str | None) -> str:
    data, path = request.data, Path(request.data).expanduser()
    dataset = str(path.resolve()) if os.path.isdir(path) else known_name(data)
    if dataset is None:
        hint = suggest(data, dict.fromkeys([*NAMES, *NAMED]))
        raise InputError(f"{data!r} is no file, no folder and no data set's name; {hint}")
    given = asdict(request.options)
    for_tables = {name: given[name] for name in given if name not in SHARED_OPTIONS}
    refuse_flags(for_tables | given["spelling"], f"is for tables, and {data} holds images")
    remedy = "to predict numbers, list the images in a table and give --image"
    if request.options.task == "regression":
        raise InputError(f"{data} holds images, and those can only be classified; {remedy}")
    if metric in FOR_NUMBERS:
        raise InputError(f"--metric {metric!r} is not known for classes; {remedy}")
    return dataset


def _table_of(request: Request) -> str:
    data, given = request.data, asdict(request.options)
    if os.path.isdir(os.path.expanduser(data)) or (known_name(data) and not os.path.exists(data)):
        raise InputError(f"--image names a column, and {data} is no table's file")
    unsuited = {x: given[x] for x in given if x not in (*SHARED_OPTIONS, *OPTIONS_OF_LABELS)}
    refuse_flags(unsuited, "does not go with --image")
    return data


def _with_listing(
    recipe: Recipe, request: Request, root: str, listing: Listing, path: Path
) -> Recipe:
    given = recipe.metric if request.options.metric else None
    metric = metric_for("classification" if listing.classes else "regression", given)
    return recipe.model_copy(update={"dataset": root, "labels": path, "metric": metric})


def _refuse_unshipped(root: Path, work: Path) -> None:
    """Nodes get the folder that the trial's command names, unless it is one like these."""
    for place in (work.resolve().parent, Path.home(), Path(tempfile.gettempdir())):
        if place.is_relative_to(root):
            raise InputError(
                f"--ray sends the nodes the folder that holds all of the images, and {root} also "
                f"holds {place}; move the images into a folder of their own"
            )


def _fit_pretrained(recipe: Recipe, count: int, budget: Budget) -> tuple[Recipe, float]:
    """Get the weights and choose the images' side. Also returns the seconds to predict an image."""
    name = timm_name(str(recipe.pretrained))
    settings = published_settings(name)
    native = settings.input_size[-1]
    if settings.fixed_input_size and recipe.size not in (None, native):
        raise InputError(f"{name} takes only images of {native} pixels a side; leave out --size")
    recipe = recipe.model_copy(update={"pretrained": name})
    model = build_network(recipe, (3, native, native), outputs=2)
    assert isinstance(model, Pretrained)
    model.fetch_weights()
    os.environ["HF_HUB_OFFLINE"] = "1"  # so that no trial spends its time on asking the hub again

    if recipe.size or settings.fixed_input_size:
        sides = [recipe.size or native]
    else:
        sides = [side for side in SIDES if side < native] + [native]
    fitting: tuple[int, float] | None = None
    for side in sides:
        try:
            latency = seconds_to_predict(model, torch.zeros(max(2, 512 // side), 3, side, side))
        except (RuntimeError, AssertionError):  # too small for its layers
            continue
        if fitting and PASSES * count * latency > budget.left:
            break
        fitting = side, latency
    if fitting is None:
        raise InputError(f"{name} cannot take images of {sides[-1]} pixels a side")
    return recipe.model_copy(update={"size": fitting[0]}), fitting[1]


def _count(dataset: str, listing: Listing | None) -> int:
    if listing:
        return sum(map(len, listing.splits.values()))
    if not known_name(dataset):
        try:
            return sum(map(len, scan(Path(dataset))[1].values()))
        except OSError:
            return 0  # loading it will say what is wrong
    if dataset == FLOWERS:
        return FLOWERS_COUNT
    data = load(dataset)
    return len(data.train) + len(data.validation) + len(data.test or ())

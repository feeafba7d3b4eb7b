"""The task for an image folder or a named set of images."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import cast, get_args

import torch

from trialyard.data import Data, load
from trialyard.data.catalog import NAMES, known_name, load_within
from trialyard.data.images import TooSlow
from trialyard.data.layout import scan, stray_files
from trialyard.errors import InputError, one_of, suggest
from trialyard.host import usable_cores
from trialyard.images.recipe import Metric, Recipe
from trialyard.images.speed import seconds_to_predict
from trialyard.images.training import build_network
from trialyard.metrics import direction_of
from trialyard.models.pretrained import Pretrained, published_settings, timm_name
from trialyard.results.experiment import Experiment
from trialyard.sheets.cell_text import listed
from trialyard.tables.options import NAMED
from trialyard.text import counted
from trialyard.training.device import describe_device, pick_device
from trialyard.tune.budget import Budget
from trialyard.tune.image_export import export_network
from trialyard.tune.image_plans import plan_convnet, plan_pretrained
from trialyard.tune.search import Search
from trialyard.tune.task import Request, refuse_flags

DECODING_SHARE = 0.7  # of the time that is left
FLOWERS, FLOWERS_SIDE, FLOWERS_COUNT = "flowers-102", 64, 8189  # the one set that is photos
SIDES = (32, 64, 96, 128, 160, 224, 288, 384)
PASSES = 6  # through all images, that a pretrained network must have the time for
FEW_TO_VALIDATE = 30
SHARED_OPTIONS = ("metric", "seed", "task", "spelling")
TRIAL_FLAGS = {"recipe", "dataset", "size", "pretrained", "metric", "seed", "device"}


class ImageTask:
    uses_all_cores = True
    needs_trial = True
    spare = 0.0
    overtime = 0.1

    def __init__(self, request: Request) -> None:
        self._request, self._recipe = request, _recipe_of(request)

    def prepare(self, capacity: int | None) -> Search:
        recipe, budget = self._recipe, self._request.budget
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(usable_cores())  # as the trials will have it
        if recipe.pretrained:
            recipe, latency = _fit_pretrained(recipe, budget)
        elif recipe.dataset == FLOWERS and recipe.size is None:
            recipe = recipe.model_copy(update={"size": FLOWERS_SIDE})
        try:
            data = load_within(DECODING_SHARE * budget.left, recipe.dataset, recipe.size)
        except TooSlow as error:
            raise budget.too_small(str(error), needed=3 * error.seconds) from None
        if recipe.pretrained:
            plan = plan_pretrained(data, latency, budget)
        else:
            plan = plan_convnet(data, recipe, budget)

        device = describe_device(pick_device(recipe.device), recipe.device)
        flags = recipe.model_dump(include=TRIAL_FLAGS, exclude_none=True)
        return Search(
            name=Path(data.name).name,
            lines=[
                *_describe(data),
                f"Metric: {recipe.metric} on the validation images.",
                f"Search: {recipe.pretrained or 'a convolutional network'}; {plan.summary}.",
                *([f"Device: {device}."] if capacity is None else []),  # a cluster has its own
            ],
            warnings=_warnings(data),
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
    data, options, images = request.data, request.options, request.images
    path = Path(data).expanduser()
    dataset = str(path.resolve()) if os.path.isdir(path) else known_name(data)
    if dataset is None:
        hint = suggest(data, dict.fromkeys([*NAMES, *NAMED]))
        raise InputError(f"{data!r} is no file, no folder and no data set's name; {hint}")
    given = asdict(options)
    for_tables = {name: given[name] for name in given if name not in SHARED_OPTIONS}
    refuse_flags(for_tables | given["spelling"], f"is for tables, and {data} holds images")
    if options.task == "regression":
        raise InputError(f"{data} holds images, and those can only be classified")
    return Recipe(
        dataset=dataset,
        metric=cast(Metric, one_of("--metric", options.metric, get_args(Metric)) or "accuracy"),
        seed=options.seed,
        pretrained=images.pretrained,
        size=images.size,
        device=images.device or "auto",
    )


def _fit_pretrained(recipe: Recipe, budget: Budget) -> tuple[Recipe, float]:
    """Get the weights and choose the images' side. Also returns the seconds to predict an image."""
    name = timm_name(str(recipe.pretrained))
    settings = published_settings(name)
    native = settings.input_size[-1]
    if settings.fixed_input_size and recipe.size not in (None, native):
        raise InputError(f"{name} takes only images of {native} pixels a side; leave out --size")
    count = _count(recipe.dataset)
    recipe = recipe.model_copy(update={"pretrained": name})
    model = build_network(recipe, (3, native, native), outputs=2)
    assert isinstance(model, Pretrained)
    model.fetch_weights()
    os.environ["HF_HUB_OFFLINE"] = "1"  # so that no trial spends its time on asking the hub again

    if recipe.size or settings.fixed_input_size:
        sides = [recipe.size or native]
    else:
        sides = [side for side in SIDES if side < native] + [min(native, SIDES[-1])]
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


def _count(dataset: str) -> int:
    if not known_name(dataset):
        try:
            return sum(map(len, scan(Path(dataset))[1].values()))
        except OSError:
            return 0  # loading it will say what is wrong
    if dataset == FLOWERS:
        return FLOWERS_COUNT
    data = load(dataset)
    return len(data.train) + len(data.validation) + len(data.test or ())


def _describe(data: Data) -> list[str]:
    channels, height, width = data.shape
    splits = {"train": data.train, "validate": data.validation, "test": data.test}
    uses = ", ".join(f"{len(split):,} to {use}" for use, split in splits.items() if split)
    total = sum(len(split or ()) for split in splits.values())
    lines = [
        f"{data.name}: {total:,} images, as {width}x{height} pixels in "
        f"{'grey' if channels == 1 else 'colour'}; {uses}.",
        f"Classification into {data.outputs:,} classes: {_listed(data.classes)}.",
    ]
    if not known_name(data.name) and (strays := stray_files(Path(data.name))):
        lines.append(f"Ignored {counted(len(strays), 'other file')}: {_listed(strays)}.")
    return lines


def _warnings(data: Data) -> list[str]:
    counts = data.train.targets.bincount(minlength=data.outputs).tolist()
    warnings = []
    if empty := [name for name, count in zip(data.classes, counts, strict=True) if not count]:
        warnings.append(f"no training image of {_listed(empty)} can be read")
    if len(data.validation) < FEW_TO_VALIDATE:
        warnings.append(
            f"with {counted(len(data.validation), 'image')} to validate, scores are rough"
        )
    return warnings


def _listed(names: Iterable[str]) -> str:
    return listed(names, 10, show=str)

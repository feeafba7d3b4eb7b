"""The task for an image folder, a table that lists images, or a named set of them."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_args

import torch
from pydantic import BaseModel

from trialyard.core.errors import InputError, one_of, suggest
from trialyard.core.files import MODEL_FOLDER, atomic_write
from trialyard.core.metrics import FOR_NUMBERS, chance_score, direction_of, metric_for
from trialyard.core.objective import SCORE, Direction
from trialyard.core.process import usable_cores
from trialyard.core.text import assignments, brief, counted, printable, say
from trialyard.data import Data
from trialyard.data.cache import DecodingTooSlow
from trialyard.data.catalog import NAMES, known_name, load_within
from trialyard.data.folder import stray_files
from trialyard.data.image_files import Listing, write_listing
from trialyard.data.sheets.cell_text import listed
from trialyard.data.splits import unreadable_images
from trialyard.models.bundles.manifest import CONSTANT, Fingerprint, Manifest, file_hashes
from trialyard.models.bundles.networks.runtime import OnnxExportError
from trialyard.results.experiment import Experiment
from trialyard.results.records import TrialRecord, flattened
from trialyard.serving.export import export
from trialyard.tables.options import NAMED
from trialyard.training.device import describe_device, pick_device
from trialyard.training.images.recipe import Metric, Recipe
from trialyard.tune.image_choice import (
    DECODING_SHARE,
    Choice,
    choose_network,
    from_scratch,
    named_network,
)
from trialyard.tune.image_plans import (
    ImagePlan,
    can_be_finer,
    measure_workload,
    plan_from_scratch,
    side_for,
)
from trialyard.tune.image_pretrained import EXPORT_SECONDS, plan_pretrained
from trialyard.tune.image_survey import FLOWERS
from trialyard.tune.task import LEFT_OUT, LISTING, Request, Search, refuse_flags

FINER_SHARE = 0.1  # of the time that is left, to decode the images again at another size
FLOWERS_SIDE = 64
SHARED_OPTIONS = ("metric", "seed", "task", "dialect")
OPTIONS_OF_LABELS = ("target", "group", "split", "test", "test_share", "merge_labels")
TRIAL_FLAGS = {
    *("recipe", "dataset", "labels", "size", "aspect", "pretrained", "metric", "seed"),
    *("device", "precision"),
}


class ImageTask:
    """The `Task` for images."""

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
        try:
            choice = _choose(request, recipe, listing)
            if choice.pace and choice.data:
                recipe, data, self.spare = choice.recipe, choice.data, EXPORT_SECONDS
                plan = plan_pretrained(str(recipe.pretrained), choice.pace, budget)
            else:
                recipe, data, plan = _plan_from_scratch(request, choice, listing)
        except DecodingTooSlow as error:
            raise budget.too_small(str(error), needed=3 * error.seconds) from None
        if plan.stages:
            y_true = data.validation.targets.numpy().ravel()
            plan.stages["chance"] = round(chance_score(recipe.metric, y_true), 6)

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
                choice.line,
                f"Search: {plan.summary}.",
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
            gpus=request.gpus,
            spreads=capacity is None and recipe.device == "auto" and device.startswith("cuda"),
        )

    def export(self, experiment: Experiment) -> list[str]:
        return export_network(experiment, self._request.folder)


def _recipe_of(request: Request) -> Recipe:
    options, images = request.options, request.images
    metric = one_of("--metric", options.metric, get_args(Metric))
    dataset = _dataset_of(request, metric) if images.image is None else _table_of(request)
    if request.gpus is not None and images.device not in (None, "auto"):
        raise InputError("give --gpus or --device, not both")
    return Recipe(
        dataset=dataset,
        metric=cast(Metric, metric or "accuracy"),
        seed=options.seed,
        pretrained=images.named_network,
        network="residual_convnet",
        size=images.size,
        device=images.device or ("cpu" if request.gpus == 0 else "auto"),
        precision="auto",
    )


def _dataset_of(request: Request, metric: str | None) -> str:
    data, path = request.data, Path(request.data).expanduser()
    dataset = str(path.resolve()) if os.path.isdir(path) else known_name(data)
    if dataset is None:
        hint = suggest(data, dict.fromkeys([*NAMES, *NAMED]))
        raise InputError(f"{data!r} is no file, no folder and no data set's name; {hint}")
    given = asdict(request.options)
    for_tables = {name: given[name] for name in given if name not in SHARED_OPTIONS}
    refuse_flags(for_tables | given["dialect"], f"is for tables, and {data} holds images")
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
    """Refuse a folder of images that is too general to be sent to a cluster's nodes."""
    for place in (work.resolve().parent, Path.home(), Path(tempfile.gettempdir())):
        if place.is_relative_to(root):
            raise InputError(
                f"--ray sends the nodes the folder that holds all of the images, and {root} also "
                f"holds {place}; move the images into a folder of their own"
            )


def _choose(request: Request, recipe: Recipe, listing: Listing | None) -> Choice:
    if request.images.declines_pretrained:
        return from_scratch(recipe, "--pretrained is none")
    choose = named_network if recipe.pretrained else choose_network
    return choose(recipe, listing, request.budget)


def _plan_from_scratch(
    request: Request, choice: Choice, listing: Listing | None
) -> tuple[Recipe, Data, ImagePlan]:
    """Decode the images at the size that a network from scratch can use, and plan its search."""
    recipe, data, budget = choice.recipe, choice.data, request.budget
    size = request.images.size or (FLOWERS_SIDE if recipe.dataset == FLOWERS else None)
    try:
        share = DECODING_SHARE if data is None else FINER_SHARE
        data = load_within(share * budget.left, recipe.dataset, size, listing)
        recipe = recipe.model_copy(update={"size": size, "aspect": None})
    except DecodingTooSlow:
        if data is None:  # otherwise they serve as they were decoded for the pretrained network
            raise
    work = measure_workload(data, recipe, budget)
    side = side_for(work.widest_in(budget.left))
    if request.images.size is None and can_be_finer(data, side):
        with contextlib.suppress(DecodingTooSlow):
            data = load_within(FINER_SHARE * budget.left, recipe.dataset, side, listing)
            recipe = recipe.model_copy(update={"size": side})
            work = measure_workload(data, recipe, budget)
    return recipe, data, plan_from_scratch(work, budget)


# What `tune` says of the images that it has read, and of those that it has not.

if TYPE_CHECKING:
    from trialyard.tune.image_table import ImageTable

FEW_TO_VALIDATE = 30
MAX_NAMED = 10


def describe(data: Data, table: "ImageTable | None") -> list[str]:
    channels, height, width = data.shape
    splits = {"train": data.train, "validate": data.validation, "test": data.test}
    uses = ", ".join(f"{len(split):,} to {use}" for use, split in splits.items() if split)
    total = sum(len(split or ()) for split in splits.values())
    first = (
        f"{data.name}: {total:,} images, as {width}x{height} pixels in "
        f"{'grey' if channels == 1 else 'colour'}; {uses}."
    )
    if table:
        return [first, *table.lines]
    lines = [first, f"Classification into {data.outputs:,} classes: {_listed(data.classes)}."]
    if not known_name(data.name) and (strays := stray_files(Path(data.name))):
        lines.append(f"Ignored {counted(len(strays), 'other file')}: {_listed(strays)}.")
    return lines


def left_out_warnings(data: Data, table: "ImageTable | None", folder: Path) -> list[str]:
    """Name the first few images that were left out, and list them all in a file in `folder`."""
    warnings, broken = list(table.warnings if table else ()), unreadable_images(data)
    if broken:
        warnings += [f"Left out {counted(len(broken), 'broken image')}:"]
        warnings += [f"  {reason}" for reason in broken[:MAX_NAMED]]
    if lines := [*(table.left_out if table else ()), *broken]:
        with atomic_write(folder / LEFT_OUT) as file:
            file.writelines(f"{printable(line)}\n".encode() for line in lines)
        warnings.append(f"Left out {len(lines):,} in all; {LEFT_OUT} beside the model lists them.")
    return warnings


def score_warnings(data: Data) -> list[str]:
    warnings = []
    counts = data.train.targets.bincount(minlength=data.outputs).tolist() if data.classes else []
    if empty := [name for name, count in zip(data.classes, counts, strict=True) if not count]:
        warnings.append(f"no training image of {_listed(empty)} can be read")
    if len(data.validation) < FEW_TO_VALIDATE:
        warnings.append(
            f"with {counted(len(data.validation), 'image')} to validate, scores are rough"
        )
    return warnings


def _listed(names: Iterable[str]) -> str:
    return listed(names, MAX_NAMED, show=str)


# After a search on images, exports the best network.

_FACTS = ".facts.json"  # in the work folder, until the export


class _Facts(BaseModel):
    """What the bundle is to say of the images. No trial knows it, and a resumed search needs it."""

    warnings: list[str] = []
    fingerprint: Fingerprint | None = None


def keep_for_export(data: Data, warnings: list[str], folder: Path) -> None:
    """Store the warnings and the fingerprint for the bundle. Indented warnings only list files."""
    hashes = file_hashes(file.path for file in data.train.files)
    facts = _Facts(
        warnings=[printable(one).removesuffix(":") for one in warnings if one[0] != " "],
        fingerprint=Fingerprint.of(hashes) if len(hashes) else None,
    )
    with atomic_write(folder / _FACTS) as file:
        file.write(facts.model_dump_json().encode())


def export_network(experiment: Experiment, folder: Path) -> list[str]:
    # Few validation images make many ties, and the first of them is seldom the best network.
    objective = (
        experiment.objective.then_by("has_model", Direction.MAXIMIZE)
        .then_by("seconds", Direction.MAXIMIZE)
        .then_by("val_loss", Direction.MINIMIZE)
    )
    first, finished = experiment.best(), (one for one in experiment.trials if one.succeeded)
    best = min(finished, key=lambda trial: objective.losses(_report(trial)))
    path = folder / _FACTS
    facts = _Facts.model_validate_json(path.read_bytes()) if path.exists() else _Facts()
    manifest = _export_with_onnx(replace(experiment, trials=[best]), folder, dict(facts))
    path.unlink(missing_ok=True)
    tie = ""
    if best is not first:
        tie = f" (trial {first.number} ties, but is shorter or has more loss)"
    return [
        f"Best: trial {best.number}, score {brief(best.score)}{tie}",
        f"  {assignments(flattened(best.parameters))}",
        *(f"  {split}: {assignments(scores)}" for split, scores in manifest.scores.items()),
        *_interval_lines(manifest),
    ]


def _interval_lines(manifest: Manifest) -> Iterator[str]:
    name = "loss" if manifest.tuned_metric == "log-loss" else str(manifest.tuned_metric)
    for split, intervals in manifest.intervals.items():
        guess = manifest.baselines[CONSTANT][split].get(name)
        if name in intervals and guess is not None:
            low, high = intervals[name]
            yield (
                f"  On {counted(manifest.examples[split], f'{split} image')}, the 95% interval of "
                f"{name} is {low:.4g} to {high:.4g}; a {CONSTANT} has {guess:.4g}."
            )


def _export_with_onnx(experiment: Experiment, folder: Path, facts: dict[str, Any]) -> Manifest:
    """Export with an ONNX file if that works, since it lets the model run without torch."""
    if find_spec("onnx") and find_spec("onnxruntime"):
        try:
            return export(experiment, folder, onnx=True, overwrite=True, facts=facts)
        except OnnxExportError as error:
            say(f"warning: the model will need torch, since {error}")
    return export(experiment, folder, overwrite=True, facts=facts)


def _report(trial: TrialRecord) -> dict[str, object]:
    has_model, seconds = (trial.folder / MODEL_FOLDER).exists(), trial.parameters.get("seconds")
    return {**trial.metrics, SCORE: trial.score, "has_model": has_model, "seconds": seconds}

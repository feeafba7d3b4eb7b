"""Trains, scores and saves one network within its trial's time."""

import math
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from trialyard.core.metrics import metric_for
from trialyard.core.objective import SCORE
from trialyard.data import Data
from trialyard.data.catalog import load_listed
from trialyard.data.listing import Listing, read_listing
from trialyard.data.splits import Split
from trialyard.models import build
from trialyard.models.bundles.mistakes import write_mistakes
from trialyard.models.bundles.networks import scoring
from trialyard.models.bundles.networks.metadata import ModelInfo, evaluating
from trialyard.models.bundles.networks.packing import pack
from trialyard.models.pretrained import Pretrained
from trialyard.results.retention import trial_model_folder
from trialyard.training.device import flushed_denormals, pick_device, prepare, say_device
from trialyard.training.images.cycle import train
from trialyard.training.images.mistakes import pictured_mistakes
from trialyard.training.images.muon import Muon
from trialyard.training.images.recipe import Recipe
from trialyard.training.images.speed import seconds_to_predict
from trialyard.training.images.transfer import fit_head, unfreeze
from trialyard.training.images.units import Units
from trialyard.training.steps import AutogradStepper
from trialyard.trial import seconds_to_deadline

CURVE_SHARE = 0.02  # of a trial's time, for the points of its learning curve
MOST_VALIDATIONS = 9  # before the last one
LEAST_SECONDS = 0.5  # of training, however late it is

Metrics = dict[str, float]


def train_and_score(recipe: Recipe, report: Callable[[Metrics], None]) -> Metrics:
    """`report` gets each point of the validation curve. Returns the last, with the test scores."""
    listing = read_listing(recipe.labels) if recipe.labels else None
    data = load_listed(recipe.dataset, recipe.size, listing)
    metric_for("classification" if data.classes else "regression", recipe.metric)
    units = Units(data.train)
    examples = units.removed_from(data.train)
    model = build_network(recipe, data.shape, data.outputs)
    say_device(next(model.parameters()).device, recipe.device)
    if isinstance(model, Pretrained):
        model.fetch_weights()

    started = time.time()
    end = min(started + recipe.seconds, time.time() + seconds_to_deadline())
    example = next(data.validation.batches(scoring.batch_size(data.shape) // 2))[0]
    seconds_per_image = seconds_to_predict(model, example)
    until = end - 1.2 * seconds_per_image * (len(data.validation) + len(data.test or ()))
    until = max(until, time.time() + max(LEAST_SECONDS, (end - started) / 4))
    affordable = int(CURVE_SHARE * (until - started) / (seconds_per_image * len(data.validation)))
    validations = min(affordable, MOST_VALIDATIONS)

    with flushed_denormals():
        optimizer = _start_training(model, examples, recipe, until)
        stepper = AutogradStepper(model, optimizer, smoothing=recipe.smoothing)
        for epochs in train(stepper, examples, recipe, until=until, validations=validations):
            with evaluating(model):
                validation = units.restored(scoring.run(model, data.validation))
            scores = scoring.search_scores(validation, recipe.metric)
            metrics = {SCORE: scores[recipe.metric], "train_epochs": round(epochs, 2)}
            report(metrics := metrics | _named("val", scores))
        if math.isnan(metrics[SCORE]):
            return metrics
        units.build_into(model)
        return metrics | _test_and_save(model, data, recipe, validation, listing)


def build_network(recipe: Recipe, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """The untrained network, on its device."""
    torch.manual_seed(recipe.seed)
    if recipe.pretrained:
        model = build("pretrained", in_shape=shape, outputs=outputs, architecture=recipe.pretrained)
    else:
        options = {"width": recipe.width, "mirror": recipe.flip}
        if recipe.network == "residual_convnet":
            shifts = recipe.tta and recipe.shift > 0
            options |= {"side": recipe.side, "members": recipe.members, "shifts": shifts}
        model = build(recipe.network, in_shape=shape, outputs=outputs, **options)
    prepare(model, pick_device(recipe.device), example=torch.zeros(2, *shape))
    return model


def _start_training(
    model: nn.Module, examples: Split, recipe: Recipe, until: float
) -> Muon | torch.optim.Optimizer:
    if not isinstance(model, Pretrained):
        return Muon(model.train())
    now = time.time()
    head_until = now + (0.8 if recipe.epochs == 0 else 0.4) * (until - now)
    fit_head(model, examples, recipe.smoothing, recipe.seed, head_until)
    # It stays in evaluation mode: a few small batches would spoil its batch statistics.
    return unfreeze(model.eval(), recipe.unfrozen)


def _test_and_save(
    model: nn.Module, data: Data, recipe: Recipe, validation: scoring.Pair, listing: Listing | None
) -> Metrics:
    predictions = {"validation": validation}
    if data.test is not None:
        with evaluating(model):
            predictions["test"] = scoring.run(model, data.test)
    if folder := trial_model_folder():
        info = ModelInfo(data=data, settings=recipe.model_dump(mode="json"))
        if listing:
            info.classes = listing.classes
            info.settings |= {"image": listing.image, "target": listing.target}
            info.settings |= {"group": listing.group} if listing.group else {}
            for name in listing.groups.keys() & predictions.keys():
                files, groups = getattr(data, name).files, listing.groups[name]
                info.clusters[name] = np.array([groups[file.name] for file in files])
        manifest = pack(model, folder, info, predictions)
        write_mistakes(folder.parent, pictured_mistakes(data, predictions, manifest))
    test = predictions.get("test")
    return _named("test", scoring.search_scores(test, recipe.metric)) if test else {}


def _named(split: str, scores: Metrics) -> Metrics:
    return {f"{split}_{name.replace('-', '_')}": value for name, value in scores.items()}

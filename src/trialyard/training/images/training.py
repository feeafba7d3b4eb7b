"""Trains, scores and saves one network on images, within its trial's time.

It learns by Muon from scratch, or by a linear probe and then fine-tuning. The learning rate runs
through one cycle, which the clock paces so that it ends on time.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from trialyard.core.errors import InputError
from trialyard.core.metrics import metric_for
from trialyard.core.objective import SCORE
from trialyard.core.process import set_progress
from trialyard.data.catalog import load_listed
from trialyard.data.image_files import Listing, read_listing
from trialyard.data.splits import Augmentation, Batch, Data, Split
from trialyard.models import build
from trialyard.models.architectures import Pretrained, published_settings
from trialyard.models.bundles.diagnostics import (
    ImageMistake,
    thumbnail_url,
    worst_mistakes,
    write_mistakes,
)
from trialyard.models.bundles.manifest import Manifest
from trialyard.models.bundles.networks import scoring
from trialyard.models.bundles.networks.metadata import ModelInfo, eval_mode
from trialyard.models.bundles.networks.runtime import as_numpy, decode_outputs
from trialyard.models.bundles.networks.saving import write_bundle
from trialyard.models.bundles.networks.scoring import Predictions
from trialyard.results.retention import trial_model_folder
from trialyard.training.device import (
    autocast,
    choose_precision,
    flush_denormals,
    pick_device,
    prepare_model,
    say_device,
)
from trialyard.training.images.probe import batch_size_for, fit_head
from trialyard.training.images.recipe import Recipe
from trialyard.training.steps import AutogradStepper, Loop, Stepper
from trialyard.trial import seconds_to_deadline

MOMENTUM = 0.8
ADAM_SHARE = 0.08  # of the learning rate, for the parameters that are not filters
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


class Muon:
    """Moves filters along their orthogonalised momentum, and the other parameters as Adam does.

    It follows Keller Jordan's Muon, and needs far fewer steps than SGD or Adam alone. torch's own
    takes only matrices and works in bfloat16, which most CPUs emulate, and any optimiser of torch's
    costs seconds of imports.
    """

    def __init__(self, model: nn.Module, precision: str = "fp32") -> None:
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32  # of Newton-Schulz
        self.parameters = list(model.parameters())
        self.means = [torch.zeros_like(one) for one in self.parameters]
        self.squares = [torch.zeros_like(one) for one in self.parameters]
        self.steps = 0
        self.param_groups = [{"lr": 0.0}]
        self.zero_grad = model.zero_grad

    @torch.no_grad()
    def step(self) -> None:
        lr = self.param_groups[0]["lr"]
        self.steps += 1
        for weight, mean, square in zip(self.parameters, self.means, self.squares, strict=True):
            assert weight.grad is not None
            mean.lerp_(weight.grad, 1 - MOMENTUM)
            if weight.dim() == 4:
                # Batch norm ignores a filter's scale. Fixing it stands in for weight decay.
                weight.mul_(len(weight) ** 0.5 / weight.norm())
                nesterov = weight.grad.lerp(mean, MOMENTUM).flatten(1).to(self.dtype)
                weight.sub_(_orthogonalised(nesterov).view(weight.shape), alpha=lr)
            else:
                square.lerp_(weight.grad.square(), 0.01)
                scale = (square / (1 - 0.99**self.steps)).sqrt_().add_(1e-8)
                weight.addcdiv_(mean, scale, value=-lr * ADAM_SHARE)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Bring the larger singular values of `matrix` near 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T.contiguous()
    a, b, c = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


def unfreeze(model: Pretrained, share: float) -> torch.optim.Optimizer:
    """Return an optimiser of the last layer, and of the last `share` of the others."""
    body = list(model.body.parameters())
    for frozen in body[: round((1 - share) * len(body))]:
        frozen.requires_grad_(False)
    return torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], fused=True)


CURVE_SHARE = 0.02  # of a trial's time, for the points of its learning curve
MAX_VALIDATIONS = 9  # before the last one
PROBE_SHARE, HEAD_SHARE = 0.9, 0.15  # of the training time, for a last layer alone and before more
MIN_SECONDS = 0.5  # of training, however late it is

WARM_UP = 0.1  # the share of the cycle in which the rate rises
TIMING_SECONDS = 0.4  # enough to time a network
# Numeric targets are scaled to this. At 1, the last layer's steps would be too large for them.
TARGET_STD = 10

Metrics = dict[str, float]


def train_and_score(recipe: Recipe, report: Callable[[Metrics], None]) -> Metrics:
    """Run a trial. Report each validation, and return the last with the test scores."""
    listing = read_listing(recipe.labels) if recipe.labels else None
    data = load_listed(recipe.dataset, recipe.image_size, listing)
    metric_for("classification" if data.classes else "regression", recipe.metric)
    model, recipe = ready_network(recipe, data)
    say_device(next(model.parameters()).device, recipe.device, recipe.precision)
    metrics, validation = train(model, data, recipe, report)
    if math.isnan(metrics[SCORE]):
        return metrics
    with flush_denormals():
        return metrics | _test_and_save(model, data, recipe, validation, listing)


def ready_network(recipe: Recipe, data: Data) -> tuple[nn.Module, Recipe]:
    """Return the network as training finds it, and the recipe with its precision settled."""
    model = build_network(recipe, data.shape, data.outputs)
    batch, _ = next(data.train.batches(recipe.batch_size))
    precision = choose_precision(recipe.precision, model, batch, bool(data.classes))
    if isinstance(model, Pretrained):
        model.fetch_weights()
    return model, recipe.model_copy(update={"precision": precision})


def train(
    model: nn.Module, data: Data, recipe: Recipe, report: Callable[[Metrics], None]
) -> tuple[Metrics, Predictions]:
    """Train in place, and leave the time to test. Return the last validation, and its outputs."""
    scaler = TargetScaler(data.train)
    examples = scaler.transform(data.train)
    started = time.time()
    end = min(started + recipe.seconds, time.time() + seconds_to_deadline())
    size = (
        batch_size_for(model) if isinstance(model, Pretrained) else scoring.batch_size(data.shape)
    )
    seconds_per_image = seconds_to_predict(model, next(data.validation.batches(size // 2))[0])
    until = end - 1.2 * seconds_per_image * (len(data.validation) + len(data.test or ()))
    until = max(until, time.time() + max(MIN_SECONDS, (end - started) / 4))
    affordable = int(CURVE_SHARE * (until - started) / (seconds_per_image * len(data.validation)))
    validations = min(affordable, MAX_VALIDATIONS)

    with flush_denormals():
        optimizer = _start_training(model, examples, recipe, until)
        stepper = AutogradStepper(model, optimizer, recipe.precision, recipe.smoothing)
        for epochs in train_one_cycle(
            stepper, examples, recipe, until=until, validations=validations
        ):
            with eval_mode(model):
                validation = scaler.inverse_transform(scoring.predict_split(model, data.validation))
            scores = scoring.search_scores(validation, recipe.metric)
            metrics = {SCORE: scores[recipe.metric], "train_epochs": round(epochs, 2)}
            report(metrics := metrics | _with_prefix("val", scores))
    scaler.fold_into(model)
    return metrics, validation


def build_network(recipe: Recipe, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Build the recipe's untrained network, on its device."""
    torch.manual_seed(recipe.seed)
    if recipe.pretrained:
        named = {"_name": "pretrained", "architecture": recipe.pretrained, "resize": recipe.resize}
        model = build(named, in_shape=shape, outputs=outputs)
    else:
        options = {"width": recipe.width, "mirror": recipe.flip}
        if recipe.network == "residual_convnet":
            shifts = recipe.tta and recipe.shift > 0
            options |= {"side": recipe.side, "members": recipe.members, "shifts": shifts}
        model = build(recipe.network, in_shape=shape, outputs=outputs, **options)
    prepare_model(model, pick_device(recipe.device), example=torch.zeros(2, *shape))
    return model


def _start_training(
    model: nn.Module, examples: Split, recipe: Recipe, until: float
) -> Muon | torch.optim.Optimizer:
    if not isinstance(model, Pretrained):
        return Muon(model.train(), recipe.precision)
    now = time.time()
    head_until = now + (PROBE_SHARE if recipe.epochs == 0 else HEAD_SHARE) * (until - now)
    fit_head(model, examples, recipe, head_until)
    # It stays in evaluation mode: a few small batches would spoil its batch statistics.
    return unfreeze(model.eval(), recipe.unfrozen)


def _test_and_save(
    model: nn.Module,
    data: Data,
    recipe: Recipe,
    validation: scoring.Predictions,
    listing: Listing | None,
) -> Metrics:
    predictions = {"validation": validation}
    if data.test is not None:
        with eval_mode(model):
            predictions["test"] = scoring.predict_split(model, data.test)
    if folder := trial_model_folder():
        info = ModelInfo(data=data, settings=recipe.model_dump(mode="json"))
        if isinstance(model, Pretrained):
            info.settings["pretrained_licence"] = published_settings(model.architecture).license
        if listing:
            info.classes = listing.classes
            info.settings |= {"image": listing.image, "target": listing.target}
            info.settings |= {"group": listing.group} if listing.group else {}
            for name in listing.groups.keys() & predictions.keys():
                files, groups = getattr(data, name).files, listing.groups[name]
                info.clusters[name] = np.array([groups[file.name] for file in files])
        manifest = write_bundle(model, folder, info, predictions)
        write_mistakes(folder.parent, image_mistakes(data, predictions, manifest))
    test = predictions.get("test")
    return _with_prefix("test", scoring.search_scores(test, recipe.metric)) if test else {}


def _with_prefix(split: str, scores: Metrics) -> Metrics:
    return {f"{split}_{name.replace('-', '_')}": value for name, value in scores.items()}


def one_cycle(progress: float) -> float:
    """Return the share of the peak learning rate: from a tenth up to 1, then down to 0."""
    return min(0.1 + 0.9 * progress / WARM_UP, (1 - progress) / (1 - WARM_UP))


def train_one_cycle(
    stepper: Stepper, split: Split, recipe: Recipe, *, until: float, validations: int
) -> Iterator[float]:
    """Train for `recipe.epochs` or `until` a `time.time()`, whichever comes first.

    Yield the epochs done at evenly spaced moments, for that many `validations`, and at the end.
    """
    loop = Loop(stepper, Augmentation(recipe.shift, recipe.flip, recipe.erase), recipe.seed)
    count = min(len(split), max(2, round(recipe.share * len(split))))
    chosen = torch.randperm(len(split), generator=loop.generator)[:count]
    size, started, validated = min(recipe.batch_size, count), time.time(), 0
    # An ensemble divides a batch among its members, so each gets its own order of the images.
    orders = [_repeat_batches(split, chosen, size, loop.generator) for _ in range(recipe.members)]
    batches = map(_concatenate, zip(*orders, strict=True))

    def progress() -> float:
        by_time = (time.time() - started) / max(until - started, 1e-9)
        if recipe.epochs is None:
            return by_time
        by_steps = loop.step * size / (recipe.epochs * count) if recipe.epochs else 1
        # The clock takes over only if it must, so a run that has the time repeats exactly.
        return max(by_steps, 2 * by_time - 1)

    def schedule() -> Iterator[float]:
        while (done := progress()) < 1:
            yield recipe.lr * one_cycle(done)

    for _ in loop.steps(batches, schedule()):
        if validated < (due := math.floor(progress() * (validations + 1))) <= validations:
            validated = due
            set_progress(min(1, progress()))
            yield loop.step * size / count
    set_progress(1)
    yield loop.step * size / count


def _concatenate(batches: tuple[Batch, ...]) -> Batch:
    inputs, targets = zip(*batches, strict=True)
    return torch.cat(inputs), torch.cat(targets)


def _repeat_batches(
    split: Split, chosen: Tensor, size: int, generator: torch.Generator
) -> Iterator[Batch]:
    """Yield full batches for ever. A small one would have noisier batch statistics."""
    while True:
        order = chosen[torch.randperm(len(chosen), generator=generator)]
        yield from split.batches(size, order[: len(order) // size * size])


def seconds_to_predict(model: nn.Module, batch: Tensor, precision: str = "fp32") -> float:
    """Time a prediction on this machine, as busy as it is now. Return seconds an image."""
    with eval_mode(model):
        return _seconds(model, batch, backward=False, repeats=3, precision=precision)


def seconds_to_train(model: nn.Module, batch: Tensor, precision: str) -> float:
    """Time a training step, in seconds an image. It changes gradients and batch statistics."""
    # More repeats, since a moment's hiccup would narrow the network for the whole search.
    return _seconds(model.train(), batch, backward=True, repeats=8, precision=precision)


def _seconds(
    model: nn.Module, batch: Tensor, backward: bool, repeats: int, precision: str = "fp32"
) -> float:
    batch, times = batch.to(next(model.parameters())), []
    for repeat in range(repeats):  # the first builds the kernels
        started = time.perf_counter()
        with autocast(batch.device, precision):
            total = model(batch).sum()
        if backward:
            total.backward()
        if batch.device.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - started)
        if repeat and sum(times[1:]) > TIMING_SECONDS:
            break
    return min(times) / len(batch)


class TargetScaler:
    """Standardises numeric targets for training. Class indices pass through unchanged."""

    def __init__(self, train: Split) -> None:
        self._are_numbers = train.targets.is_floating_point()
        targets = train.targets.double()
        self._mean = targets.mean().item()
        self._unit = (targets.std(correction=0).item() or 1.0) / TARGET_STD

    def transform(self, split: Split) -> Split:
        if not self._are_numbers:
            return split
        return replace(split, targets=((split.targets - self._mean) / self._unit).float())

    def inverse_transform(self, pair: Predictions) -> Predictions:
        if not self._are_numbers:
            return pair
        return (pair[0].cpu().double() * self._unit + self._mean).float(), pair[1]

    @torch.no_grad()
    def fold_into(self, model: nn.Module) -> None:
        """Fold the inverse into the last layer, so that the network predicts true units."""
        if self._are_numbers:
            for member in getattr(model, "members", [model]):
                *_, head = (layer for layer in member.modules() if isinstance(layer, nn.Linear))
                head.weight.mul_(self._unit)
                head.bias.mul_(self._unit).add_(self._mean)


def image_mistakes(
    data: Data, predictions: dict[str, Predictions], manifest: Manifest
) -> list[ImageMistake]:
    """Return the worst mistakes among `predictions`, which are by split, with thumbnails."""
    splits: dict[str, Split] = {name: getattr(data, name) for name in predictions}
    examples = [(name, index) for name, split in splits.items() for index in range(len(split))]
    places = [
        splits[name].files[index].name if splits[name].files else index for name, index in examples
    ]
    outputs, y_true = (
        np.concatenate([*map(as_numpy, parts)]) for parts in zip(*predictions.values(), strict=True)
    )
    values = decode_outputs(outputs, manifest)
    chosen = values.argmax(1) if manifest.classes else None
    worst = worst_mistakes(y_true.ravel(), values, chosen, manifest.classes, places)

    def with_thumbnail(position: int) -> ImageMistake:
        name, index = examples[position]
        return ImageMistake(worst[position], _thumbnail(splits[name], index), name)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(with_thumbnail, worst))


def _thumbnail(split: Split, index: int) -> str:
    """Make a thumbnail from the file if it exists, since the network may see far fewer pixels."""
    with contextlib.suppress(InputError):
        if split.files:
            return thumbnail_url(split.files[index].path)
    [pixels], _ = next(split.batches(1, torch.tensor([index])))
    return thumbnail_url(as_numpy(pixels.mul(255).round().byte()))

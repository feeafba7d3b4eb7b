"""Time networks of several widths on some images, and divide the budget among trials."""

import contextlib
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from trialyard.core.space import choice, log_range
from trialyard.core.text import counted, duration
from trialyard.data import Data
from trialyard.data.cache import RESIDENT_BYTES
from trialyard.data.folder import DEFAULT_SIDE
from trialyard.data.image_files import UNREADABLE
from trialyard.engine.config import TUNER
from trialyard.training.device import call_on_device, choose_precision
from trialyard.training.images.recipe import Recipe
from trialyard.training.images.training import build_network, seconds_to_train
from trialyard.tune.task import Budget

WIDTHS = (8, 16, 24, 32, 40, 48, 64, 80, 96, 128, 160)
IMAGES_PER_CHANNEL = 100  # fewer gain more from an ensemble than from a wider network
VIEWS = 4  # of each scored image; a prediction costs a third of a training step


def side_for(width: int) -> int:
    """Choose the images' side. Finer ones pay only in a network that is wide enough."""
    return 32 if width < 32 else 64 if width < 80 else 128


def can_be_finer(data: Data, side: int) -> bool:
    """Tell whether most files have `side` pixels, and memory holds them at that size."""
    if data.shape[1:] != (DEFAULT_SIDE, DEFAULT_SIDE) or side <= DEFAULT_SIDE:
        return False
    count = len(data.train) + len(data.validation) + len(data.test or ())
    sides = []
    for file in data.train.files[:: 1 + count // 50]:
        with contextlib.suppress(*UNREADABLE), Image.open(file.path) as image:
            sides.append(min(image.size))
    is_resident = count * data.shape[0] * side**2 <= RESIDENT_BYTES
    return is_resident and statistics.median(sides or [0]) >= side


@dataclass(frozen=True)
class Workload:
    """What a network of each width needs to train well on some images, and how long that takes."""

    count: int  # of training images
    scored: int  # validation and test images
    batch_size: int
    widest: int  # that so many images can use
    latencies: dict[int, float]  # the seconds to train on one image, by the network's width

    def epochs(self, width: int) -> int:
        """Return the epochs below which a narrower network does better in the same time."""
        return round(min(100, max(3, width / 3.5 * (55_000 / self.count) ** 0.5)))

    def scoring(self, width: int, views: int = VIEWS) -> float:
        return self.latencies[width] * self.scored * views / 3

    def seconds(self, width: int) -> float:
        return self.latencies[width] * self.epochs(width) * self.count + self.scoring(width)

    def widest_in(self, seconds: float) -> int:
        fitting = (width for width in self.latencies if self.seconds(width) <= seconds)
        return max(fitting, default=WIDTHS[0])


def measure_workload(data: Data, recipe: Recipe, budget: Budget) -> Workload:
    """Time ever wider networks on the device, until the next could not get its epochs."""
    count, scored = len(data.train), len(data.validation) + len(data.test or ())
    widths = [width for width in WIDTHS if width <= max(32, count // IMAGES_PER_CHANNEL)]
    batch_size = min(128, max(16, 2 ** (count // 32).bit_length()))
    work = Workload(count, scored, batch_size, widths[-1], {})
    images = next(data.train.batches(batch_size))[0].numpy()
    arguments = work, widths, images, data.outputs, bool(data.classes), recipe, budget
    return call_on_device(recipe.device, _time_widths, *arguments)


def _time_widths(
    work: Workload,
    widths: list[int],
    images: np.ndarray,
    outputs: int,
    classifies: bool,
    recipe: Recipe,
    budget: Budget,
) -> Workload:
    batch = torch.from_numpy(images)
    for width in widths:
        sized = recipe.model_copy(update={"width": width, "side": side_for(width)})
        model = build_network(sized, images.shape[1:], outputs)
        precision = choose_precision(recipe.precision, model, batch, classifies)
        work.latencies[width] = seconds_to_train(model, batch, precision)
        scoring = work.scoring(width, views=1)
        if width == widths[0] and 1.5 * scoring > max(1, budget.left):
            cause = f"scoring {work.scored:,} images would take {duration(scoring)}"
            raise budget.too_small(cause, needed=12 * scoring)
        if 1.3 * work.seconds(width) > budget.left:
            break
    return work


# Divides a budget among trials on images, by the measured speed of each size of network.

STAGED_TUNER = "trialyard.tune.tuner.StagedTuner"
START_SECONDS = 5  # NNI's manager and the warm server take about so long to start
MIN_FULL_TRIALS = 5  # if fewer fit, one long trial does better
MAX_MEMBERS = 8
SHORT_SHARE, MAX_SHORT_SHARE = 0.01, 0.15  # of the time, for each short trial and for all
TTA_SHARE = 0.15  # of the long trial's time at most, to score each image from several views
MIN_IMAGES, MIN_STEPS = 2000, 100  # that a short trial trains on


@dataclass(frozen=True)
class ImagePlan:
    """The space, the first points and the tuner of a search on images."""

    summary: str
    space: dict[str, Any]
    starts: list[dict[str, Any]]
    seconds: float | None  # after which no trial starts
    tuner: str = TUNER
    stages: dict[str, Any] | None = None


def plan_from_scratch(work: Workload, budget: Budget) -> ImagePlan:
    seconds = max(2, budget.left - START_SECONDS)
    if work.widest in work.latencies and MIN_FULL_TRIALS * work.seconds(work.widest) <= seconds:
        return _full_trials(work, seconds)
    return _staged(work, seconds)


def _full_trials(work: Workload, seconds: float) -> ImagePlan:
    widths, epochs = list(work.latencies)[1:], work.epochs(work.widest)
    most = _members(work, seconds / MIN_FULL_TRIALS)
    space, usual = _settings(work, epochs)
    fixed = {"epochs": epochs, "batch_size": work.batch_size, "seconds": round(seconds / 2, 1)}
    space |= {"width": choice(*widths), "members": choice(*sorted({1, most}))}
    space |= constants(fixed | {"side": side_for(work.widest), "tta": True})
    # The small ones come first, so that there soon is a model.
    small, large = {"width": widths[0], "members": 1}, {"width": work.widest, "members": most}
    starts = [usual | size | {"flip": flip} for size in (small, large) for flip in (False, True)]
    summary = f"trials of {epochs} epochs, {widths[0]} to {work.widest} channels wide"
    return ImagePlan(summary + _ensemble(most, "up to "), space, starts, seconds)


def _staged(work: Workload, seconds: float) -> ImagePlan:
    """Plan short trials that find which augmentation the labels bear, and then a long one.

    A short trial is a scale model: a narrower network, and fewer images for as many epochs. It is
    too rough to choose more, and the other settings change little over a wide range.
    """
    # One that is shorter would be all scoring, and its score would say nothing.
    least = work.latencies[WIDTHS[0]] * (work.scored + MIN_STEPS * work.batch_size)
    each = max(2, min(least, seconds / 4), SHORT_SHARE * seconds)
    trials = max(1, min(3, round(MAX_SHORT_SHARE * seconds / each)))
    rest = max(each, seconds - trials * each)

    wide = work.widest_in(rest)
    members = _members(work, rest) if wide == work.widest else 1
    tta = members * work.scoring(wide) < TTA_SHARE * rest
    training = rest / members - work.scoring(wide, VIEWS if tta else 2)
    epochs = max(1, training / work.latencies[wide] / work.count)
    narrow = max((one for one in work.latencies if 3 * one <= wide), default=WIDTHS[0])
    share = max(each / work.latencies[narrow] / epochs, MIN_IMAGES) / work.count
    short = {"seconds": round(each, 1), "width": narrow, "share": round(min(1, share), 4)}
    # The deadline cuts the long trial to what is left, so it may as well ask for a little more.
    long = {"seconds": round(rest + START_SECONDS / 2, 1), "width": wide, "share": 1}
    long |= {"side": side_for(wide), "members": members, "tta": tta}
    size = {"batch_size": work.batch_size}
    # Augmentation costs a short trial up to a sixth more errors even where a long one gains by it.
    margin = 0.2 if epochs > 9 else 0.05
    stages = {"short_trials": trials, "short": short | size, "long": long | size, "margin": margin}

    space, usual = _settings(work, epochs)
    mirrored, unmirrored = usual | {"flip": True}, usual | {"flip": False}
    starts = [mirrored, unmirrored, unmirrored | {"shift": 0, "erase": 0}]
    starts = starts[:trials] if trials > 1 else [unmirrored]
    summary = (
        f"{counted(trials, 'short trial')} of {duration(each)}, then the best for "
        f"{duration(long['seconds'])}: about {counted(round(epochs), 'epoch')}, "
        f"{wide} channels wide{_ensemble(members)}"
    )
    return ImagePlan(summary, space, starts, None, STAGED_TUNER, stages)


def _members(work: Workload, seconds: float) -> int:
    return max(1, min(MAX_MEMBERS, int(seconds / (1.5 * work.seconds(work.widest)))))


def _ensemble(members: int, bound: str = "") -> str:
    return f", in an ensemble of {bound}{members}" if members > 1 else ""


def _settings(work: Workload, epochs: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the space and its usual point. Longer training bears more augmentation."""
    # Short trials favour high rates, so the range is what suits the full length.
    steps = epochs * work.count / work.batch_size
    lr = round(min(0.12, max(0.01, 1.8 / steps**0.5)), 3)
    # A few epochs gain from a shift by one pixel in 28, and lose by two.
    shifts = (0.0625, 0, 0.125) if epochs > 25 else (0.04, 0, 0.08)
    erasures = (0.35, 0, 0.5) if epochs > 25 else (0.25, 0) if epochs > 15 else (0,)
    space = {
        "lr": log_range(lr / 2, round(1.6 * lr, 4)),
        "smoothing": {"_type": "uniform", "_value": [0, 0.2]},
        "shift": choice(*sorted(shifts)),
        "erase": choice(*sorted(erasures)),
        "flip": choice(False, True),
    }
    return space, {"lr": lr, "smoothing": 0.1, "shift": shifts[0], "erase": erasures[0]}


def constants(values: dict[str, Any]) -> dict[str, Any]:
    return {name: choice(value) for name, value in values.items()}

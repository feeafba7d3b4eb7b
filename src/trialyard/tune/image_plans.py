"""Divides a budget among trials on images, by the measured speed of each size of network."""

from dataclasses import dataclass
from typing import Any

from trialyard.core.space import choice, log_range
from trialyard.data import Data
from trialyard.images.recipe import Recipe
from trialyard.images.speed import seconds_to_train
from trialyard.images.training import build_network
from trialyard.text import counted, duration
from trialyard.tune.budget import Budget
from trialyard.tune.search import TUNER

STAGED_TUNER = "trialyard.tune.tuner.StagedTuner"
WIDTHS = (8, 16, 24, 32, 48, 64, 96, 128)
START_SECONDS = 5  # NNI's manager and the warm server take about so long to start
FEWEST_FULL_TRIALS = 5  # if fewer fit, one long trial does better
MOST_SHORT_TRIALS = 6
SHORT_SHARE = 0.15  # of the time, for all the short trials
FEWEST_IMAGES, FEWEST_STEPS = 2000, 100  # that a short trial trains on


@dataclass(frozen=True)
class Plan:
    summary: str
    space: dict[str, Any]
    starts: list[dict[str, Any]]
    seconds: float | None  # after which no trial starts
    tuner: str = TUNER
    stages: dict[str, Any] | None = None


@dataclass(frozen=True)
class Workload:
    """A full trial on some data, and how fast this machine does it."""

    count: int  # of training images
    scored: int  # validation and test images
    epochs: int
    batch_size: int
    latencies: dict[int, float]  # the seconds to train on one image, by the network's width

    def seconds(self, width: int) -> float:
        return self.latencies[width] * (self.epochs * self.count + self.scored)


def plan_convnet(data: Data, recipe: Recipe, budget: Budget) -> Plan:
    widths = [width for width in WIDTHS if width <= max(32, len(data.train) // 200)]
    trial = _measure(data, recipe, widths, budget)
    seconds = max(2, budget.left - START_SECONDS)
    if widths[-1] in trial.latencies and FEWEST_FULL_TRIALS * trial.seconds(widths[-1]) <= seconds:
        space, starts = _settings(trial, images=trial.epochs * trial.count)
        limit = round(seconds / 2, 1)
        fixed = {"epochs": trial.epochs, "batch_size": trial.batch_size, "seconds": limit}
        space |= {"width": choice(*widths[1:])} | _constants(fixed)
        summary = f"trials of {trial.epochs} epochs, {widths[1]} to {widths[-1]} channels wide"
        return Plan(summary, space, [one | {"width": widths[1]} for one in starts], seconds)

    stages = _stages(trial, seconds)
    short, long = stages["short"], stages["long"]
    space, starts = _settings(trial, images=long["seconds"] / trial.latencies[long["width"]])
    summary = (
        f"{counted(stages['short_trials'], 'short trial')} of {duration(short['seconds'])}, then "
        f"the best for {duration(long['seconds'])}, {long['width']} channels wide"
    )
    return Plan(summary, space, starts, None, STAGED_TUNER, stages)


def _measure(data: Data, recipe: Recipe, widths: list[int], budget: Budget) -> Workload:
    """Time ever wider networks, until the next could not get its epochs."""
    count, scored = len(data.train), len(data.validation) + len(data.test or ())
    epochs = round(min(100, max(4, 8 * (55_000 / count) ** 0.5)))  # few images need many
    batch_size = min(128, max(16, 2 ** (count // 32).bit_length()))
    trial = Workload(count, scored, epochs, batch_size, {})
    images = next(data.train.batches(batch_size))[0]
    for width in widths:
        model = build_network(recipe.model_copy(update={"width": width}), data.shape, data.outputs)
        latency = trial.latencies[width] = seconds_to_train(model, images)
        scoring = latency * scored / 3  # a prediction costs a third of a training step
        if width == widths[0] and 1.5 * scoring > max(1, budget.left):
            cause = f"scoring {scored:,} images would take {duration(scoring)}"
            raise budget.too_small(cause, needed=12 * scoring)
        if 1.5 * trial.seconds(width) > budget.left:
            break
    return trial


def _settings(trial: Workload, images: float) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The space and the first points, for a training that will see so many `images` in all."""
    # Short trials favour high rates, so the range is what suits the full length.
    lr = round(min(0.12, max(0.01, 1.8 / (images / trial.batch_size) ** 0.5)), 3)
    # A few epochs gain from a shift by one pixel in 28, and lose by two.
    shifts = (0.0625, 0, 0.125) if images > 20 * trial.count else (0.04, 0.08)
    space = {
        "lr": log_range(lr / 2, round(1.6 * lr, 4)),
        "smoothing": {"_type": "uniform", "_value": [0, 0.2]},
        "shift": choice(*sorted(shifts)),
        "flip": choice(False, True),
    }
    first = {"lr": lr, "smoothing": 0.1, "shift": shifts[0]}
    return space, [first | {"flip": False}, first | {"flip": True}]


def _stages(trial: Workload, seconds: float) -> dict[str, Any]:
    """A short trial is a scale model: a narrower network, and fewer images for as many epochs."""
    # One that is shorter would be all scoring, and its score would say nothing.
    least = trial.latencies[WIDTHS[0]] * (trial.scored + FEWEST_STEPS * trial.batch_size)
    each = max(2, min(least, seconds / 4), SHORT_SHARE * seconds / MOST_SHORT_TRIALS)
    trials = max(1, round(SHORT_SHARE * seconds / each))
    rest = max(each, seconds - trials * each)
    wide = max(
        (width for width in trial.latencies if trial.seconds(width) <= rest), default=WIDTHS[0]
    )
    narrow = max((width for width in trial.latencies if 2 * width <= wide), default=WIDTHS[0])
    share = min(1, max(each / trial.seconds(narrow), FEWEST_IMAGES / trial.count))
    short = {"seconds": round(each, 1), "width": narrow, "share": round(share, 4)}
    # The deadline cuts the long trial to what is left, so it may as well ask for a little more.
    long = {"seconds": round(rest + START_SECONDS / 2, 1), "width": wide, "share": 1}
    size = {"batch_size": trial.batch_size}
    return {"short_trials": trials, "short": short | size, "long": long | size}


def plan_pretrained(data: Data, latency: float, budget: Budget) -> Plan:
    """`latency` is the network's seconds to predict one image."""
    count, scored = len(data.train), len(data.validation) + len(data.test or ())
    seconds = max(2, budget.left - START_SECONDS)
    if 1.5 * latency * scored > seconds:
        cause = (
            f"scoring {scored:,} images with this network would take {duration(latency * scored)}"
        )
        raise budget.too_small(cause, needed=4 * latency * scored)
    each = min(seconds, max(seconds / 3, 3 * latency * scored))
    epochs = round(min(10, max(3, 300 / count**0.5)))
    batch = min(16, max(2, 2**20 // data.shape[-1] ** 2))  # 16 large images would need many GB
    space = {
        "epochs": choice(0, epochs // 2, epochs),
        "unfrozen": choice(0.25, 0.5, 1),
        "lr": log_range(1e-5, 1e-3),
        "flip": choice(False, True),
        **_constants({"shift": 1 / 16, "batch_size": batch, "seconds": round(each, 1)}),
    }
    summary = f"the last layer alone, then trials of at most {duration(each)} that tune more layers"
    # A trial that starts later would have no time to train before it has to be scored.
    return Plan(summary, space, [{"epochs": 0}], seconds - 2 * latency * scored)


def _constants(values: dict[str, Any]) -> dict[str, Any]:
    return {name: choice(value) for name, value in values.items()}

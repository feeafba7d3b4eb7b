"""Divides a budget among trials on images, by the measured speed of each size of network."""

from dataclasses import dataclass
from typing import Any

from trialyard.data import Data
from trialyard.results.text import counted, duration
from trialyard.tune.budget import Budget
from trialyard.tune.image_training import build_network
from trialyard.tune.recipe import Recipe
from trialyard.tune.search import TUNER, choice, log_range
from trialyard.tune.speed import seconds_to_train

STAGED_TUNER = "trialyard.tune.tuner.StagedTuner"
WIDTHS = (8, 16, 24, 32, 48, 64, 96, 128)
START_SECONDS = 5  # NNI's manager and the warm server take about so long to start
FEWEST_FULL_TRIALS = 5  # if fewer fit, one long trial does better
MOST_SHORT_TRIALS = 6
SHORT_SHARE = 0.15  # of the time, for all the short trials
FEWEST_IMAGES = 1000  # that a short trial trains on


@dataclass(frozen=True)
class Plan:
    words: str
    space: dict[str, Any]
    starts: list[dict[str, Any]]
    seconds: float | None  # after which no trial starts
    tuner: str = TUNER
    stages: dict[str, Any] | None = None


def plan_convnet(data: Data, recipe: Recipe, budget: Budget) -> Plan:
    count = len(data.train)
    # A network is as wide as it can be while it still gets these epochs. Few images need many.
    epochs = round(min(100, max(4, 8 * (55_000 / count) ** 0.5)))
    batch_size = min(128, max(16, 2 ** (count // 32).bit_length()))
    batch = next(data.train.batches(batch_size))[0]
    scored = len(data.validation) + len(data.test or ())
    widths = [width for width in WIDTHS if width <= max(32, count // 200)]
    costs: dict[int, float] = {}  # the seconds of a full trial, by width
    for width in widths:
        model = build_network(recipe.model_copy(update={"width": width}), data.shape, data.outputs)
        pace = seconds_to_train(model, batch)
        costs[width] = pace * (epochs * count + scored)
        if width == widths[0] and pace * scored / 2 > budget.left:
            cause = f"scoring {scored:,} images would take {duration(pace * scored / 3)}"
            raise budget.too_small(cause, needed=4 * pace * scored)
        if 1.5 * costs[width] > budget.left:
            break

    shift = 1 / 8 if epochs > 20 else 0.04  # short training gains from a pixel, and loses by two
    space = {
        "lr": log_range(0.03, 0.3),
        "smoothing": {"_type": "uniform", "_value": [0, 0.2]},
        "shift": choice(0, shift / 2, shift) if epochs > 20 else choice(shift, 2 * shift),
        "flip": choice(False, True),
    }
    first = {"lr": 0.1, "smoothing": 0.1, "shift": shift, "flip": False}
    starts = [first, first | {"flip": True}]  # only the data can say whether mirroring helps
    seconds = max(2, budget.left - START_SECONDS)
    if len(costs) == len(widths) and FEWEST_FULL_TRIALS * costs[widths[-1]] <= seconds:
        fixed = {"epochs": epochs, "batch_size": batch_size, "seconds": round(seconds / 2, 1)}
        space |= {"width": choice(*widths[1:])} | _constants(fixed)
        words = f"trials of {epochs} epochs, of a network {widths[1]} to {widths[-1]} channels wide"
        return Plan(words, space, [one | {"width": widths[1]} for one in starts], seconds)
    stages = _stages(costs, seconds, count, batch_size)
    short, long = stages["short"], stages["long"]
    words = (
        f"{counted(stages['short_trials'], 'short trial')} of {duration(short['seconds'])}, then "
        f"the best for {duration(long['seconds'])} as a network {long['width']} channels wide"
    )
    return Plan(words, space, starts, None, STAGED_TUNER, stages)


def _stages(costs: dict[int, float], seconds: float, count: int, batch_size: int) -> dict[str, Any]:
    """A short trial is a scale model: a narrower network, and fewer images for as many epochs."""
    each = max(2, SHORT_SHARE * seconds / MOST_SHORT_TRIALS)
    trials = max(1, round(SHORT_SHARE * seconds / each))
    rest = max(each, seconds - trials * each)
    wide = max((width for width, cost in costs.items() if cost <= rest), default=WIDTHS[0])
    narrow = max((width for width in costs if 2 * width <= wide), default=WIDTHS[0])
    share = min(1, max(each / costs[narrow], FEWEST_IMAGES / count))
    short = {"seconds": round(each, 1), "width": narrow, "share": round(share, 4)}
    # The deadline cuts the long trial to what is left, so it may as well ask for a little more.
    long = {"seconds": round(rest + START_SECONDS / 2, 1), "width": wide, "share": 1}
    size = {"batch_size": batch_size}
    return {"short_trials": trials, "short": short | size, "long": long | size}


def plan_pretrained(data: Data, pace: float, budget: Budget) -> Plan:
    """`pace` is the network's seconds to predict one image."""
    count, scored = len(data.train), len(data.validation) + len(data.test or ())
    seconds = max(2, budget.left - START_SECONDS)
    if 1.5 * pace * scored > seconds:
        cause = f"scoring {scored:,} images with this network would take {duration(pace * scored)}"
        raise budget.too_small(cause, needed=4 * pace * scored)
    each = min(seconds, max(seconds / 3, 3 * pace * scored))
    epochs = round(min(10, max(3, 300 / count**0.5)))
    space = {
        "epochs": choice(0, epochs // 2, epochs),
        "unfrozen": choice(0.25, 0.5, 1),
        "lr": log_range(1e-5, 1e-3),
        "flip": choice(False, True),
        **_constants({"shift": 1 / 16, "batch_size": 16, "seconds": round(each, 1)}),
    }
    words = f"the last layer alone, then trials of at most {duration(each)} that tune more layers"
    # A trial that starts later would have no time to train before it has to be scored.
    return Plan(words, space, [{"epochs": 0}], seconds - 2 * pace * scored)


def _constants(values: dict[str, Any]) -> dict[str, Any]:
    return {name: choice(value) for name, value in values.items()}

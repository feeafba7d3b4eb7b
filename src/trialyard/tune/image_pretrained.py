"""Times a pretrained network, and divides a budget between its linear probe and fine-tuning."""

import math
from dataclasses import dataclass, replace

import torch

from trialyard.core.errors import InputError
from trialyard.core.space import choice, log_range
from trialyard.core.text import counted, duration
from trialyard.models.architectures import Pretrained, is_dinov2, published_settings
from trialyard.training.device import call_on_device, choose_precision
from trialyard.training.images.probe import MAX_EXAMPLES, batch_size_for
from trialyard.training.images.recipe import Recipe
from trialyard.training.images.training import HEAD_SHARE, build_network, seconds_to_predict
from trialyard.tune.image_plans import START_SECONDS, ImagePlan, constants
from trialyard.tune.image_survey import Survey
from trialyard.tune.task import Budget

SIDES = (32, 64, 96, 128, 160, 224, 288, 384)
DINOV2_SIDES = (56, 70, 84, 98, 112, 126, 140, 168, 196, 224)
MAX_ZOOM = 7  # a batch of small images is long, and would need many GB at a larger side
TIMED_SIDE = 112

TRAINING_COST = 3.7  # of a step on one image, in passes forward
TRIAL_SECONDS = 3  # to build the network and to save it
EXPORT_SECONDS = 4  # to write it as ONNX
MANY_IMAGES = 2000  # from which fine-tuning gains more than a larger side
ENOUGH_TO_TUNE = 8000  # images seen, after which a larger side gains more than further steps
AMPLE_EPOCHS = 5
ENOUGH_TO_PROBE = 3000  # images, after which a side of up to GOOD_SIDE gains more than further ones
MIN_TUNING_SIDE, GOOD_SIDE = 112, 128  # below the first, the time is better spent on a probe
# Shares of the time for the probe: as a fallback, beside ample fine-tuning, and at most.
QUICK_SHARE, EVEN_SHARE, MOST_SHARE = 0.1, 0.5, 0.8


@dataclass(frozen=True)
class Pace:
    """How long a pretrained network takes on some images, at each side that it may see them at."""

    count: int  # of training images
    scored: int  # validation and test images
    sides: tuple[int, ...]
    forward: float  # the seconds for a pixel, in the precision of training
    exact: float  # the same in fp32, in which images are scored

    def scoring(self, side: int) -> float:
        return self.exact * side**2 * self.scored

    def probing(self, side: int) -> float:
        """Return the seconds to fit the last layer alone, and to score it."""
        return self.forward * side**2 * min(self.count, MAX_EXAMPLES) + self.scoring(side)

    def images_tuned(self, side: int, seconds: float) -> float:
        """Return how many images a trial that fine-tunes for `seconds` trains on."""
        training = (seconds - self.scoring(side)) * (1 - HEAD_SHARE)
        return training / (TRAINING_COST * self.forward * side**2)

    def probe_side(self, seconds: float) -> int | None:
        """Return the side for a probe of `seconds`, which may learn from only some images."""
        few = replace(self, count=min(self.count, ENOUGH_TO_PROBE))
        fitting = (x for x in self.sides if (few if x <= GOOD_SIDE else self).probing(x) <= seconds)
        return max(fitting, default=None)

    def tuning_side(self, seconds: float) -> int | None:
        enough = min(3 * self.count, ENOUGH_TO_TUNE)
        fitting = (one for one in self.sides if self.images_tuned(one, seconds) >= enough)
        return max(fitting, default=None)

    def tunes_first(self, seconds: float) -> bool:
        """Tell whether fine-tuning deserves a search's `seconds` more than a probe does."""
        if self.count < MANY_IMAGES or self.probing(self.sides[-1]) <= EVEN_SHARE * seconds:
            return False
        return (self.tuning_side((1 - QUICK_SHARE) * seconds) or 0) >= MIN_TUNING_SIDE

    def tunes_amply(self, seconds: float) -> bool:
        """Tell whether `seconds` are enough for fine-tuning to adapt the network to any images."""
        return self.images_tuned(MIN_TUNING_SIDE, seconds) >= AMPLE_EPOCHS * self.count

    def best_side(self, seconds: float) -> int | None:
        """Return the largest side that a search of `seconds` uses, or None if none fits."""
        if self.tunes_first(seconds):
            return self.tuning_side((1 - QUICK_SHARE) * seconds)
        return self.probe_side(MOST_SHARE * seconds)


def search_seconds(budget: Budget) -> float:
    """Return the time that is left for the trials' own work."""
    return max(2, budget.left - START_SECONDS - TRIAL_SECONDS - EXPORT_SECONDS)


def has_fixed_size(network: str) -> bool:
    return published_settings(network).fixed_input_size and not is_dinov2(network)


def usual_sides(network: str, images: Survey) -> list[int]:
    """Return the sides that a network may see the images at, up to that of its pretraining."""
    native = published_settings(network).input_size[-1]
    if has_fixed_size(network):
        return [native]
    sides = DINOV2_SIDES if is_dinov2(network) else [*(x for x in SIDES if x < native), native]
    return [side for side in sides if side <= max(MAX_ZOOM * images.side, TIMED_SIDE)]


def measure_pace(recipe: Recipe, images: Survey, sides: list[int], classifies: bool) -> Pace:
    """Time the recipe's network on its device. That needs no weights."""
    return call_on_device(recipe.device, _time_network, recipe, images, sides, classifies)


def _time_network(recipe: Recipe, images: Survey, sides: list[int], classifies: bool) -> Pace:
    timed = min((side for side in sides if side >= TIMED_SIDE), default=sides[-1])
    refusal = InputError(f"{recipe.pretrained} cannot take images of {timed} pixels a side")
    try:
        model = build_network(recipe.model_copy(update={"resize": timed}), (3, timed, timed), 2)
    except AssertionError:
        raise refusal from None
    assert isinstance(model, Pretrained)
    if not is_dinov2(model.architecture):
        sides = [side for side in sides if _takes(model, side)]
    if timed not in sides:
        raise refusal
    batch = torch.zeros(max(2, batch_size_for(model) // 3), 3, timed, timed)
    precision = choose_precision(recipe.precision, model, batch, classifies)
    seconds = {one: seconds_to_predict(model, batch, one) / timed**2 for one in {precision, "fp32"}}
    return Pace(images.count, images.scored, tuple(sides), seconds[precision], seconds["fp32"])


@torch.no_grad()
def _takes(model: Pretrained, side: int) -> bool:
    try:
        model.eval()(model.head.weight.new_zeros(1, 3, side, side))
    except (RuntimeError, AssertionError):  # too small for its layers
        return False
    return True


def plan_pretrained(network: str, pace: Pace, budget: Budget) -> ImagePlan:
    """Plan a trial that fits the last layer alone, and then trials that fine-tune."""
    seconds, smallest = search_seconds(budget), pace.sides[0]
    if 1.5 * (scoring := pace.scoring(smallest)) > seconds:
        cause = f"scoring {pace.scored:,} images with this network would take {duration(scoring)}"
        raise budget.too_small(cause, needed=4 * scoring + 20)
    allowed = (QUICK_SHARE if pace.tunes_first(seconds) else MOST_SHARE) * seconds
    probe_side = pace.probe_side(allowed) or smallest
    embedding = pace.probing(probe_side) - pace.scoring(probe_side)
    share = min(1, max(allowed - pace.scoring(probe_side), allowed / 4) / embedding)
    probing = pace.scoring(probe_side) + share * embedding
    rest = max(1, seconds - probing - TRIAL_SECONDS)

    has_plenty = pace.images_tuned(pace.sides[-1], rest / 3) >= AMPLE_EPOCHS * pace.count
    each = rest / 3 if has_plenty else rest
    side = pace.tuning_side(each) or smallest
    epochs = min(30, max(1, math.ceil(pace.images_tuned(side, each) / pace.count)))
    # 32 large images would need many GB.
    batch = min(32 if pace.count >= MANY_IMAGES else 16, max(2, 2**21 // side**2))
    lr = 3e-5 if is_dinov2(network) else 1e-4
    space = {
        "epochs": choice(*sorted({0, epochs // 4, epochs // 2, epochs})),
        "resize": choice(*sorted({probe_side, side})),
        "share": choice(*sorted({round(share, 4), 1})),
        "unfrozen": choice(0.25, 0.5, 1),
        "lr": log_range(round(lr / 10, 8), round(5 * lr, 8)),
        "flip": choice(False, True),
        **constants({"shift": 1 / 16, "smoothing": 0, "batch_size": batch}),
        **constants({"seconds": round(max(each + TRIAL_SECONDS, 2 * probing), 1)}),
    }
    # Mirroring may change a label, as of a digit or an arrow, so only a later trial tries it.
    probe = {"epochs": 0, "resize": probe_side, "share": round(share, 4), "flip": False}
    tuned = probe | {"epochs": epochs, "resize": side, "share": 1, "unfrozen": 1, "lr": lr}
    # A trial that starts later would have no time to train before it has to be scored.
    last_start = seconds - 2 * pace.scoring(max(side, probe_side))
    some = f"{round(share * min(pace.count, MAX_EXAMPLES)):,} of the " if share < 1 else ""
    summary = f"the last layer alone, on {some}images scaled to {probe_side} pixels"
    if last_start > probing:
        summary += f"; then fine-tuning at {side} pixels, for up to {counted(epochs, 'epoch')}"
    # The limit must not pass while the search starts, or not even the probe would run.
    return ImagePlan(summary, space, [probe, tuned], max(last_start, probing / 2) + TRIAL_SECONDS)

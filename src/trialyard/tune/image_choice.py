"""Chooses between a pretrained network and one that is trained from scratch.

Clear cases are settled by the images and the budget. In the others, a short trial of each kind runs
on a sample before the search is planned.
"""

import contextlib
import math
from dataclasses import dataclass, replace

import torch

from trialyard.core.errors import InputError
from trialyard.core.metrics import chance_score, direction_of
from trialyard.core.objective import SCORE, Direction
from trialyard.core.text import say
from trialyard.data.cache import DecodingTooSlow
from trialyard.data.catalog import load_within
from trialyard.data.folder import DEFAULT_SIDE
from trialyard.data.image_files import Listing
from trialyard.data.splits import Data, Split
from trialyard.data.weights import (
    WeightsUnavailable,
    download_size,
    download_weights,
    local_weights,
)
from trialyard.models.architectures import Pretrained, published_settings, timm_name
from trialyard.training.device import call_on_device, pick_device
from trialyard.training.images.recipe import Recipe
from trialyard.training.images.training import ready_network, train
from trialyard.tune.image_pretrained import (
    MANY_IMAGES,
    Pace,
    has_fixed_size,
    measure_pace,
    search_seconds,
    usual_sides,
)
from trialyard.tune.image_survey import Survey, survey
from trialyard.tune.task import Budget

# DINOv2 (Oquab et al. 2023) is published under Apache-2.0, and its features serve without tuning.
SMALL, BASE = "vit_small_patch14_dinov2.lvd142m", "vit_base_patch14_dinov2.lvd142m"
BASE_SECONDS = 300  # of budget on a GPU, from which the larger download and export are worth it

MIN_SIDE = 32  # smaller images have too little of what pretraining has taught
MIN_SECONDS, MIN_SECONDS_TO_COMPETE = 22, 45  # of the time that is left
DOWNLOAD_SHARE, DECODING_SHARE = 0.4, 0.7  # of the time that is left
# The more images there are, the better a network from scratch gets, and the larger the side that a
# pretrained one needs to beat it.
NEEDED_SIDES = {MANY_IMAGES: 56, 20_000: 84, math.inf: 112}  # below so many images

SHORT_SHARE, MIN_SHORT, MAX_SHORT = 0.02, 2, 15  # of the time for a short trial, and in seconds
SHORT_SCORED, SHORT_PROBED = 300, 400  # images
IMAGES_PER_SECOND = 1000  # of a short trial from scratch


@dataclass(frozen=True)
class Choice:
    """The kind of network for a search. It is pretrained if there is a `pace`."""

    line: str  # says what was chosen, and why
    recipe: Recipe
    data: Data | None = None  # as the recipe decodes it, if that has been done
    pace: Pace | None = None


def from_scratch(recipe: Recipe, reason: str, data: Data | None = None) -> Choice:
    line = f"Network: a convolutional one from scratch, since {reason}."
    return Choice(line, recipe.model_copy(update={"pretrained": None}), data)


def choose_network(recipe: Recipe, listing: Listing | None, budget: Budget) -> Choice:
    """Choose by the images, the device and the budget, and download the weights if needed."""
    images = survey(recipe.dataset, listing)
    images = replace(images, side=min(images.side, recipe.size or images.side))
    if images.side < MIN_SIDE:
        return from_scratch(recipe, "the images are too small for a pretrained one")
    too_short = "the budget is too short for a pretrained one"
    if budget.left < MIN_SECONDS:
        return from_scratch(recipe, too_short)
    has_gpu = pick_device(recipe.device).type == "cuda"
    for network in [BASE, SMALL] if has_gpu and budget.left >= BASE_SECONDS else [SMALL]:
        try:
            size = None if local_weights(network) else download_size(network)
            sides = usual_sides(network, images)
            if recipe.size:
                sides = [side for side in sides if side >= recipe.size] or [recipe.size]
            chosen = recipe.model_copy(update={"pretrained": network})
            pace = measure_pace(chosen, images, sides, _classifies(listing))
            if _is_affordable(pace, budget):
                if size is not None:
                    _say_download(network, size)
                    download_weights(network, DOWNLOAD_SHARE * budget.left)
                break
            reason = f"{too_short} on so many images"
        except WeightsUnavailable as error:
            say(f"note: cannot get the pretrained network {network}: {error}")
            reason = "no pretrained one could be downloaded"
    else:
        return from_scratch(recipe, reason)

    try:
        chosen, data, pace = _decode(chosen, listing, images, pace, budget)
    except DecodingTooSlow:  # at the usual size they may be in the cache
        return from_scratch(recipe, "decoding the images for a pretrained one would take too long")
    if not _is_affordable(pace, budget):
        return from_scratch(chosen, f"{too_short} on so many images", data)
    if budget.left < MIN_SECONDS_TO_COMPETE:
        return Choice(f"{_describe(network)} --pretrained none declines it.", chosen, data, pace)
    arguments = chosen, listing, pace, budget
    wins, pretrained, scratch = call_on_device(recipe.device, _compete, *arguments)
    if not wins:
        scores = f"{recipe.metric} was {scratch:.3g}, and a pretrained one's {pretrained:.3g}"
        return from_scratch(chosen, f"in a short trial its {scores}", data)
    scores = f"{recipe.metric} was {pretrained:.3g}, and {scratch:.3g} from scratch"
    line = f"{_describe(network)} In a short trial its {scores}. --pretrained none declines it."
    return Choice(line, chosen, data, pace)


def named_network(recipe: Recipe, listing: Listing | None, budget: Budget) -> Choice:
    """Take the network that the user has named, however long its download takes."""
    network = timm_name(str(recipe.pretrained))
    recipe = recipe.model_copy(update={"pretrained": network})
    images = survey(recipe.dataset, listing)
    sides = usual_sides(network, images)
    if has_fixed_size(network):
        if recipe.size not in (None, sides[0]):
            raise InputError(
                f"{network} takes only images of {sides[0]} pixels a side; leave out --size"
            )
        recipe = recipe.model_copy(update={"size": sides[0]})
    if not local_weights(network):
        with contextlib.suppress(WeightsUnavailable):  # timm may know another place, or says why
            _say_download(network, download_size(network))
        Pretrained((3, sides[-1], sides[-1]), 2, network).fetch_weights()
    sides = [recipe.size] if recipe.size else sides
    pace = measure_pace(recipe, images, sides, _classifies(listing))
    return Choice(_describe(network), *_decode(recipe, listing, images, pace, budget))


def _classifies(listing: Listing | None) -> bool:
    return not listing or bool(listing.classes)


def _is_affordable(pace: Pace, budget: Budget) -> bool:
    needed = next(side for count, side in NEEDED_SIDES.items() if pace.count < count)
    seconds = search_seconds(budget)
    return (pace.best_side(seconds) or 0) >= needed or pace.tunes_first(seconds)


def _licence(network: str) -> str:
    licence = published_settings(network).license
    return f"licence {licence}" if licence else "for its licence, see its page on Hugging Face"


def _describe(network: str) -> str:
    return f"Network: {network}, pretrained ({_licence(network)})."


def _say_download(network: str, size: int) -> None:
    say(
        f"Downloading {network} from Hugging Face, once: {size / 1e6:,.0f} MB, {_licence(network)}."
    )


def _decode(
    recipe: Recipe, listing: Listing | None, images: Survey, pace: Pace, budget: Budget
) -> tuple[Recipe, Data, Pace]:
    """Decode the images at the largest side that the network will see, or at their own if less."""
    if recipe.size is None and not images.is_small:
        side = pace.best_side(search_seconds(budget)) or pace.sides[0]
        size = max(1, min(side, images.side))
        recipe = recipe.model_copy(update={"size": size, "aspect": images.aspect})
    data = load_within(DECODING_SHARE * budget.left, recipe.dataset, recipe.image_size, listing)
    scored = len(data.validation) + len(data.test or ())
    return recipe, data, replace(pace, count=len(data.train), scored=scored)


def _compete(
    recipe: Recipe, listing: Listing | None, pace: Pace, budget: Budget
) -> tuple[bool, float, float]:
    """Run a short trial of each kind. Return whether the pretrained one wins, and both scores."""
    seconds = min(MAX_SHORT, max(MIN_SHORT, SHORT_SHARE * budget.left))
    data = load_within(math.inf, recipe.dataset, recipe.image_size, listing)  # from the cache
    probed = min(pace.count, max(SHORT_PROBED, min(5 * data.outputs, 5 * SHORT_PROBED)))
    sample = replace(pace, count=probed, scored=min(len(data.validation), SHORT_SCORED))
    side = sample.probe_side(2 * seconds) or pace.sides[0]
    side = min(side, pace.best_side(search_seconds(budget)) or side)

    def score(count: int, side: int, **settings: object) -> float:
        few = replace(
            data,
            train=_sample(data.train, count, side, recipe.seed),
            validation=_sample(data.validation, sample.scored, side, recipe.seed),
            test=None,
        )
        model, settled = ready_network(recipe.model_copy(update=settings | {"smoothing": 0}), few)
        return train(model, few, settled, report=lambda _: None)[0][SCORE]

    pretrained = score(probed, side, epochs=0, resize=side, seconds=3 * sample.probing(side) + 1)
    count = min(pace.count, round(IMAGES_PER_SECOND * seconds))
    settings = {"pretrained": None, "epochs": 40, "lr": 0.08, "batch_size": 32}
    scratch = score(count, DEFAULT_SIDE, **settings, seconds=seconds)
    y_true = data.validation.targets.numpy().ravel()
    scores = pretrained, scratch, chance_score(recipe.metric, y_true)
    is_maximized = direction_of(recipe.metric) is Direction.MAXIMIZE  # then it is 1 at best
    errors = [1 - one if is_maximized else one for one in scores]
    is_favoured = pace.count < MANY_IMAGES or pace.tunes_amply(search_seconds(budget))
    wins = pretrained_wins(*errors, scored=sample.scored, is_favoured=is_favoured)
    return wins, pretrained, scratch


def pretrained_wins(
    pretrained: float, scratch: float, chance: float, *, scored: int, is_favoured: bool
) -> bool:
    """Judge the short trials by their errors on `scored` images, and that of a constant guess.

    A difference that may be noise goes to the pretrained network if it `is_favoured`, by few images
    or ample time to fine-tune. Otherwise one from scratch gains more from the search.
    """
    if math.isnan(scratch):
        return not math.isnan(pretrained)
    noise = 1.5 * math.sqrt(max(0, pretrained * chance) / scored)  # as for a share of mistakes
    return pretrained <= scratch + noise if is_favoured else pretrained < scratch - noise


def _sample(split: Split, count: int, side: int, seed: int) -> Split:
    """Return `count` random images, shrunk to the area of a square of `side` if they are larger."""
    order = torch.randperm(len(split), generator=torch.Generator().manual_seed(seed))[:count]
    scale = min(1, side / math.sqrt(math.prod(split.shape[1:])))
    shape = split.shape[0], *(max(1, round(scale * one)) for one in split.shape[1:])
    batches = replace(split, shape=shape).batches(64, order)
    pixels = torch.cat([inputs.mul(255).round().byte() for inputs, _ in batches])
    return Split(pixels, split.targets[order], shape)

"""What a network of each width needs to train well on some images, and how long that takes here."""

import contextlib
import statistics
from dataclasses import dataclass

from PIL import Image

from trialyard.core.text import duration
from trialyard.data import Data
from trialyard.data.cache import RESIDENT_BYTES
from trialyard.data.folder import DEFAULT_SIDE
from trialyard.data.image_files import UNREADABLE
from trialyard.training.images.recipe import Recipe
from trialyard.training.images.training import build_network, seconds_to_train
from trialyard.tune.budget import Budget

WIDTHS = (8, 16, 24, 32, 40, 48, 64, 80, 96, 128, 160)
IMAGES_PER_CHANNEL = 100  # fewer gain more from an ensemble than from a wider network
VIEWS = 4  # of each scored image; a prediction costs a third of a training step


def side_for(width: int) -> int:
    """Finer images pay only in a network that is wide enough to use them."""
    return 32 if width < 32 else 64 if width < 80 else 128


def can_be_finer(data: Data, side: int) -> bool:
    """Whether most files have `side` pixels that the default size lost, and memory holds them."""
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
    count: int  # of training images
    scored: int  # validation and test images
    batch_size: int
    widest: int  # that so many images can use
    latencies: dict[int, float]  # the seconds to train on one image, by the network's width

    def epochs(self, width: int) -> int:
        """With fewer, a narrower network does better in the same time. Few images need many."""
        return round(min(100, max(3, width / 3.5 * (55_000 / self.count) ** 0.5)))

    def scoring(self, width: int, views: int = VIEWS) -> float:
        return self.latencies[width] * self.scored * views / 3

    def seconds(self, width: int) -> float:
        return self.latencies[width] * self.epochs(width) * self.count + self.scoring(width)

    def widest_in(self, seconds: float) -> int:
        fitting = (width for width in self.latencies if self.seconds(width) <= seconds)
        return max(fitting, default=WIDTHS[0])


def measure(data: Data, recipe: Recipe, budget: Budget) -> Workload:
    """Time ever wider networks on the device, until the next could not get its epochs."""
    count, scored = len(data.train), len(data.validation) + len(data.test or ())
    widths = [width for width in WIDTHS if width <= max(32, count // IMAGES_PER_CHANNEL)]
    batch_size = min(128, max(16, 2 ** (count // 32).bit_length()))
    work = Workload(count, scored, batch_size, widths[-1], {})
    images = next(data.train.batches(batch_size))[0]
    for width in widths:
        sized = recipe.model_copy(update={"width": width, "side": side_for(width)})
        model = build_network(sized, data.shape, data.outputs)
        work.latencies[width] = seconds_to_train(model, images)
        scoring = work.scoring(width, views=1)
        if width == widths[0] and 1.5 * scoring > max(1, budget.left):
            cause = f"scoring {scored:,} images would take {duration(scoring)}"
            raise budget.too_small(cause, needed=12 * scoring)
        if 1.3 * work.seconds(width) > budget.left:
            break
    return work

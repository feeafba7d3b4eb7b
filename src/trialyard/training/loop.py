"""The one training loop. Its caller chooses the batches, the learning rates and the stepper."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from trialyard.data.augment import Augmentation
from trialyard.data.splits import Batch
from trialyard.training.steps import Stepper


class Loop:
    def __init__(self, stepper: Stepper, augmentation: Augmentation, seed: int) -> None:
        self.stepper, self.augmentation = stepper, augmentation
        self.generator = torch.Generator().manual_seed(seed)  # for the batches' order too
        self.step = 0

    def steps(
        self, batches: Iterable[Batch], schedule: Iterable[float]
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Train on each batch at the schedule's next learning rate, until either runs out.

        Yields each step's loss, outputs and targets. Reading them waits for the device.
        """
        device = self.stepper.device
        for lr, (inputs, targets) in zip(schedule, batches, strict=False):
            inputs, targets = inputs.to(device), targets.to(device)
            loss, outputs = self.stepper(self.augmentation(inputs, self.generator), targets, lr)
            self.step += 1
            yield loss, outputs, targets

"""The device of an evaluator's Trainer."""

from typing import Any

import pytorch_lightning as pl

from trialyard.training.device import pick_device, say_device, why_unusable


def fallback_options(options: dict[str, Any]) -> dict[str, Any]:
    """Lightning's `auto` takes a GPU that torch cannot use. These options pass over it."""
    # A strategy may fork, and the question starts CUDA.
    if options.get("accelerator", "auto") != "auto" or "strategy" in options or not why_unusable():
        return {}
    device = pick_device("auto")
    return {"accelerator": device.type} | ({"devices": [device.index]} if device.index else {})


class DeviceLine(pl.Callback):
    def __init__(self, asked: str) -> None:
        self.asked = asked

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.is_global_zero:
            say_device(trainer.strategy.root_device, self.asked)

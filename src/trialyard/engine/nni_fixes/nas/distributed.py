"""NNI's Lightning evaluators on several devices."""

import importlib
from types import ModuleType
from typing import Any

from trialyard.engine.nni_fixes.tools import Function, wrap


def evaluators_module(name: str) -> ModuleType:
    """By name, since nothing else that the patches load may bring torch."""
    return importlib.import_module(f"trialyard.evaluators.{name}")


def score_every_row(module: ModuleType) -> None:
    """Each process logs the mean of its own padded shard, and that of the first is reported."""

    @wrap(module.SupervisedLearningModule)
    def setup(original: Function, self: Any, stage: str) -> None:
        original(self, stage)
        if self.trainer.world_size > 1:
            evaluators_module("sharding").shard_loaders(self.trainer)

    @wrap(module.SupervisedLearningModule)
    def log(original: Function, self: Any, *args: Any, **options: Any) -> None:
        trainer = self._trainer
        is_shared = trainer and trainer.world_size > 1 and not trainer.training
        batch = getattr(trainer._results, "batch", None) if is_shared else None
        if batch is not None and not options.keys() & {"reduce_fx", "rank_zero_only"}:
            rows = options.get("batch_size") or module.pl.utilities.data.extract_batch_size(batch)
            options.update(
                sync_dist=True, batch_size=evaluators_module("sharding").row_weight(trainer, rows)
            )
        original(self, *args, **options)


def report_from_one_process(module: ModuleType) -> None:
    """What `ddp_fork` and `ddp_spawn` report stays in their workers if the engine is in this
    process, and is numbered from 0 again by each new set of workers.
    """

    @wrap(module.Lightning.__wrapped__)
    def evaluate(original: Function, self: Any, model: Any) -> Any:
        if self.trainer.strategy.launcher is None:
            return original(self, model)
        with evaluators_module("workers").results_relayed(self.trainer, self.module):
            return original(self, model)

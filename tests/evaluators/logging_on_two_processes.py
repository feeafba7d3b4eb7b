"""`python logging_on_two_processes.py PACKAGE CASE...` trains a user's own modules under DDP.

Each case runs with `Report` and as in a sweep, and `log.jsonl` gets what both were told.
"""

import importlib
import os
import runpy
import sys
import threading
from pathlib import Path

import torch
import torchmetrics
from nni.runtime import trial_command_channel as channels
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from trialyard.core.errors import InputError
from trialyard.engine.backends.warm.channel import Channel
from trialyard.evaluators import Report
from trialyard.sweep.hooks.trackers import CHANNEL_VARIABLE

common = runpy.run_path(str(Path(__file__).with_name("on_two_processes.py")))
pl = importlib.import_module(sys.argv[1])
log = common["log"]


class ByBatch(pl.LightningModule):
    """Its rows are numbers, and its metrics are their statistics."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.BatchNorm1d(1)  # DDP exchanges its buffers
        self.total = torchmetrics.SumMetric()

    def training_step(self, batch):
        self.log("train_mean", batch.mean(), on_step=False, on_epoch=True)
        return self.layer(batch[:, None]).sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("mean", batch.mean())
        self.log("synced_mean", batch.mean(), sync_dist=True)
        self.log("sum", batch.sum(), reduce_fx="sum")
        self.log("synced_sum", batch.sum(), reduce_fx="sum", sync_dist=True)
        self.log("max", batch.max(), reduce_fx="max")
        if not dataloader_idx:
            self.total(batch)
            self.log("total", self.total)

    def test_step(self, batch):
        self.log("test_mean", batch.mean())

    def on_train_end(self):
        if self.trainer.is_global_zero:
            log(own_sum=float(self.trainer.callback_metrics.get("synced_sum", 0)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


class AtTheEnd(ByBatch):
    def on_validation_epoch_start(self):
        self.batches = []

    def validation_step(self, batch):
        self.batches.append(batch)

    def rows(self):
        return torch.cat(self.batches)

    def on_validation_epoch_end(self):
        self.log("std", self.rows().std(), sync_dist=True)


class Gathering(AtTheEnd):
    def rows(self):
        return self.all_gather(super().rows())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(squares(7)[torch.distributed.get_rank() :: 2])


class OwnSampler(DistributedSampler):
    pass


def squares(count):
    return torch.arange(count).square().float()


def loader(count, sampler=None):
    rows = squares(count)
    return DataLoader(rows, 2, sampler=sampler and sampler(rows, num_replicas=2, rank=0))


CASES = {  # the module, its validation data, the metric to report, and the Trainer's options
    "even": (ByBatch, loader(10), "mean", {}),
    "odd": (ByBatch, loader(9), "mean", {}),
    "two_loaders": (ByBatch, [loader(10), loader(9)], "mean/dataloader_idx_1", {}),
    "stream": (ByBatch, DataLoader(Stream(), 2), "mean", {}),
    "own_sampler": (ByBatch, loader(9, OwnSampler), "mean", {}),
    "end_even": (AtTheEnd, loader(10), "std", {}),
    "end_odd": (AtTheEnd, loader(9), "std", {}),
    "end_unforeseen": (AtTheEnd, loader(10), "std", {"num_sanity_val_steps": 0}),
    "gathered_even": (Gathering, loader(10), "std", {}),
    "gathered_odd": (Gathering, loader(9), "std", {}),
}


class Noting(Report):
    """A worker's error would end the other one before it has told the sweep."""

    def on_validation_end(self, trainer, module):
        try:
            super().on_validation_end(trainer, module)
        except InputError as error:
            log(error=str(error))
            self._result = {"default": 0}


if __name__ == "__main__":
    common["keep_to_loopback"]()
    channels.set_default_trial_command_channel(common["Channel"]())
    sweep = Channel(None, lambda message: log(message=message))
    threading.Thread(target=sweep.serve_forever, daemon=True).start()
    os.environ[CHANNEL_VARIABLE] = sweep.url
    ByBatch().configure_optimizers()  # else each fork would import what an optimiser needs
    for os.environ["CASE"] in sys.argv[2:]:
        kind, validation, metric, options = CASES[os.environ["CASE"]]
        options |= {"accelerator": "cpu", "devices": 2, "strategy": "ddp_fork", "max_epochs": 2}
        trainer = pl.Trainer(callbacks=[Noting(metric)], **options, **common["QUIET"])
        trainer.fit(module := kind(), loader(8), validation)
        if os.environ["CASE"] == "odd":
            trainer.test(module, loader(5), verbose=False)

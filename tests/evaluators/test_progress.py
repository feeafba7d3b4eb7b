"""The share of its own length that a training reports with each result."""

import nni
import pytest
import pytorch_lightning as pl
import torch
from nni.nas.evaluator import pytorch as stock
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from trialyard.data import load
from trialyard.evaluators import Classification, Report
from trialyard.training import Settings, fit

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
ROWS = TensorDataset(torch.eye(8), torch.arange(8) % 2)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class StopAfterTwoEpochs(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = trainer.current_epoch == 1


@pytest.mark.parametrize(
    ("rows", "options", "shares"),
    [
        (ROWS, {"max_epochs": 2}, [0.5, 1]),
        (ROWS, {"max_epochs": 2, "val_check_interval": 0.5}, [0.25, 0.5, 0.75, 1]),
        (ROWS, {"max_steps": 10}, [0.4, 0.8, 1]),
        (ROWS, {"max_steps": 10, "max_epochs": 2}, [0.5, 1]),
        (ROWS, {"max_steps": 4, "accumulate_grad_batches": 2}, [0.5, 1]),
        (ROWS, {"max_epochs": 8}, [0.125, 0.25]),
        (ROWS, {}, [None, None]),
        (ROWS, {"max_epochs": -1}, [None, None]),
        (ROWS, {"max_epochs": 2, "max_time": {"hours": 1}}, [None, None]),
        (Stream(), {"max_epochs": 2}, [0.5, 1]),
        (Stream(), {"max_epochs": 1, "val_check_interval": 2}, [None, 1]),
    ],
)
def test_an_evaluator(reports, rows, options, shares):
    stop = [] if "max_steps" in options else [StopAfterTwoEpochs()]
    data = {"train_dataloaders": rows, "val_dataloaders": ROWS, "batch_size": 2}
    Classification(**data, callbacks=stop, **options).fit(nn.Linear(8, 2))
    assert reports.progress == shares


def test_nnis_own_evaluator_and_report(reports):
    loader = DataLoader(ROWS, 2)
    options = {"max_epochs": 2, "callbacks": [Report("val_loss")], **QUIET}
    stock.Classification(train_dataloaders=loader, val_dataloaders=loader, **options).fit(
        nn.Linear(8, 2)
    )
    assert reports.progress == [0.5, 0.5, 1, 1]


def test_the_loop_counts_whichever_limit_comes_first(reports):
    settings = Settings(epochs=9, max_steps=10, batch_size=100, device="cpu")
    for epoch in fit(nn.Linear(10, 1), load("diabetes"), settings):
        nni.report_intermediate_result(epoch.metrics)
    assert reports.progress == [0.4, 0.8, 1]

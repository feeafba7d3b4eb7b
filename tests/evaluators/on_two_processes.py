"""`python on_two_processes.py STRATEGY CASE...` runs evaluators under DDP, with gloo on the CPU.

Each process appends what it reports, and what it finds, to `log.jsonl`.
"""

import json
import os
import socket
import sys

import nni
import pytorch_lightning as pl
import torch
from nni.nas.evaluator import pytorch as stock
from nni.runtime import trial_command_channel as channels
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from trialyard.core.process import current_progress
from trialyard.evaluators import Classification, Regression, Report
from trialyard.evaluators.loaders import Batches

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def _store_on_loopback(**options):
    """Torch's own listens on every address."""
    if options["is_master"]:
        options["master_listen_fd"] = socket.create_server(("127.0.0.1", options["port"])).detach()
    return torch.distributed.TCPStore(**options)


def keep_to_loopback():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sys.modules["torch.distributed.rendezvous"].TCPStore = _store_on_loopback


def labelled(rows):
    """`fixed(2)` gets the even rows right, which are all of the first process's."""
    inputs = torch.stack([torch.arange(rows) / rows + 1, torch.zeros(rows)], 1)
    return TensorDataset(inputs, torch.arange(rows) % 2)


def measured(rows):
    return TensorDataset(labelled(rows).tensors[0], torch.arange(rows) % 2 + torch.arange(rows) / 9)


def fixed(outputs, inputs=2):
    """Trained at a rate of 0, so its true scores are known."""
    model = nn.Linear(inputs, outputs, bias=False)
    nn.init.eye_(model.weight)
    return model


def log(**entry):
    with open("log.jsonl", "a") as file:
        file.write(json.dumps({"case": os.environ["CASE"], **entry}) + "\n")


class Channel(channels.TrialCommandChannel):
    def receive_parameter(self):
        return {"parameter_id": 0, "parameters": {}}

    def send_metric(self, type, parameter_id, trial_job_id, sequence, value):
        log(**{type: value, "sequence": sequence})
        if type == "PERIODICAL":
            log(progress=current_progress())


class Rows(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(measured(8), 4)

    def val_dataloader(self):
        return [DataLoader(measured(rows), 16) for rows in (101, 3)]


class CountRows(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        log(trained=batch[0].flatten(1).sum(1).tolist())

    def on_validation_batch_start(self, trainer, module, batch, index):
        log(validated=len(batch[1]))


class Own(stock.LightningModule):
    def training_step(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("acc", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def classification(options):
    shuffled = DataLoader(labelled(101), 16, sampler=SubsetRandomSampler(range(101)))
    uneven = DataLoader(labelled(101), 50)  # two batches for one process, and one for the other
    evaluator = Classification(
        train_dataloaders=labelled(8),
        val_dataloaders=[labelled(101), labelled(1), uneven, shuffled],
        test_dataloaders=labelled(7),
        **{**options, "batch_size": 16, "learning_rate": 0, "max_epochs": 2},
    )
    result = evaluator.fit(fixed(2))
    kept = evaluator.module.outputs_and_targets()
    log(kept={split: len(targets) for split, (_, targets) in kept.items()})
    return result


def regression(options):
    """It ends between two validations."""
    options |= {"max_epochs": 3, "check_val_every_n_epoch": 2}
    return Regression(datamodule=Rows(), learning_rate=0, **options).fit(fixed(1))


def best_weights(options):
    """It trains on one class alone, so the validation loss rises."""
    inputs = labelled(101).tensors[0]
    evaluator = Classification(
        train_dataloaders=TensorDataset(inputs, torch.ones(101).long()),
        val_dataloaders=labelled(101),
        metric="roc-auc",
        learning_rate=1.0,
        optimizer=torch.optim.SGD,
        callbacks=[pl.callbacks.EarlyStopping("val_loss")],
        **{**options, "max_epochs": 3},
    )
    result = evaluator.fit(model := fixed(2))
    log(outputs=model(inputs).tolist())
    return result


def batches(options):
    evaluator = Regression(
        train_dataloaders=Batches("diabetes", "train", 32, shuffle=True),
        val_dataloaders=Batches("diabetes", "validation", 32),
        **{**options, "learning_rate": 0, "callbacks": [CountRows()], "num_sanity_val_steps": 0},
    )
    torch.seed()
    return evaluator.fit(fixed(1, inputs=10))


def _stock(kind, data, options):
    loaders = {"train_dataloaders": data(8), "val_dataloaders": data(101)}
    loaders = {name: stock.DataLoader(rows, batch_size=16) for name, rows in loaders.items()}
    return kind(learning_rate=0, **loaders, **options)


def stock_classification(options):
    _stock(stock.Classification, labelled, options).evaluate(fixed(2))


def stock_regression(options):
    _stock(stock.Regression, measured, options | {"check_val_every_n_epoch": 2}).evaluate(fixed(1))


def stock_best_weights(options):
    """Each epoch takes it further from the validation's targets."""
    inputs = measured(101).tensors[0]
    train = stock.DataLoader(TensorDataset(inputs, torch.full((101,), -50.0)), batch_size=16)
    stock.Regression(
        train_dataloaders=train,
        val_dataloaders=stock.DataLoader(measured(101), batch_size=16),
        learning_rate=0.1,
        callbacks=[pl.callbacks.EarlyStopping("val_loss")],
        **options | {"max_epochs": 3},
    ).evaluate(model := fixed(1))
    log(error=nn.functional.mse_loss(model(inputs)[:, 0], measured(101).tensors[1]).item())


def report(options):
    module, loader = Own(), DataLoader(labelled(100), 16)
    module.set_model(fixed(2))
    trainer = pl.Trainer(callbacks=[Report("acc")], **options)
    trainer.fit(module, loader, loader)
    trainer.validate(module, loader, verbose=False)


def lone_validation(options):
    trainer = stock.Trainer(callbacks=[Report("acc")], **options)
    loader = stock.DataLoader(labelled(100), batch_size=16)
    stock.Lightning(Own(), trainer, val_dataloaders=loader).evaluate(fixed(2))


if __name__ in ("__main__", "__mp_main__"):
    keep_to_loopback()
    channels.set_default_trial_command_channel(Channel())
if __name__ == "__main__":
    torch.optim.SGD(fixed(1).parameters())  # else each fork would import what an optimiser needs
    for os.environ["CASE"] in sys.argv[2:]:
        nni.trial.overwrite_intermediate_seq(0)
        devices = {"accelerator": "cpu", "devices": 2, "strategy": sys.argv[1]}
        result = globals()[os.environ["CASE"]]({"max_epochs": 1, **devices, **QUIET})
        if result:
            log(returned=result)
    if torch.distributed.is_initialized():  # gloo's threads can abort a Python that is exiting
        torch.distributed.destroy_process_group()

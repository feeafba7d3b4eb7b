"""Relays results from the worker processes of `ddp_fork` and `ddp_spawn` to their parent.

Under those strategies copies of the evaluator train, and the original only waits. It alone reports.
An object's `kept_from_workers` names the attributes that come back as well.
"""

import multiprocessing
import pickle
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import nni
import pytorch_lightning as pl
from nni.runtime.trial_command_channel import TrialCommandChannel, set_default_trial_command_channel
from pytorch_lightning.utilities import move_data_to_device

from trialyard.core.process import current_progress, set_progress


@contextmanager
def results_relayed(trainer: Any, module: pl.LightningModule) -> Iterator[None]:
    """Within this context, report in this process what the Trainer's workers report."""
    if not hasattr(trainer.strategy.launcher, "get_extra_results"):  # it starts no copies
        yield
        return
    relay = _Relay([module, *trainer.callbacks])
    trainer.callbacks.append(relay)
    with ThreadPoolExecutor(1) as pool:
        listener = pool.submit(relay.listen)
        try:
            yield
        finally:
            relay.send("END", None)
            trainer.callbacks.remove(relay)
    listener.result()


class _Relay(pl.Callback, TrialCommandChannel):
    """Stands in for NNI's trial channel in a worker, and passes each report to the parent."""

    def __init__(self, owners: list[Any]) -> None:
        self.owners = owners
        self.parameters = nni.get_current_parameter()
        self.queue = multiprocessing.get_context("spawn").SimpleQueue()

    def send(self, kind: str, value: Any) -> None:
        # As bytes, since the queue would put tensors in memory that ends with the worker.
        self.queue.put(pickle.dumps((kind, move_data_to_device(value, "cpu"))))

    def setup(self, trainer: Any, module: pl.LightningModule, stage: str) -> None:
        set_default_trial_command_channel(self)

    def receive_parameter(self) -> Any:
        return {"parameter_id": None, "parameters": self.parameters}

    def send_metric(self, type: str, value: Any, **_: Any) -> None:
        self.send("PROGRESS", current_progress())
        self.send(type, value)

    def teardown(self, trainer: Any, module: pl.LightningModule, stage: str) -> None:
        if trainer.local_rank == 0:
            states = [
                {name: getattr(owner, name) for name in getattr(owner, "kept_from_workers", ())}
                for owner in self.owners
            ]
            self.send("STATE", states)

    def listen(self) -> None:
        failure = None
        while (message := pickle.loads(self.queue.get()))[0] != "END":
            try:
                self._take(*message)
            except Exception as error:  # read on, or a worker would wait on the full queue
                failure = failure or error
        if failure:
            raise failure

    def _take(self, kind: str, value: Any) -> None:
        if kind == "STATE":
            for owner, state in zip(self.owners, value, strict=True):
                vars(owner).update(state)
        elif kind == "PROGRESS":
            set_progress(value)
        elif kind == "FINAL":
            nni.report_final_result(value)
        else:
            nni.report_intermediate_result(value)

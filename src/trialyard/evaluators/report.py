"""The Lightning callbacks that keep the best weights, and that report a metric to NNI."""

import atexit
import copy
import math
import multiprocessing
import pickle
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, ClassVar

import nni
import pytorch_lightning as pl
from nni.runtime.trial_command_channel import TrialCommandChannel, set_default_trial_command_channel
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor

from trialyard.core.errors import InputError, suggest
from trialyard.core.objective import SCORE
from trialyard.core.process import current_progress, set_progress
from trialyard.evaluators.ranks import AllRows
from trialyard.evaluators.trainer_state import (
    by_name,
    has_fitted_in_workers,
    numbers_logged,
    share_done,
)

# With these, the weights that a validation scored are no longer in the model when it ends.
AVERAGING = {"StochasticWeightAveraging", "WeightAveraging"}


class KeepsBest(pl.Callback):
    """Keeps the best weights, by the metric that ModelCheckpoint or EarlyStopping monitors."""

    kept_from_workers: ClassVar[tuple[str, ...]] = ("_best", "_is_latest")
    _best: dict[str, Any] | None = None  # its `monitor`, `loss`, `result` and `weights`
    _is_latest = False  # the model still has those weights

    def forget_best(self) -> None:
        self._best, self._is_latest = None, False

    def consider(
        self, trainer: pl.Trainer, logged: dict[str, float], result: dict[str, float]
    ) -> None:
        """Keep the weights if the validation that has just given `result` is the best so far."""
        if not (watcher := _monitoring_callback(trainer, logged)):
            return
        sign = 1 if watcher.mode == "min" else -1
        loss = trainer.strategy.broadcast(sign * logged[watcher.monitor])
        best = self._best if self._best and self._best["monitor"] == watcher.monitor else None
        if loss < (best["loss"] if best else math.inf):
            weights = _copy_to_cpu(trainer.lightning_module.state_dict())
            self._best = {"monitor": watcher.monitor, "loss": loss, "result": result}
            self._best["weights"], self._is_latest = weights, True

    def restore_best(self, module: pl.LightningModule) -> dict[str, float] | None:
        """Put the best weights back if training went on after them, and return their result."""
        if not self._best or self._is_latest:
            return None
        module.load_state_dict(self._best["weights"])
        self._is_latest = True
        return self._best["result"]

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._is_latest = False

    def on_save_checkpoint(self, trainer: pl.Trainer, module: Any, checkpoint: Any) -> None:
        if self._best:  # a file of the best weights does not hold them twice
            best = self._best | ({"weights": None} if self._is_latest else {})
            checkpoint.setdefault("trialyard_best", {})[self.state_key] = best

    def on_load_checkpoint(self, trainer: pl.Trainer, module: Any, checkpoint: Any) -> None:
        best = checkpoint.get("trialyard_best", {}).get(self.state_key)
        if best and any(one.monitor == best["monitor"] for one in _monitoring_callbacks(trainer)):
            self._is_latest = best["weights"] is None
            self._best = best | {
                "weights": _copy_to_cpu(best["weights"] or checkpoint["state_dict"])
            }


class RestoresBest(KeepsBest):
    """Ends a fit of NNI's own Classification or Regression with the best weights."""

    def on_validation_end(self, trainer: pl.Trainer, module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.consider(trainer, numbers_logged(trainer), module._get_result_for_report())

    def on_fit_end(self, trainer: pl.Trainer, module: Any) -> None:
        module._best_result = self.restore_best(module)


def _monitoring_callbacks(trainer: Any) -> list[Any]:
    kinds = {kind.__name__ for callback in trainer.callbacks for kind in type(callback).__mro__}
    callbacks = *trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks
    return [] if kinds & AVERAGING else [one for one in callbacks if getattr(one, "monitor", None)]


def _monitoring_callback(trainer: Any, logged: dict[str, float]) -> Any:
    """Return the first callback that monitors a metric of this validation."""
    validated = {
        name for name, (_, item) in by_name(trainer._results).items() if not item.has_reset
    }
    return next(
        (one for one in _monitoring_callbacks(trainer) if one.monitor in validated & set(logged)),
        None,
    )


def _copy_to_cpu(weights: dict[str, Any]) -> dict[str, Any]:
    copies = copy.copy(weights)  # with the versions of its layers, which loading reads
    for name, one in weights.items():
        copies[name] = one.to("cpu", copy=True) if isinstance(one, Tensor) else copy.deepcopy(one)
    return copies


def is_one_shot(module: pl.LightningModule) -> bool:
    """Return whether a one-shot strategy has wrapped the module, to train a supernet."""
    return hasattr(module, "training_module")


class Report(KeepsBest):
    """A Lightning callback that reports a logged metric to NNI.

    It reports after each validation, and once more as the final result. If ModelCheckpoint or
    EarlyStopping monitors a validation metric, the final result is that of the best validation,
    whose weights the module gets back. On several devices, one process reports the metric of all
    rows.

    Parameters
    ----------
    metric : str
        The name under which validation logs the score.
    *others : str
        Other logged metrics to report beside it.
    optimize_mode : {"maximize", "minimize"}, optional
        The direction of the score. An architecture search needs it.

    Raises
    ------
    InputError
        During training, if there is no validation, if it does not log `metric`, or if several
        devices log it in a way that cannot be combined. It is a ValueError.

    Examples
    --------
    >>> import pytorch_lightning as pl
    >>> from trialyard.evaluators import Report
    >>> trainer = pl.Trainer(max_epochs=2, callbacks=[Report("val_loss", "val_acc")])
    >>> trainer.fit(module, train_loader, val_loader)  # doctest: +SKIP
    """

    kept_from_workers = ("_result", "_finished", "_lone_result")

    def __init__(self, metric: str, *others: str, optimize_mode: str | None = None) -> None:
        self.metric, self.others, self.optimize_mode = metric, others, optimize_mode
        self._result: dict[str, float] | None = None
        self._finished = False
        self._lone_result: dict[str, float] | None = None  # of a `validate` with no `fit` so far

    def setup(self, trainer: pl.Trainer, module: pl.LightningModule, stage: str) -> None:
        if trainer.world_size > 1:
            AllRows.of(trainer)
        if stage == "fit":
            self._finished, self._lone_result = False, None
            self.forget_best()
        elif has_fitted_in_workers(trainer):
            self._finished = True

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if not trainer.enable_validation and not is_one_shot(module):
            raise InputError(f"there is no validation data, so {self.metric} cannot be reported")

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if is_one_shot(module) or self._finished:
            return
        logged = self._logged(trainer)
        result = self._result_in(logged)  # in the sanity check too, to find a misspelt name early
        if trainer.sanity_checking:
            return
        if trainer.is_global_zero:
            set_progress(share_done(trainer))
            nni.report_intermediate_result(result)
        if trainer.state.fn == "fit":
            self._result = result
            self.consider(trainer, logged, result)
        elif trainer.is_global_zero:  # only the first final result counts, and a fit may follow
            self._lone_result = result
            atexit.register(self._report_lone_validation)

    def on_fit_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if is_one_shot(module):
            return
        if self._result is None:
            raise InputError(f"training ended before any validation, so {self.metric} is unknown")
        self._result, self._finished = self.restore_best(module) or self._result, True
        if trainer.is_global_zero:
            nni.report_final_result(self._result)

    def state_dict(self) -> dict[str, Any]:
        return {"result": self._result}  # a run resumed after its last epoch validates no more

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._result = state["result"]

    def _logged(self, trainer: pl.Trainer) -> dict[str, float]:
        if trainer.world_size == 1:
            return numbers_logged(trainer)
        logged, refused = AllRows.of(trainer).read(trainer)
        for name in (self.metric, *self.others):
            if name in refused and not trainer.sanity_checking:
                raise InputError(refused[name])
        return dict.fromkeys(refused, math.nan) | logged

    def _result_in(self, logged: dict[str, float]) -> dict[str, float]:
        if self.metric not in logged:
            hint = suggest(self.metric, logged) if logged else "call self.log in validation_step"
            raise InputError(f"validation logs no metric {self.metric!r}; {hint}")
        shown = {name: logged[name] for name in (self.metric, *self.others) if name in logged}
        return {SCORE: shown[self.metric], **shown}

    def _report_lone_validation(self) -> None:
        """Report a `validate` as final, once it is clear that no fit follows."""
        result, self._lone_result = self._lone_result, None
        if result is not None:
            nni.report_final_result(result)


# Relays results from the worker processes of `ddp_fork` and `ddp_spawn` to their parent. Under
# those strategies copies of the evaluator train, and the original only waits. It alone reports. An
# object's `kept_from_workers` names the attributes that come back as well.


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

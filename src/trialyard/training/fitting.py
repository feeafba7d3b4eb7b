"""`fit`: resume, then train, save and yield epoch by epoch."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from trialyard.core.objective import SCORE
from trialyard.core.process import set_progress
from trialyard.core.text import say
from trialyard.data.splits import Data
from trialyard.models.bundles.networks.metadata import ModelInfo, attach_info
from trialyard.models.bundles.networks.saving import autosave
from trialyard.models.bundles.networks.scoring import epoch_scores, top_k
from trialyard.training.checkpoints import Checkpoints, say_resuming
from trialyard.training.device import say_device
from trialyard.training.run import Run, StepCallback
from trialyard.training.settings import Settings


@dataclass(frozen=True)
class Epoch:
    """`metrics["default"]` is the validation accuracy, or for a numeric target the squared error.

    In a diverged run every metric is NaN.
    """

    number: int
    metrics: dict[str, float]
    _run: Run = field(repr=False, compare=False)

    def final(self) -> dict[str, float]:
        """The metrics, with the test scores of the model as it is now. Call it after the loop.

        In a search it also keeps that model, for `trialyard export`.
        """
        run = self._run
        if run.diverged:
            return dict(self.metrics)
        scores, predictions = {}, {}
        if run.data.test is not None:
            pair = run.predict(run.data.test)
            scores = epoch_scores(*pair)
            if run.settings.precision == "fp32":  # as a bundle predicts
                predictions["test"] = pair
        autosave(run.model, predictions)
        return self.metrics | {f"test_{name}": value for name, value in scores.items()}


def fit(
    model: nn.Module,
    data: Data,
    settings: Settings,
    *,
    checkpoints: str | Path | None = None,
    tensorboard: str | Path | None = None,
) -> Iterator[Epoch]:
    """Train `model` in place, and yield each epoch once it is saved.

    `settings.output` keeps every epoch's checkpoint; failing that, `checkpoints` keeps the latest.
    A run that resumes from either first yields the saved epochs again, as they were.
    """
    run = Run(model, data, settings)
    used = settings.model_dump(mode="json") | {"dataset": data.name}
    attach_info(model, ModelInfo(data=data, settings=used))
    store = None
    if folder := settings.output or checkpoints:
        store = Checkpoints(Path(folder).expanduser(), keep_all=settings.output is not None)
        _resume(run, store)
    say_device(run.device, settings.device)
    for number, metrics in enumerate(run.history, start=1):
        set_progress(run.share_after(number))
        yield Epoch(number, dict(metrics), run)

    with contextlib.ExitStack() as cleanup:
        callbacks: list[StepCallback] = []
        if settings.log_every:
            callbacks.append(StepLog(settings.log_every, run.step))
        logger = None
        if tensorboard and not run.finished:
            from trialyard.training.tensorboard import TensorBoardLogger  # slow to import

            logger = cleanup.enter_context(
                contextlib.closing(TensorBoardLogger(Path(tensorboard), run))
            )
            callbacks.append(logger.add_step)
            say(f"writing TensorBoard events to {tensorboard}")

        while not run.finished:
            started = time.perf_counter()
            metrics = run.run_epoch(callbacks)
            if run.diverged:
                say(f"diverged by step {run.step}: the loss exploded; try a lower lr")
            else:
                say_epoch(len(run.history), settings.epochs, metrics, time.perf_counter() - started)
            if logger:
                logger.add_epoch()
            if store and not run.diverged:
                if run.cut_short:
                    say("max_steps ended this epoch early, so it has no checkpoint")
                else:
                    store.save(run.checkpoint())
            set_progress(run.share_after(len(run.history)))
            yield Epoch(len(run.history), dict(metrics), run)


def _resume(run: Run, store: Checkpoints) -> None:
    if not (found := store.latest(run.settings.epochs)):
        say(f"starting anew: no checkpoint in {store.folder}")
        return
    path, checkpoint = found
    run.restore(checkpoint, path)
    store.restore_best(run.history)
    now = run.settings.model_dump(mode="json", exclude={"output"})
    say_resuming(path, checkpoint["settings"], now)


# JOINED: Lines of progress, on stderr.


def say_epoch(number: int, epochs: int, metrics: dict[str, float], seconds: float) -> None:
    scores = "  ".join(f"{key} {value:.4f}" for key, value in metrics.items() if key != SCORE)
    say(f"epoch {number}/{epochs}  {scores}  {seconds:.1f} s")


class StepLog:
    """Prints the scores of every `every`th batch, and the speed since the last line."""

    def __init__(self, every: int, step: int) -> None:
        self.every, self.last_step, self.last_time = every, step, time.perf_counter()

    def __call__(self, step: int, loss: Tensor, outputs: Tensor, targets: Tensor) -> None:
        if step % self.every:
            return
        line = f"step {step}  loss {loss.item():.4f}"
        if not targets.is_floating_point():
            for k in (1, 5):
                line += f"  top-{k} {top_k(outputs, targets, k):.3f}"
        now = time.perf_counter()
        say(f"{line}  {(step - self.last_step) / (now - self.last_time):.2f} steps/s")
        self.last_step, self.last_time = step, now

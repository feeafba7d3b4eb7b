"""`fit`, which resumes a run and then trains, saves and yields it epoch by epoch."""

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
from trialyard.training.curves import add_to_curves
from trialyard.training.device import say_device
from trialyard.training.run import Run, StepCallback
from trialyard.training.settings import Settings


@dataclass(frozen=True)
class Epoch:
    """A finished epoch, as `fit` yields it.

    Attributes
    ----------
    number : int
        The epoch's number, from 1.
    metrics : dict of str to float
        ``train_loss`` and ``val_loss``, and for classes ``val_accuracy`` and ``val_top5``.
        ``default`` is the score: the validation accuracy, or for a numeric target the mean squared
        error. In a diverged run every metric is NaN.

    Examples
    --------
    >>> for epoch in fit(model, data, settings):  # doctest: +SKIP
    ...     nni.report_intermediate_result(epoch.metrics)
    >>> nni.report_final_result(epoch.final())  # doctest: +SKIP
    """

    number: int
    metrics: dict[str, float]
    _run: Run = field(repr=False, compare=False)

    def final(self) -> dict[str, float]:
        """Score the model on the test split, and in a search save it for `trialyard export`.

        Call it once, after the loop. It takes the model as it is now.

        Returns
        -------
        dict of str to float
            `metrics`, with ``test_loss`` and for classes ``test_accuracy`` and ``test_top5``.
            Nothing is added if there is no test split or the run diverged.
        """
        run = self._run
        if run.diverged:
            return dict(self.metrics)
        scores, predictions = {}, {}
        if run.data.test is not None:
            predictions["test"] = run.predict(run.data.test)
            scores = epoch_scores(*predictions["test"])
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
    """Train a model in place, and yield each epoch once it is validated and saved.

    The loss is the cross-entropy for classes, and mean squared error for numbers. Between epochs
    a script may freeze, thaw or replace layers. Training ends early if the loss diverges.

    Parameters
    ----------
    model : torch.nn.Module
        The network. It is moved to the device of `settings`.
    data : Data
        A data set from `trialyard.data.load`.
    settings : Settings
        The optimiser, the number of epochs and so on. If ``settings.output`` is set, that folder
        keeps every epoch's checkpoint, and `checkpoints` is ignored.
    checkpoints : str or Path, optional
        A folder that keeps the latest epoch's checkpoint.
    tensorboard : str or Path, optional
        A folder for TensorBoard's full record: the graph, each step's loss, the weights and an
        embedding. Without it, a trial of a search writes only each epoch's metrics to TensorBoard.

    Yields
    ------
    Epoch
        A run that resumes from a checkpoint first yields the saved epochs again, as they were.

    Raises
    ------
    InputError
        If the device is not available, if a table is to be augmented, or if the checkpoint is from
        another architecture, optimiser or data set, or from a later epoch. It is a ValueError.
    TrialyardError
        If a checkpoint cannot be written. Earlier ones stay intact.

    Examples
    --------
    >>> from trialyard.data import load
    >>> from trialyard.models import build
    >>> from trialyard.training import Settings, fit
    >>> data = load("digits")
    >>> model = build("mlp", in_shape=data.shape, outputs=data.outputs, features=64)
    >>> for epoch in fit(model, data, Settings(optimizer="adam", lr=0.01, epochs=5)):
    ...     accuracy = epoch.metrics["val_accuracy"]
    >>> epoch.final()["test_accuracy"] > 0.85
    True
    """
    run = Run(model, data, settings)
    store = None
    if folder := settings.output or checkpoints:
        store = Checkpoints(Path(folder).expanduser(), keep_all=settings.output is not None)
        _resume(run, store)
    used = run.settings.model_dump(mode="json") | {"dataset": data.name}
    attach_info(model, ModelInfo(data=data, settings=used))
    say_device(run.device, settings.device, run.settings.precision)
    for number, metrics in enumerate(run.history, start=1):
        set_progress(run.progress_after(number))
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
            else:
                add_to_curves(len(run.history), metrics)
            if store and not run.diverged:
                if run.cut_short:
                    say("max_steps ended this epoch early, so it has no checkpoint")
                else:
                    store.save(run.checkpoint())
            set_progress(run.progress_after(len(run.history)))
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


def say_epoch(number: int, epochs: int, metrics: dict[str, float], seconds: float) -> None:
    """Print an epoch's line of progress on stderr."""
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

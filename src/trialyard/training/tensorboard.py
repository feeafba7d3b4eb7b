"""Writes a run to TensorBoard."""

import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from trialyard.core.metrics import accuracy
from trialyard.core.objective import SCORE
from trialyard.training.run import Run

GRID_IMAGES = 64
EMBEDDED_IMAGES = 500
THUMBNAIL_SIDE = 32
FLUSH_STEPS = 100  # reading a score waits for the GPU, so they are collected first


class TensorBoardLogger:
    """Writes a run's graph, scalars, weights, hyperparameters and embedding."""

    def __init__(self, folder: Path, run: Run) -> None:
        self.run = run
        self.pending: list[tuple[int, str, Tensor]] = []
        # A resumed run repeats the steps after its checkpoint; purge_step hides their first copy.
        self.writer = SummaryWriter(str(folder), purge_step=run.step + 1 if run.step else None)
        if not run.step:
            self._describe()

    def add_step(self, step: int, loss: Tensor, outputs: Tensor, targets: Tensor) -> None:
        self.pending.append((step, "step/loss", loss))
        if self.run.data.classes:
            right = accuracy(targets[:, None], outputs.topk(1).indices)
            self.pending.append((step, "step/accuracy", right))
        if step % FLUSH_STEPS == 0:
            self._write_pending()

    def add_epoch(self) -> None:
        """Add the epoch that just ended and, if it is the last, the embedding and the result."""
        run = self.run
        self._write_pending()
        for name, value in run.history[-1].items():
            if name != SCORE:
                self.writer.add_scalar(f"epoch/{name}", value, run.step)
        if not run.diverged:
            self._add_weights()
        if run.finished:
            self._add_hyperparameters()
            if run.data.classes and not run.diverged:
                self._add_embedding()
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()

    def _describe(self) -> None:
        inputs = self._validation_inputs(GRID_IMAGES)
        with warnings.catch_warnings(action="ignore"):  # the tracer's, about its own future
            self.writer.add_graph(self.run.model, inputs[:2])
        if inputs.dim() == 4:
            self.writer.add_images("inputs", inputs, 0)
        self._add_weights()

    def _add_hyperparameters(self) -> None:
        # The page shows only a few columns at first, so settings left at a default stay out.
        run = self.run
        shown = {"batch_size", "lr", "optimizer"} | run.settings.model_fields_set
        values = run.settings.model_dump(mode="json", include=shown, exclude_none=True)
        plain = {k: str(v) if isinstance(v, dict | list) else v for k, v in values.items()}
        result = {f"result/{k}": v for k, v in sorted(run.history[-1].items()) if "val_" in k}
        self.writer.add_hparams(plain, result, run_name=".", global_step=run.step)

    def _add_weights(self) -> None:
        for name, parameter in self.run.model.named_parameters():
            self.writer.add_histogram(f"weights/{name}", parameter, self.run.step)

    @torch.no_grad()
    def _add_embedding(self) -> None:
        """Add validation images, placed by the outputs and labelled with predictions."""
        run = self.run
        inputs = self._validation_inputs(EMBEDDED_IMAGES)
        run.model.eval()
        outputs = torch.cat([run.model(part) for part in inputs.split(run.settings.batch_size)])
        actual = run.validation.targets[self._sample(EMBEDDED_IMAGES)]
        pairs = torch.stack([outputs.argmax(1), actual], dim=1).tolist()
        thumbnails = None
        if inputs.dim() == 4:
            thumbnails = nn.functional.adaptive_avg_pool2d(inputs.cpu(), THUMBNAIL_SIDE)
        self.writer.add_embedding(
            outputs,
            metadata=[[run.data.classes[label] for label in pair] for pair in pairs],
            metadata_header=["predicted", "actual"],
            label_img=thumbnails,
            global_step=run.step,
            tag="outputs",
        )

    def _sample(self, count: int) -> Tensor:
        """Return evenly spread indices, since an image folder is sorted by class."""
        total = len(self.run.validation)
        return torch.arange(0, total, max(1, total // count))[:count]

    def _validation_inputs(self, count: int) -> Tensor:
        inputs, _ = next(self.run.validation.batches(count, self._sample(count)))
        return inputs.to(next(self.run.model.parameters()))

    def _write_pending(self) -> None:
        for step, tag, value in self.pending:
            self.writer.add_scalar(tag, value.item(), step)
        self.pending.clear()

"""Lines of progress, on stderr."""

import time

from torch import Tensor

from trialyard.core.objective import SCORE
from trialyard.core.text import say
from trialyard.models.bundles.networks.scoring import top_k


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

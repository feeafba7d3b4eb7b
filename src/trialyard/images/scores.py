"""The metrics that can steer a search on images."""

import math

from torch import Tensor
from torch.nn import functional


def scores_of(pair: tuple[Tensor, Tensor], metric: str) -> dict[str, float]:
    """`metric`, accuracy and loss, from logits and class numbers. All NaN if training diverged."""
    logits, actual = (one.cpu() for one in pair)
    predicted, classes = logits.argmax(1), logits.shape[1]
    right, members, chosen = (
        labels.bincount(minlength=classes).double()
        for labels in (actual[predicted == actual], actual, predicted)
    )
    loss = functional.cross_entropy(logits.double(), actual).item()
    known = {
        "accuracy": right.sum().item() / len(actual),
        "balanced-accuracy": (right / members).nanmean().item(),
        "f1": (2 * right / (members + chosen)).nanmean().item(),
        "log-loss": loss,
    }
    scores = {metric: known[metric], "accuracy": known["accuracy"], "loss": loss}
    return scores if math.isfinite(loss) else dict.fromkeys(scores, math.nan)

"""Turns off TF32, which keeps ten bits of a float32, while a network is scored."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Multiply and convolve in true float32, as a bundle does when it predicts."""
    backends: Any = torch.backends
    switches = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
    before = [switch.fp32_precision for switch in switches]
    # torch has two older switches as well. It raises on reading one that disagrees with the newer
    # ones, as when a script has set only those; so both kinds are set.
    matmul, cudnn = "highest", True
    with contextlib.suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        cudnn = backends.cudnn.allow_tf32

    def choose(matmul: str, cudnn: bool, precisions: list[str]) -> None:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = cudnn
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = precision

    choose("highest", False, ["ieee"] * len(switches))
    try:
        yield
    finally:
        choose(matmul, cudnn, before)

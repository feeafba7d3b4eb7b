"""One adapter for each tracking library, which passes the program's logged numbers to the sweep.

An adapter lets the library's own call run first, and never raises an error into it.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import http.client
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

CHANNEL_VARIABLE = "TRIALYARD_SWEEP_CHANNEL"  # the URL that takes the messages
NAMES_VARIABLE = "TRIALYARD_SWEEP_NAMES"  # a pattern that the names of the search's metrics match
TRACKED = "tracked"  # the type of a message with records
MAX_WAITING = 200  # records
MAX_TEXT_LENGTH = 60  # enough for a split, as in {"phase": "val"}, and a number with its unit


def wrap_tensorboard(module: ModuleType) -> None:
    """Follow the `SummaryWriter` of torch or tensorboardX. Each folder is a run of its own."""

    def log(writer: Any, values: Mapping[str, Any], step: Any) -> None:
        folder = os.path.abspath(getattr(writer, "logdir", None) or writer.log_dir)
        _outbox.add("TENSORBOARD", folder, values, step)

    def add_scalar(
        self: Any, tag: str, scalar_value: Any, global_step: Any = None, *_: Any, **__: Any
    ) -> None:
        log(self, {tag: scalar_value}, global_step)

    def add_scalars(
        self: Any, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, *_: Any, **__: Any
    ) -> None:
        log(self, {f"{main_tag}/{tag}": x for tag, x in tag_scalar_dict.items()}, global_step)

    follow(module, "SummaryWriter", add_scalar, add_scalars)


def wrap_wandb(wandb: Any) -> None:
    """Follow `wandb.log` and what is put in a run's summary, in any mode."""

    def log(self: Any, data: Mapping[str, Any], step: Any = None, *_: Any, **__: Any) -> None:
        _outbox.add("WANDB", self.id, data, step)

    def update(self: Any, d: Mapping[str, Any]) -> None:
        log(wandb.run, d)

    def __setitem__(self: Any, key: str, value: Any) -> None:
        log(wandb.run, {key: value})

    follow(sys.modules.get("wandb.sdk.wandb_run"), "Run", log)
    follow(sys.modules.get("wandb.sdk.wandb_summary"), "Summary", update)
    # A disabled run logs only to this dict.
    follow(sys.modules.get("wandb.sdk.lib.disabled"), "SummaryDisabled", update, __setitem__)


def wrap_mlflow(module: ModuleType) -> None:
    """Follow `MlflowClient`, through which `mlflow.log_metric` and autologging go."""

    def log_metric(
        self: Any,
        run_id: str,
        key: str,
        value: Any,
        timestamp: Any = None,
        step: Any = None,
        *_: Any,
        **__: Any,
    ) -> None:
        _outbox.add("MLFLOW", run_id, {key: value}, step)

    def log_batch(self: Any, run_id: str, metrics: Any = (), *_: Any, **__: Any) -> None:
        for step in sorted({metric.step for metric in metrics}):
            values = {metric.key: metric.value for metric in metrics if metric.step == step}
            _outbox.add("MLFLOW", run_id, values, step)

    follow(module, "MlflowClient", log_metric, log_batch)


def follow(module: ModuleType | None, class_name: str, *observers: Callable[..., None]) -> None:
    """Call each observer after the method of its name, if this version of the library has it."""
    owner = getattr(module, class_name, None)
    for observer in observers:
        if owner and hasattr(owner, observer.__name__):
            setattr(
                owner, observer.__name__, _observed(getattr(owner, observer.__name__), observer)
            )


def _observed(method: Callable[..., Any], observer: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def observed(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        with contextlib.suppress(Exception):
            observer(*args, **kwargs)
        return result

    return observed


def send(message: dict[str, Any]) -> None:
    """Send a message to the sweep, and wait for as long as the trial may be paused."""
    address, _, path = os.environ[CHANNEL_VARIABLE].partition("//")[2].partition("/")
    with contextlib.closing(http.client.HTTPConnection(address, timeout=None)) as connection:
        connection.request("PUT", f"/{path}", json.dumps(message).encode())
        connection.getresponse()


class _Outbox:
    """Sends a metric of the search at once. Any other waits, and only its latest value is sent.

    A script may log many numbers for each batch, and a message costs more than a small batch.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = threading.RLock()
        self._waiting: dict[tuple[Any, ...], dict[str, Any]] = {}

    def add(self, tracker: str, run: str, values: Mapping[str, Any], step: Any) -> None:
        pattern = os.environ.get(NAMES_VARIABLE)
        if not (pattern and (plain := dict(_plain_values(values)))):
            return
        is_wanted = any(re.fullmatch(pattern, name, re.IGNORECASE) for name in plain)
        record = {"tracker": tracker, "run": run, "rank": _rank()}
        key = (tracker, run, *plain)
        with self._lock:
            self._waiting.pop(key, None)  # so that the records stay in their order
            if is_wanted or len(self._waiting) < MAX_WAITING:
                self._waiting[key] = {**record, "step": _plain(step), "values": plain}
            if is_wanted:
                self.flush()

    def flush(self) -> None:
        with self._lock, contextlib.suppress(OSError, http.client.HTTPException):
            records, self._waiting = list(self._waiting.values()), {}
            if records:
                send({"type": TRACKED, "records": records})


def _rank() -> str:
    """Return this process's rank. One that `torch.multiprocessing` has spawned has no variable."""
    with contextlib.suppress(Exception):  # as without torch, or before and after its process group
        return str(sys.modules["torch.distributed"].get_rank())
    return os.environ.get("RANK", "0")


def _plain_values(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the numbers and the short texts, with nested ones under dotted names."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _plain_values(value, f"{prefix}{name}.")
        elif (plain := _plain(value)) is not None:
            yield f"{prefix}{name}", plain


def _plain(value: Any) -> float | str | None:
    with contextlib.suppress(Exception):  # as for an image, or a tensor with several numbers
        return float(value.item() if hasattr(value, "item") else value)
    return value if isinstance(value, str) and len(value) <= MAX_TEXT_LENGTH else None


_outbox = _Outbox()
atexit.register(_outbox.flush)
os.register_at_fork(after_in_child=_outbox.clear)

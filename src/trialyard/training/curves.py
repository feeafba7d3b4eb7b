"""Writes a trial's learning curves to where the web UI's TensorBoard button looks."""

import contextlib
import os
import time
from collections.abc import Mapping

from trialyard.core.objective import SCORE
from trialyard.trial import Trial

# TensorBoard follows only one file in a folder, and a script may write its own beside this one.
EVENTS = "curves/events.out.tfevents"


def add_to_curves(number: int, metrics: Mapping[str, float]) -> None:
    """Add the metrics of a trial's `number`th validation. Outside a search, do nothing.

    It appends one record. Unlike a SummaryWriter it starts no thread and keeps nothing open, so a
    trial can be forked, killed or resumed at any point.
    """
    if not os.environ.get("NNI_OUTPUT_DIR"):
        return
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    event = Event(wall_time=time.time(), step=number)
    for name, value in metrics.items():
        if name != SCORE:
            event.summary.value.add(tag=name, simple_value=value)
    path = Trial().tensorboard / EVENTS
    with contextlib.suppress(OSError):  # a picture of the reports must not cost a trial its score
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())

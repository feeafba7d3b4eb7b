"""What a model says about its inputs: on stderr, or to a caller that collects it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from trialyard.core.text import say

_collected: ContextVar[list[str] | None] = ContextVar("notes", default=None)


def note(text: str) -> None:
    if (notes := _collected.get()) is None:
        say(text)
    elif text not in notes:
        notes.append(text)


@contextlib.contextmanager
def collected_notes() -> Iterator[list[str]]:
    """Yield a list that gets this thread's notes, each once, in place of stderr."""
    notes: list[str] = []
    token = _collected.set(notes)
    try:
        yield notes
    finally:
        _collected.reset(token)

"""Receives requests' bodies, within limits on their time and on the memory that they all take."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.exceptions import HTTPException
from starlette.requests import Request

from trialyard.serving import limits


class Uploads:
    """For one event loop."""

    def __init__(self) -> None:
        self._buffered = 0

    @contextlib.asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytes]:
        """Yield the whole body, which counts as buffered until the block ends."""
        _check_size(int(request.headers.get("content-length", 0)))
        pieces, size = list[bytes](), 0
        try:
            async for piece in _in_time(request):
                pieces.append(piece)
                size += len(piece)
                self._buffered += len(piece)
                _check_size(size)  # a body may come in chunks, with no length ahead of it
                self._check_room(size)
            pieces[:] = [b"".join(pieces)]
            yield pieces[0]
        finally:
            pieces.clear()  # an error's traceback would keep them
            self._buffered -= size

    def _check_room(self, size: int) -> None:
        reserved = limits.RESERVED_BYTES if size > limits.SMALL_BYTES else 0
        if self._buffered > limits.MOST_BUFFERED_BYTES - reserved:
            held = f"the server holds {limits.MOST_BUFFERED_BYTES >> 20} MiB of requests at most"
            raise HTTPException(503, f"{held}; try again shortly", {"Retry-After": "5"})


def _check_size(size: int) -> None:
    if size > limits.MOST_BYTES:
        most = limits.MOST_BYTES >> 20
        raise HTTPException(413, f"a request may have {most} MiB; send it in parts")


async def _in_time(request: Request) -> AsyncIterator[bytes]:
    pieces, now = request.stream(), asyncio.get_running_loop().time
    deadline = now() + limits.UPLOAD_SECONDS
    while True:
        try:
            async with asyncio.timeout_at(min(deadline, now() + limits.STALL_SECONDS)):
                piece = await anext(pieces, None)
        except TimeoutError:
            problem = (
                f"a body must arrive within {limits.UPLOAD_SECONDS} s, "
                f"with no pause of {limits.STALL_SECONDS} s"
            )
            raise HTTPException(408, problem, {"Connection": "close"}) from None
        if piece is None:
            return
        yield piece

"""Works on one request at a time, and on none whose client has gone."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

T = TypeVar("T")
Check = Callable[[], None]  # raises once the client has gone; work calls it between its steps


class Worker:
    """With one thread the requests share nothing of the model, and /health still answers."""

    def __init__(self) -> None:
        self._thread, self._turn = ThreadPoolExecutor(1), asyncio.Lock()

    async def run(self, work: Callable[[Check], T], request: Request) -> T:
        """Return the result of `work`, for a request whose body has been received."""
        is_gone, is_begun = threading.Event(), False

        def check() -> None:
            if is_gone.is_set():
                raise ClientDisconnect

        async def in_turn() -> T:
            nonlocal is_begun
            async with self._turn:
                is_begun = True
                return await asyncio.wrap_future(self._thread.submit(work, check))

        result = asyncio.ensure_future(in_turn())
        hang_up = asyncio.ensure_future(request.receive())  # no other message follows a body
        try:
            await asyncio.wait([result, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            is_gone.set()
        if not is_begun:
            result.cancel()
            raise ClientDisconnect
        return await result

"""The actor on the head through which trials and the relay talk."""

import asyncio
import functools
import itertools
from collections import defaultdict
from importlib import metadata
from typing import Any

Request = tuple[int, str, str, tuple]  # a ticket, the attempt's key, a method and its arguments


@functools.cache
def trialyard_version() -> str:
    return metadata.version("trialyard")


class Mailbox:
    def __init__(self) -> None:
        self._requests: asyncio.Queue[Request] = asyncio.Queue()
        self._answers: dict[int, asyncio.Future] = {}
        self._signals: dict[str, asyncio.Queue[int | None]] = defaultdict(asyncio.Queue)
        self._tickets = itertools.count()

    async def version(self) -> str:
        return trialyard_version()

    async def ask(self, key: str, method: str, arguments: tuple) -> Any:
        ticket = next(self._tickets)
        answer = self._answers[ticket] = asyncio.get_running_loop().create_future()
        self._requests.put_nowait((ticket, key, method, arguments))
        return await answer

    async def collect(self) -> list[Request]:
        """Wait for a request, and return all that there are."""
        requests = [await self._requests.get()]
        while not self._requests.empty():
            requests.append(self._requests.get_nowait())
        return requests

    async def answer(self, ticket: int, answer: Any) -> None:
        self._answers.pop(ticket).set_result(answer)

    async def send_signal(self, key: str, number: int | None) -> None:
        """None says that the attempt is over."""
        self._signals[key].put_nowait(number)

    async def next_signal(self, key: str) -> int | None:
        if (number := await self._signals[key].get()) is None:
            del self._signals[key]
        return number

"""The manager's link to a tuner: on a thread of its own, or in a script that connects to us."""

import asyncio
import contextlib
import json
import queue
import threading
import traceback
from collections.abc import Callable
from typing import Any

from trialyard.engine.manager.commands import Message

EXIT_SECONDS = 20  # for a busy tuner to answer and save its state
RECONNECT_SECONDS = 5

Hear = Callable[[str, str], None]  # takes a tuner's message and its content


class ThreadTuner:
    """Runs the config's tuner and assessor. One that hangs holds up nothing else."""

    def __init__(self, config: dict[str, Any], hear: Hear) -> None:
        self._config, self._hear = json.loads(json.dumps(config)), hear
        self._loop = asyncio.get_running_loop()
        self._inbox: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
        self._has_ended = asyncio.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="tuner", daemon=True).start()

    def tell(self, message: Message, content: str) -> None:
        self._inbox.put({"type": message, "content": content})

    async def stop(self) -> None:
        self.tell(Message.TERMINATE, "")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_ended.wait(), EXIT_SECONDS)

    def _run(self) -> None:
        from trialyard.engine.nni_fixes.runtime import run_in_this_process

        problem = "it has ended."
        try:
            run_in_this_process(self._config, self._inbox.get, self._send)
        except BaseException as error:  # even a tuner that calls sys.exit
            problem = f"{error!r}\n{traceback.format_exc()}"
        self._send({"type": Message.ERROR, "content": problem})  # which a stopping search ignores
        self._loop.call_soon_threadsafe(self._has_ended.set)

    def _send(self, command: dict[str, str]) -> None:
        self._loop.call_soon_threadsafe(self._hear, command["type"], command["content"])


class SocketTuner:
    """The strategy of an architecture search, which connects over NNI's websocket."""

    def __init__(self, hear: Hear) -> None:
        self._hear = hear
        self._outbox: asyncio.Queue[dict[str, str]] = asyncio.Queue()
        self._connections = 0

    def tell(self, message: Message, content: str) -> None:
        self._outbox.put_nowait({"type": message, "content": content})

    async def stop(self) -> None:
        self.tell(Message.TERMINATE, "")
        with contextlib.suppress(TimeoutError):
            if self._connections:
                await asyncio.wait_for(self._outbox.join(), 1)

    async def serve(self, socket: Any) -> None:
        """Talk over one of Starlette's websockets until it closes."""
        await socket.accept()
        self._connections += 1
        sending = asyncio.create_task(self._send_all(socket))
        try:
            async for text in socket.iter_text():
                if (command := json.loads(text))["type"] == "_bye_":
                    return
                self._hear(command["type"], command.get("content", ""))
        finally:
            sending.cancel()
            self._connections -= 1
        await asyncio.sleep(RECONNECT_SECONDS)
        if not self._connections:
            self._hear(Message.ERROR, "its connection was lost.")

    async def _send_all(self, socket: Any) -> None:
        with contextlib.suppress(Exception):  # `serve` notices that the socket has closed
            while True:
                await socket.send_json(await self._outbox.get())
                self._outbox.task_done()

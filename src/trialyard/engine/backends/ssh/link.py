"""One connection to a machine: calls to its keeper, its files, and the tunnel to the channel."""

import asyncio
import contextlib
import itertools
import json
import shlex
from collections.abc import Mapping
from importlib import resources
from typing import Any

import asyncssh

from trialyard.core.errors import TrialyardError
from trialyard.core.listener import LOOPBACK
from trialyard.engine.backends.ssh.login import Unreachable, log_in, reason

PINGS = 6  # in each span of silence that the keeper outlasts
# The keeper's text is the first line of stdin, as is every secret later: others can read arguments.
_BOOT = " ".join(
    """
    case $1 in "~/"*) set -- "$HOME/${1#??}";; esac;
    if [ -f "$1" ]; then set -- "${1%/*}"; fi;
    PATH=${1:+$1:}$PATH; export PATH;
    for python in python python3; do
        if $python -c "import importlib.util as u, sys;
            sys.exit(sys.version_info < (3, 8) or not u.find_spec(sys.argv[1]))" nni 2>/dev/null;
        then exec $python -c "import json, sys;
            exec(json.loads(sys.stdin.buffer.readline()))" trialyard-keeper;
        fi;
    done;
    echo "it has no Python 3.8 or later with nni on its PATH;
        install nni there, or give its folder as pythonPath" >&2
    """.split()  # noqa: SIM905
)


class Refused(TrialyardError):
    """The keeper could not do what it was asked to."""


class Link:
    sftp: asyncssh.SFTPClient
    port: int  # on the machine's loopback, which leads to the trials' channel

    def __init__(self, connection: asyncssh.SSHClientConnection, patience: float) -> None:
        self._connection, self.patience = connection, patience
        self._numbers, self._calls = itertools.count(), dict[int, asyncio.Future[Any]]()
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # says why

    @classmethod
    async def open(cls, machine: Mapping[str, Any], channel_port: int) -> "Link":
        link = cls(*await log_in(machine))
        try:
            await link._set_up(machine.get("pythonPath") or "", channel_port)
        except BaseException:
            link.close()
            raise
        return link

    async def _set_up(self, python_path: str, channel_port: int) -> None:
        connection, needed = self._connection, "the forwarding of a port (AllowTcpForwarding)"
        try:
            tunnel = await connection.forward_remote_port("localhost", 0, LOOPBACK, channel_port)
            self.port, needed = tunnel.get_port(), "SFTP"
            self.sftp, needed = await connection.start_sftp_client(), "a command"
            command = shlex.join(["exec", "sh", "-c", _BOOT, "sh", python_path])
            self._keeper = await connection.create_process(
                command, encoding=None, request_pty=False
            )
        except (OSError, asyncssh.Error, asyncssh.ChannelListenError) as error:
            raise Unreachable(f"its sshd refuses {needed}: {reason(error)}") from None
        self._send(resources.files(__package__).joinpath("keeper.py").read_text("utf-8"))
        self._tasks = [asyncio.create_task(work) for work in (self._listen(), self._ping())]

    async def call(self, name: str, /, **arguments: Any) -> Any:
        """Return what the keeper's method returns. Raises Unreachable or Refused."""
        answer = self._calls[number := next(self._numbers)] = self.lost.get_loop().create_future()
        self._send([number, name, arguments])
        try:
            await asyncio.wait([answer, self.lost], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._calls[number]
        if not answer.done():
            raise Unreachable(self.lost.result())
        if problem := answer.result()["problem"]:
            raise Refused(problem)
        return answer.result()["result"]

    def tell(self, name: str, /, **arguments: Any) -> None:
        """Call a method of the keeper, and await no answer."""
        self._send([None, name, arguments])

    def close(self, why: str = "the connection was closed") -> None:
        """The keeper then ends, and its trials with it."""
        if not self.lost.done():
            self.lost.set_result(why)
        self._connection.abort()

    def _send(self, message: Any) -> None:
        with contextlib.suppress(OSError, asyncssh.Error):  # `_listen` hears of it
            self._keeper.stdin.write(json.dumps(message).encode() + b"\n")

    async def _listen(self) -> None:
        why, line = "the connection was closed", b""
        try:
            while part := await self._keeper.stdout.readline():  # a long line comes in parts
                if (line := line + part).endswith(b"\n"):
                    self._hear(line)
                    line = b""
            said = (await self._keeper.stderr.read()).decode(errors="replace").strip()
            why = said.rpartition("\n")[2] or why
        except (OSError, asyncssh.Error) as error:
            why = reason(error)
        finally:
            self.close(why)

    def _hear(self, line: bytes) -> None:
        if line.startswith(b'{"answers"'):
            answer = json.loads(line)
            if waiting := self._calls.get(answer["answers"]):
                waiting.set_result(answer)

    async def _ping(self) -> None:
        """sshd may take hours to notice a cut link, so the keeper listens for this."""
        while not self.lost.done():
            self.tell("ping", patience=self.patience)
            await asyncio.wait([self.lost], timeout=self.patience / PINGS)

"""Connects to a machine: logs in, starts its keeper, and tunnels the trials' channel to it."""

import asyncio
import contextlib
import itertools
import json
import logging
import os
import shlex
import socket
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import asyncssh

from trialyard.core.errors import TrialyardError
from trialyard.core.listener import LOOPBACK

CONNECT_SECONDS = 30
KEEPALIVE_SECONDS = 20  # unless ~/.ssh/config has a ServerAliveInterval
SYSTEM_HOSTS = Path("/etc/ssh/ssh_known_hosts")

_log = logging.getLogger("NNIManager")
asyncssh.set_log_level(logging.WARNING)


class Unreachable(TrialyardError):
    """A machine cannot be used, or no longer. The message says why, and does not name it."""


class _HostKeys(asyncssh.SSHClient):
    """Checks host keys as OpenSSH's `StrictHostKeyChecking accept-new` does."""

    def __init__(self) -> None:
        self.file = Path.home() / ".ssh" / "known_hosts"
        files = [str(one) for one in (self.file, SYSTEM_HOSTS) if one.is_file()]
        self.known = asyncssh.read_known_hosts(files)

    def validate_host_public_key(
        self, host: str, addr: str, port: int, key: asyncssh.SSHKey
    ) -> bool:
        """Accept and store a new host's key. AsyncSSH asks only about a key that is unknown."""
        name = host if port == 22 else f"[{host}]:{port}"  # another port is another host
        trusted, authorities, *_ = self.known.match(name, "", None)
        if trusted or authorities:
            return False
        self.file.parent.mkdir(mode=0o700, exist_ok=True)
        with self.file.open("a+b") as file:
            file.seek(0)
            start = b"" if file.read()[-1:] in b"\n" else b"\n"
            file.write(start + f"{name} ".encode() + key.export_public_key())
        _log.info("Added the key of %s to %s: %s", name, self.file, key.get_fingerprint())
        return True


async def log_in(machine: Mapping[str, Any]) -> tuple[asyncssh.SSHClientConnection, float]:
    """Return the connection and its timeout, or raise Unreachable with one line that says why."""
    address = {"host": machine["host"], "port": machine["port"], "username": machine["user"]}
    password = machine.get("password")
    keys = None if password is not None else [_private_key(machine)]
    try:
        hosts = _HostKeys()
        configured = asyncssh.SSHClientConnectionOptions(**address, config=(), client_keys=None)
        interval = configured.keepalive_interval or KEEPALIVE_SECONDS
        connection = await asyncssh.connect(
            **address,
            password=password,
            client_keys=keys,
            agent_path=None,
            client_factory=lambda: hosts,
            known_hosts=hosts.known,
            connect_timeout=CONNECT_SECONDS,
            keepalive_interval=interval,
        )
    except asyncssh.HostKeyNotVerifiable:
        raise Unreachable(
            f"its host key is not the one in {hosts.file}; if you know why it has changed, "
            "remove the old one with ssh-keygen -R"
        ) from None
    except asyncssh.PermissionDenied:
        what = f"the key {machine['sshKeyFile']}" if keys else "the password"
        raise Unreachable(f"it refuses the user {machine['user']} with {what}") from None
    except (OSError, ValueError, asyncssh.Error) as error:
        raise Unreachable(f"cannot connect: {reason(error)}") from None
    return connection, interval * max(1, configured.keepalive_count_max)


def reason(error: BaseException) -> str:
    """Return an error of a connection in plain words."""
    if isinstance(error, socket.gaierror):
        return "there is no such host"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) + (f": {error.filename}" if error.filename else "")
    return "it does not answer" if isinstance(error, TimeoutError) else str(error)


def _private_key(machine: Mapping[str, Any]) -> asyncssh.SSHKeyPair:
    file = machine["sshKeyFile"]
    try:
        return asyncssh.load_keypairs(file, machine.get("sshPassphrase"))[0]
    except (OSError, ValueError, IndexError) as error:
        raise Unreachable(f"cannot read the key {file}: {reason(error)}") from None


PINGS = 6  # within each of the keeper's timeouts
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


class RemoteError(TrialyardError):
    """The keeper could not do what it was asked to."""


class Link:
    """One connection to a machine, which carries calls to its keeper, files and reports."""

    sftp: asyncssh.SFTPClient
    port: int  # on the machine's loopback, which leads to the trials' channel

    def __init__(self, connection: asyncssh.SSHClientConnection, timeout: float) -> None:
        self._connection, self.timeout = connection, timeout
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
        """Return what the keeper's method returns, or raise Unreachable or RemoteError."""
        answer = self._calls[number := next(self._numbers)] = self.lost.get_loop().create_future()
        self._send([number, name, arguments])
        try:
            await asyncio.wait([answer, self.lost], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._calls[number]
        if not answer.done():
            raise Unreachable(self.lost.result())
        if problem := answer.result()["problem"]:
            raise RemoteError(problem)
        return answer.result()["result"]

    def tell(self, name: str, /, **arguments: Any) -> None:
        """Call a method of the keeper, and await no answer."""
        self._send([None, name, arguments])

    def close(self, why: str = "the connection was closed") -> None:
        """Close the connection, which ends the keeper and its trials."""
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
                    self._handle_line(line)
                    line = b""
            said = (await self._keeper.stderr.read()).decode(errors="replace").strip()
            why = said.rpartition("\n")[2] or why
        except (OSError, asyncssh.Error) as error:
            why = reason(error)
        finally:
            self.close(why)

    def _handle_line(self, line: bytes) -> None:
        if line.startswith(b'{"answers"'):
            answer = json.loads(line)
            if waiting := self._calls.get(answer["answers"]):
                waiting.set_result(answer)

    async def _ping(self) -> None:
        """Show the keeper that we are alive, since sshd may take hours to notice a cut link."""
        while not self.lost.done():
            self.tell("ping", timeout=self.timeout)
            await asyncio.wait([self.lost], timeout=self.timeout / PINGS)

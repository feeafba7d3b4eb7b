"""Logs in to a machine of `machineList`, or says in one line why it cannot."""

import logging
import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import asyncssh

from trialyard.core.errors import TrialyardError

CONNECT_SECONDS = 30
KEEPALIVE_SECONDS = 20  # unless ~/.ssh/config has a ServerAliveInterval
SYSTEM_HOSTS = Path("/etc/ssh/ssh_known_hosts")

_log = logging.getLogger("NNIManager")
asyncssh.set_log_level(logging.WARNING)


class Unreachable(TrialyardError):
    """A machine cannot be used, or no longer. The message says why, and does not name it."""


class _HostKeys(asyncssh.SSHClient):
    """As OpenSSH's `StrictHostKeyChecking accept-new`."""

    def __init__(self) -> None:
        self.file = Path.home() / ".ssh" / "known_hosts"
        files = [str(one) for one in (self.file, SYSTEM_HOSTS) if one.is_file()]
        self.known = asyncssh.read_known_hosts(files)

    def validate_host_public_key(
        self, host: str, addr: str, port: int, key: asyncssh.SSHKey
    ) -> bool:
        """AsyncSSH asks this about a key that is neither trusted nor revoked."""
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
    """Return the connection, and the seconds of silence that it outlasts."""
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

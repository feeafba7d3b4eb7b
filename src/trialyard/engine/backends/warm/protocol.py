"""How clients find a warm server or Ray's relay, start it if need be, and talk to it.

The clients are `trialyard-exec`, a sweep's trial, and the manager. A client sends a request and
awaits the answer. It then sends READY and a byte for each signal, until it is told the exit.
"""

from __future__ import annotations

import json
import os
import socket
import stat
import sys
import zlib

READY = b"\0"  # the client passes signals on from now, so its trial may start
HEADER_BYTES = 4


def encoded(message: dict) -> bytes:
    """Return a message as JSON, behind its length."""
    body = json.dumps(message).encode()
    return len(body).to_bytes(HEADER_BYTES, "big") + body


def send(peer: socket.socket, message: dict, descriptors: list[int] | None = None) -> None:
    """Send a message, and with it any open file descriptors."""
    data = encoded(message)
    if rest := data[socket.send_fds(peer, [data], descriptors or []) :]:
        peer.sendall(rest)


def receive(peer: socket.socket) -> tuple[dict, list[int]]:
    """Return the next message and its file descriptors. Raise EOFError if the peer has gone."""
    header, descriptors, _, _ = socket.recv_fds(peer, HEADER_BYTES, 3)
    if not header:
        raise EOFError
    body, size = b"", int.from_bytes(header, "big")
    while len(body) < size:
        if not (part := peer.recv(size - len(body))):
            raise EOFError
        body += part
    return json.loads(body), descriptors


def receive_request(client: socket.socket) -> tuple[dict, list[int]]:
    """Return a request and the trial's streams, which end with stdout and stderr.

    The manager names the two logs instead, since asyncio's streams pass no descriptors.
    """
    request, streams = receive(client)
    return request, streams or [os.open(log, os.O_WRONLY | os.O_APPEND) for log in request["logs"]]


WARM_SERVER = "trialyard.engine.backends.warm.server"
IS_OTHER_PYTHON = not __name__.startswith("trialyard.")  # whether this process is in one
# Loads this package alone, under a private name: the libraries beside it are for our Python.
_OTHER_PYTHONS_MAIN = f"""import sys
sys.path[:] = filter(None, sys.path)
package = sys.modules["_trialyard_warm"] = type(sys)("_trialyard_warm")
package.__path__ = [{os.path.dirname(__file__)!r}]
from _trialyard_warm.server import Server
Server(*sys.argv[2:]).serve()"""
MAX_SERVERS = 3  # per experiment; each holds its own copy of torch

# Libraries read these as they load, so trials that differ in one cannot share a server.
READ_ON_IMPORT = (
    *("PYTHON", "LD_", "GLIBC_", "MALLOC_", "LANG", "LC_", "TZ", "HOME", "TMPDIR", "XDG_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NUMEXPR_", "DNNL_", "ONEDNN_", "NPY_"),
    *("TORCH", "PYTORCH", "ATEN_", "TF_", "JAX_", "XLA_", "KERAS_", "HF_", "MPL", "TQDM_"),
)


class ColdStart(Exception):
    """A trial cannot be forked. The message says why."""


def connect(
    target: list[str],
    command: list[str],
    environment: dict[str, str],
    folder: str,
    python: str | None = None,
) -> socket.socket:
    """Connect to the server for `target`: the script, or `-m` and module, that `command` runs.

    `python` is the server's interpreter, if that is not ours.
    """
    manager = environment.get("TRIALYARD_MANAGER_PID")
    if not manager:
        raise ColdStart("it runs outside a local experiment")
    key = _inherited([python, *target] if python else target, environment, folder)
    return connect_shared(
        manager, key, WARM_SERVER, ["lazy", *command], environment, folder, python
    )


def is_started(target: list[str], environment: dict[str, str]) -> bool:
    """Return whether the server for `target` has a socket."""
    manager = environment["TRIALYARD_MANAGER_PID"]
    try:
        return os.path.exists(
            _socket_path(manager, _inherited(target, environment, os.curdir), WARM_SERVER)
        )
    except OSError:
        return False


def connect_shared(
    manager: str,
    key: list,
    module: str,
    arguments: list[str],
    environment: dict[str, str],
    cwd: str,
    python: str | None = None,
) -> socket.socket:
    """Connect to the server that `manager`'s trials share if they have the same `key`."""
    try:
        path = _socket_path(manager, key, module)
        try:
            return _dial(path)
        except (FileNotFoundError, ConnectionRefusedError):
            return _start_and_dial(path, manager, module, arguments, environment, cwd, python)
    except OSError as error:
        raise ColdStart(f"its server cannot be reached ({error})") from None


def server_command(
    module: str, listener: socket.socket, manager: str, arguments: list[str], python: str | None
) -> list[str]:
    """Return the command of a server that takes over the socket `listener`."""
    program = [python, "-c", _OTHER_PYTHONS_MAIN] if python else [sys.executable, "-P", "-m"]
    return [*program, module, str(listener.fileno()), manager, *arguments]


def _socket_path(manager: str, key: list, module: str) -> str:
    text = ascii([module, key]).encode()
    return f"{_private_folder()}/{manager}-{zlib.crc32(text):08x}{zlib.adler32(text):08x}"


def _private_folder() -> str:
    folder = f"/tmp/trialyard-{os.getuid()}"  # not TMPDIR: a socket's path must be short
    os.makedirs(folder, 0o700, exist_ok=True)
    found = os.lstat(folder)
    if found.st_uid != os.getuid() or found.st_mode != stat.S_IFDIR | 0o700:
        raise ColdStart(f"{folder} is not private to this user")
    return folder


def _inherited(target: list[str], environment: dict[str, str], folder: str) -> list:
    """Return what a forked process inherits from the server and cannot set for itself."""
    with open("/proc/self/limits") as limits, open("/proc/self/status") as status:
        mask = [line for line in status if line.startswith("Umask")]  # os.umask would change it
        inherited = [limits.read(), mask, os.nice(0), sorted(os.sched_getaffinity(0))]
    variables = sorted(item for item in environment.items() if item[0].startswith(READ_ON_IMPORT))
    return [[sys.prefix, os.path.realpath(folder), target], inherited, variables]


def _dial(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


def _start_and_dial(
    path: str,
    manager: str,
    module: str,
    arguments: list[str],
    environment: dict[str, str],
    cwd: str,
    python: str | None,
) -> socket.socket:
    import contextlib
    import fcntl
    import subprocess

    folder = os.path.dirname(path)
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # trials that start together share one server
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            return _dial(path)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        if sum(name.startswith(f"{manager}-") for name in os.listdir(folder)) >= MAX_SERVERS:
            raise ColdStart("this experiment's trials differ in settings that imports read")

        # Listening before the server exists lets clients queue while it imports.
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path)
            os.chmod(path, 0o600)
            listener.listen(1024)
            subprocess.Popen(
                server_command(module, listener, manager, arguments, python),
                env={name: text for name, text in environment.items() if not _is_trials_own(name)},
                cwd=cwd,
                pass_fds=[listener.fileno()],
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            return _dial(path)
    finally:
        os.close(lock)


def _is_trials_own(variable: str) -> bool:
    return variable.startswith(("NNI_", "TRIALYARD_RELAY")) and variable != "NNI_CONFIG_DIR"

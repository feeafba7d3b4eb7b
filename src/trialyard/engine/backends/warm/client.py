"""`trialyard-exec`: stands for `python`, and has a warm server fork the trial.

This process stays as the trial's proxy: it passes signals on and ends as the trial ends. It may
start once per trial, so it imports little.
"""

import contextlib
import os
import select
import signal
import socket
import sys

from trialyard.engine.backends.warm import protocol
from trialyard.engine.backends.warm.protocol import ColdStart, connect, is_started

USAGE = """usage: trialyard-exec [--ray ADDRESS [--cpus N] [--gpus N]] [-u] SCRIPT [ARGS...]
       trialyard-exec --slurm OPTIONS ([-u] SCRIPT | -- PROGRAM) [ARGS...]

As `python`, but started warm. -m MODULE may stand for SCRIPT.
With --ray it runs on the Ray cluster at HOST:PORT or ray://HOST:PORT.
With --slurm it runs as a job of Slurm, with these options of sbatch."""
ATTEMPTS = 3
OLD_PYTHONS = [f"python3.{minor}" for minor in range(9)]
CLUSTER_FLAGS = ("--ray", "--cpus", "--gpus")  # importing them would slow each local trial
FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
WARM_PYTHON = [sys.executable, "-P", "-c", f"from {__name__} import main; main()"]  # needs no PATH


def main() -> None:
    """Run `trialyard-exec`: on Ray, warm, or else as plain Python."""
    arguments = sys.argv[1:]
    if arguments[:1] in ([], ["-h"], ["--help"]):
        print(USAGE)
        sys.exit(0 if arguments else 2)
    if "TRIALYARD_SLURM_JOB" in os.environ or _first_flag(arguments).startswith("--slurm"):
        from trialyard.engine.backends.slurm import program_for

        _execute(program_for(arguments))
    if is_remote(arguments):
        from trialyard.engine.backends.ray.proxy import run_remotely

        exit_as(run_remotely(arguments, _forward_signals))
    try:
        exit_as(_run_warm(arguments))
    except ColdStart as reason:
        print(f"trialyard-exec: starting cold, since {reason}", file=sys.stderr, flush=True)
        _execute([sys.executable, *arguments])


def _execute(command: list[str]) -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(command[0], command)


def _first_flag(arguments: list[str]) -> str:
    return arguments[arguments[0] == "-u" and len(arguments) > 1]


def is_remote(arguments: list[str]) -> bool:
    """Return whether the arguments of `trialyard-exec` name a Ray cluster."""
    return _first_flag(arguments).startswith(CLUSTER_FLAGS)


def dial(
    arguments: list[str],
    environment: dict[str, str],
    folder: str = os.curdir,
    python: str | None = None,
) -> tuple[socket.socket, dict]:
    """Return a connection to the server for `python ARGUMENTS`, and the request that runs them.

    `python` is the path of the interpreter, if that is not ours.
    """
    version = os.path.basename(os.path.realpath(python)) if python else ""
    if version.startswith("python2") or version in OLD_PYTHONS:
        raise ColdStart(f"{version} is older than 3.9")
    target, rest, environment = _split(arguments, environment, folder)
    request = {"arguments": rest, "environment": environment}
    return connect(target, target + rest, environment, folder, python), request


def has_server(arguments: list[str], environment: dict[str, str]) -> bool:
    """Return whether the server for `python ARGUMENTS` has been started."""
    target, _, environment = _split(arguments, environment)
    return is_started(target, environment)


def _split(
    arguments: list[str], environment: dict[str, str], folder: str = os.curdir
) -> tuple[list[str], list[str], dict[str, str]]:
    """Return the script or `-m` and a module, its arguments, and its environment."""
    if arguments[0] == "-u" and len(arguments) > 1:
        arguments, environment = arguments[1:], environment | {"PYTHONUNBUFFERED": "1"}
    target = arguments[:2] if arguments[0] == "-m" and len(arguments) > 1 else arguments[:1]
    if len(target) == 1 and not os.path.isfile(os.path.join(folder, target[0])):
        raise ColdStart(f"{target[0]} is neither a script nor -m")
    if sys.platform != "linux":
        raise ColdStart("forking a loaded torch is safe only on Linux")
    return target, arguments[len(target) :], environment


def _request_fork(
    arguments: list[str], environment: dict[str, str], streams: list[int], python: str | None = None
) -> tuple[socket.socket, int]:
    """Return a supervisor's connection and id. It starts the trial on `protocol.READY`."""
    for _ in range(ATTEMPTS):
        supervisor, request = dial(arguments, environment, python=python)
        try:
            protocol.send(supervisor, request, streams)
            answer, _ = protocol.receive(supervisor)
        except (OSError, EOFError):
            supervisor.close()
            continue  # the server died or is reloading; nothing has run yet
        if "cold" not in answer:
            return supervisor, answer["pid"]
        supervisor.close()
        raise ColdStart(answer["cold"])
    raise ColdStart("the warm server keeps dying")


def _receive_end(supervisor: socket.socket) -> dict:
    """Return the message with the trial's exit, or an empty one if the other side is gone."""
    try:
        return protocol.receive(supervisor)[0]
    except (OSError, EOFError):
        return {}


class Forked:
    """A trial that the warm server forks, with some of `Popen`'s methods. Closing kills it."""

    def __init__(
        self,
        arguments: list[str],
        environment: dict[str, str],
        streams: list[int],
        python: str | None = None,
    ) -> None:
        self.supervisor, self.supervisor_pid = _request_fork(
            arguments, environment, streams, python
        )
        self.fileno, self.close = self.supervisor.fileno, self.supervisor.close
        self.returncode: int | None = None
        self.is_reusable = False  # its trial has ended, and the supervisor awaits another

    def reuse(self, arguments: list[str], environment: dict[str, str], streams: list[int]) -> bool:
        """Offer the supervisor another trial of its server, and return whether it has taken it."""
        _, rest, environment = _split(arguments, environment)
        self.returncode, self.is_reusable = None, False
        with contextlib.suppress(OSError, EOFError):  # it hangs up if its server has changed
            protocol.send(self.supervisor, {"arguments": rest, "environment": environment}, streams)
            return "cold" not in protocol.receive(self.supervisor)[0]
        return False

    def start(self) -> None:
        self.send_signal(protocol.READY[0])

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self.supervisor.send(bytes([number]))

    def wait(self) -> int:
        if self.returncode is None:
            end = _receive_end(self.supervisor)
            self.returncode = _exit_of_fork(end.get("exit"))
            self.is_reusable = bool(end.get("reusable"))
        return self.returncode

    def poll(self) -> int | None:
        return self.wait() if select.select([self], [], [], 0)[0] else self.returncode


def _exit_of_fork(code: int | None) -> int:
    return -signal.SIGKILL if code is None else code  # a trial dies with its supervisor


def _run_warm(arguments: list[str]) -> int:
    # The three streams, and the listing itself.
    if sys.platform == "linux" and len(os.listdir("/proc/self/fd")) != 4:
        raise ColdStart("its open files are not just stdin, stdout and stderr")
    return _exit_of_fork(_forward_signals(_request_fork(arguments, dict(os.environ), [0, 1, 2])[0]))


def _forward_signals(supervisor: socket.socket) -> int | None:
    """Let the trial start, pass signals on to it, and return its exit code, if that comes."""
    # Through a pipe, since a handler would not run for a signal that came just before the wait.
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for name in FORWARDED:
        signal.signal(getattr(signal, name), lambda *_: None)
    with contextlib.suppress(OSError):
        supervisor.send(protocol.READY)
        while signals in select.select([supervisor.fileno(), signals], [], [])[0]:
            supervisor.send(os.read(signals, 1))
    return _receive_end(supervisor).get("exit")


def exit_as(code: int) -> None:
    """End this process as the trial has ended: with its exit code, or by its signal."""
    if code < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the trial has left its own core file
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)

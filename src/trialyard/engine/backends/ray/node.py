"""Runs a trial on a node, as a Ray task that forks it from the node's warm server."""

import functools
import os
import select
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, chdir, closing, contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import STDERR, STDOUT
from trialyard.core.process import activated_path
from trialyard.engine.backends.ray.node_files import Outputs, download, fetch_original, local_copy
from trialyard.engine.backends.ray.transfer import walk
from trialyard.engine.backends.ray.uploads import CODE_FOLDER, Input
from trialyard.engine.backends.warm.channel import Channel, Command
from trialyard.engine.backends.warm.client import WARM_PYTHON, Forked, has_server
from trialyard.engine.backends.warm.forks import open_pidfd
from trialyard.engine.backends.warm.protocol import ColdStart

# Ray kills a worker without notice. This shell's input closes then, and it kills the trial's group.
_GUARDED = """exec 3<&0 </dev/null
( (trap '' INT TERM HUP QUIT USR1 USR2; read -r _ <&3; kill -KILL 0) >/dev/null 2>&1 & )
exec "$@" 3<&-"""


class InShell:
    """A `trialyard-exec` in a process group of its own, with the same methods as `Forked`."""

    def __init__(self, command: list[str], environment: dict[str, str], logs: list[int]) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _GUARDED, "sh", *WARM_PYTHON, *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=logs[0],
            stderr=logs[1],
            start_new_session=True,
        )
        self._ended = open_pidfd(self._process.pid)

    def fileno(self) -> int:
        return self._ended

    def send_signal(self, number: int) -> None:
        if self._process.returncode is None:
            with suppress(OSError):
                os.killpg(self._process.pid, number)

    def wait(self) -> int:
        return self._process.wait()

    def close(self) -> None:
        with self._process:  # leaving closes its input, which ends whatever is left of it
            os.close(self._ended)


def start(
    command: list[str], environment: dict[str, str], folder: Path
) -> closing[Forked | InShell]:
    """Start a trial's process, so that it ends when the Ray worker does.

    A node's first trials go through a shell to start the warm server, which Ray would kill as a
    worker's own child.
    """
    with ExitStack() as starting:
        files = [starting.enter_context((folder / name).open("ab")) for name in (STDOUT, STDERR)]
        logs = [file.fileno() for file in files]
        starting.enter_context(_plain_signals())
        starting.enter_context(chdir(CODE_FOLDER))
        environment = environment | {"PWD": os.getcwd()}
        with suppress(ColdStart):  # `trialyard-exec` will say why
            if has_server(command, environment):
                forked = Forked(command, environment, logs)
                forked.start()
                return closing(forked)
        return closing(InShell(command, environment, logs))


@contextmanager
def _plain_signals() -> Iterator[None]:
    """Unblock signals during the block. A child would inherit that Ray's workers ignore SIGINT."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)
    blocked = signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


SEND_SECONDS = 1  # for logs and files; a metric goes at once
NODE_DEATH_SECONDS = 2  # a node that shuts down may end the trial a moment before its worker
SCORE_FILE_BYTES = 256


@dataclass(frozen=True)
class TrialSpec:
    command: list[str | Input]  # the arguments of `python`
    variables: dict[str, str]  # the search's, and those that the trial command sets
    has_folder: bool
    parameters: Command | None
    gpus: float


@functools.cache
def trialyard_version() -> str:
    return metadata.version("trialyard")


def run_trial(version: str, mailbox: Any, key: str, spec: TrialSpec) -> int | TrialyardError:
    """Run a trial, and return its exit code, or its signal's number negated."""
    import ray

    address = ray.util.get_node_ip_address()
    if version != trialyard_version():
        return InputError(
            f"node {address} has trialyard {trialyard_version()}, and the manager's machine "
            f"{version}; they must match"
        )
    try:
        return _Run(mailbox, key, spec).run(ray.get_runtime_context().get_node_id(), address)
    except TrialyardError as error:
        return error
    except OSError as error:
        return TrialyardError(f"on node {address}: {error}")


class _Run:
    def __init__(self, mailbox: Any, key: str, spec: TrialSpec) -> None:
        self.mailbox, self.key, self.spec = mailbox, key, spec
        self.was_signalled = False

    def ask(self, method: str, *arguments: Any) -> Any:
        # Not ray.get, during which Ray would lend the trial's CPUs to another task.
        answer = self.mailbox.ask.remote(self.key, method, arguments).future().result()
        if isinstance(answer, TrialyardError):
            raise answer
        return answer

    def run(self, node_id: str, address: str) -> int:
        actor_pid, root, has_files = self.ask("begin", node_id, address)
        name = self.spec.variables.get("NNI_TRIAL_JOB_ID", self.key)
        folder = Path(root, "trials", name)
        shutil.rmtree(folder, ignore_errors=True)  # of a run whose worker died
        code = None
        try:
            folder.mkdir(parents=True)
            command = [self._argument(one, Path(root)) for one in self.spec.command]
            if has_files:
                download(self.ask, folder, "offer_kept_files")
            self.outputs = Outputs(folder, self.ask)
            with closing(self.outputs), Channel(self.spec.parameters, self._handle) as channel:
                environment = self._environment(actor_pid, folder, channel.url)
                self.ask("launch")
                with start(command, environment, folder) as process:
                    code = self._follow(process, channel)
            return code
        finally:
            _clear(folder, keep_scores=code == 0)

    def _argument(self, argument: str | Input, shared: Path) -> str:
        if isinstance(argument, str):
            return argument
        return f"{argument.prefix}{local_copy(argument, self.ask, shared)}"

    def _environment(self, actor_pid: int, folder: Path, url: str) -> dict[str, str]:
        given = self.spec.variables
        own = {name: value for name, value in os.environ.items() if not name.startswith("NNI_")}
        environment = given | own
        environment |= {
            "PATH": activated_path(),
            "TRIALYARD_MANAGER_PID": str(actor_pid),
            "TRIALYARD_RELAY": url,
        }
        if not self.spec.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ""  # Ray has promised them to others
        if self.spec.has_folder:
            environment |= dict.fromkeys(("NNI_OUTPUT_DIR", "NNI_SYS_DIR"), str(folder))
            environment["NNI_CODE_DIR"] = os.path.abspath(CODE_FOLDER)
        if self.spec.parameters:
            environment["NNI_TRIAL_COMMAND_CHANNEL"] = url
        return environment

    def _handle(self, command: Command) -> None:
        if command.get("type") == "original":
            fetch_original(self.ask, command["source"], Path(command["path"]))
        else:
            self.outputs.send(command, is_at_rest=True)

    def _follow(self, process: Forked | InShell, channel: Channel) -> int:
        threading.Thread(target=self._pass_signals, args=[process], daemon=True).start()
        ended, due = process.fileno(), time.monotonic() + SEND_SECONDS
        with select.epoll() as events:
            events.register(ended, select.EPOLLIN)
            events.register(channel, select.EPOLLIN)
            while ended not in (ready := dict(events.poll(max(0, due - time.monotonic())))):
                if ready:
                    channel.handle_request()
                else:
                    self.outputs.send(is_at_rest=False)
                due = time.monotonic() + SEND_SECONDS
        code = process.wait()
        was_killed = code in (-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM)
        if was_killed and not self.was_signalled:
            time.sleep(NODE_DEATH_SECONDS)
        self.outputs.send(is_at_rest=True)
        return code

    def _pass_signals(self, process: Forked | InShell) -> None:
        """Pass the relay's signals on, and kill the trial once the relay gives it up or is gone."""
        number: int | None = 0
        while number is not None:
            try:
                number = self.mailbox.next_signal.remote(self.key).future().result()
            except Exception:
                number = None
            self.was_signalled = True
            process.send_signal(number or signal.SIGKILL)


def _clear(folder: Path, keep_scores: bool) -> None:
    """Delete a trial's folder, apart from the small files where later trials read its score."""
    if not keep_scores:
        return shutil.rmtree(folder, ignore_errors=True)
    for name, (size, _) in walk(folder, follow=False):
        if size > SCORE_FILE_BYTES or (folder / name).parent == folder:
            (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()  # only if it is empty


# Ray kills an actor without notice. The shell's input closes then, and it has left Ray's care.
_CLEAN_UP = 'exec 3<&0; (read -r _ <&3; rm -rf "$1" || { sleep 2; rm -rf "$1"; }) &'


class NodeActor:
    """Stands in for the manager on a node, for as long as the experiment runs.

    The node's warm server ends with it, and so does the folder that holds the trials' files.
    """

    def __init__(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="trialyard-trials-")
        lifeline, _held_until_death = os.pipe()
        subprocess.run(
            ["/bin/sh", "-c", _CLEAN_UP, "sh", self._folder],
            stdin=lifeline,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def describe(self) -> tuple[int, str]:
        return os.getpid(), self._folder

"""Repairs of NNI inside a trial: its reports, its channel to the manager, and its identity."""

import atexit
import contextlib
import errno
import http.client
import json
import os
import socket
import sys
import threading
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from trialyard.core.objective import SCORE, SCORE_VARIABLE, score_of
from trialyard.core.process import current_progress
from trialyard.engine.nni_fixes.hook import Function, replace, wrap


def _plain(value: Any) -> Any:
    """Turn tensors, arrays and their scalars into Python numbers and lists."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if not hasattr(value, "tolist"):
        return value
    number = listed = value.tolist()
    while isinstance(number, list) and len(number) == 1:
        number = number[0]
    return listed if isinstance(number, list) else number


def _checked(metric: Any, is_final: bool) -> Any:
    metric = _plain(metric)
    if (name := os.environ.get(SCORE_VARIABLE)) and (score := score_of(metric, name)) is not None:
        metric = {**metric, SCORE: score}
    elif name and is_final:
        raise TypeError(
            f"the result must be a dict with the tuner's goal {name!r}; got {metric!r:.200}"
        )
    # A custom tuner may read a structure of its own, such as several objectives.
    is_custom = os.environ.get("TRIALYARD_CUSTOM_TUNER") and isinstance(metric, dict | list | tuple)
    if score_of(metric) is None and not is_custom:
        raise TypeError(
            "a metric must be a number, or a dict with a number under the key 'default'; "
            f"got {metric!r:.200}"
        )
    return metric


def check_metrics(trial: Any) -> None:
    """Refuse a metric that has no score, in the trial that reports it.

    NNI sends any object as a metric, and the tuner dies of it. It also refuses to report before the
    parameters were fetched.
    """

    class Unfetched(dict):
        """A request for parameters tells the manager that the script uses them."""

        def __missing__(self, key: str) -> Any:
            trial.get_next_parameter()
            return trial._params[key]

    def report(original: Function, metric: Any, is_final: bool = False) -> None:
        if trial.trial_env_vars.NNI_PLATFORM is None:
            return original(_plain(metric))  # a plain run has no tuner to protect
        if trial._params is None:
            trial._params = Unfetched(parameter_id=None)  # the manager knows who reports
        return original(_checked(metric, is_final))

    @wrap(trial)
    def report_intermediate_result(original: Function, metric: Any) -> None:
        report(original, metric)

    @wrap(trial)
    def report_final_result(original: Function, metric: Any) -> None:
        report(original, metric, is_final=True)


class _Connection(http.client.HTTPConnection):
    def connect(self) -> None:
        """Look up no name, since a process's first look-up costs more than a report."""
        self.sock = socket.socket()
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock.connect(("127.0.0.1" if self.host == "localhost" else self.host, self.port))


class _Kept(threading.local):
    """A thread's connection from one request to the next, which saves most of a report's cost."""

    connection: http.client.HTTPConnection | None = None
    owner: tuple[int, str] = (0, "")  # a fork must not share it


_kept = _Kept()


def exchange(url: str, method: str, command: Any = None) -> tuple[int, bytes]:
    """Make one request on a trial's channel to the manager. Raise OSError if it is refused."""
    address = urlsplit(url)
    owner, connection, _kept.connection = (os.getpid(), address.netloc), _kept.connection, None
    if not connection or _kept.owner != owner:
        connection = _Connection(str(address.hostname), address.port)
    try:
        # The manager needs the process's id to pause it.
        body = None if command is None else json.dumps(command | {"pid": os.getpid()}).encode()
        target = f"{address.path}?{address.query}"
        connection.request(method, target, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status not in (200, 408, 410):  # done, nothing yet, shutting down
            raise OSError(f"NNI's manager answered {response.status} {response.reason}")
        answer = response.status, response.read()
    except BaseException:
        connection.close()
        raise
    _kept.connection, _kept.owner = connection, owner
    return answer


def send_command(command: dict[str, Any]) -> None:
    """Send a command on this trial's channel. Outside an experiment there is nobody to tell."""
    if channel := os.environ.get("NNI_TRIAL_COMMAND_CHANNEL"):
        exchange(channel, "PUT", command)


def send_report(url: str, kind: str, sequence: int, value: Any, **marks: Any) -> None:
    """Send one report, as `encoded_report` takes it."""
    exchange(
        url, "PUT", {"type": "metric", "metric": encoded_report(kind, sequence, value, **marks)}
    )


def send_reports(url: str, reports: list[str], **reporter: int | None) -> None:
    """Send encoded reports, which then wait for the disk only once."""
    exchange(url, "PUT", {"type": "metric", "metric": reports, **reporter})


def reports_in(command: dict[str, Any]) -> list[str]:
    """Return the encoded reports of a command of the type `metric`. NNI's own have just one."""
    return command["metric"] if isinstance(command["metric"], list) else [command["metric"]]


def encoded_report(kind: str, sequence: int, value: Any, **marks: Any) -> str:
    """Encode a report of NNI's `kind`, PERIODICAL or FINAL. Marks that are None are left out.

    They are its `progress`, `is_late` if the trial has gone on since, and `restarts` if it begins
    a curve that replaces the one so far. The manager adds who is reporting.
    """
    import nni

    metric = {"type": kind, "sequence": sequence, "value": nni.dump(value)}
    metric |= {name: mark for name, mark in marks.items() if mark is not None}
    return json.dumps(metric)


def add_progress(v3: ModuleType) -> None:
    """Send the trial's progress with each report.

    NNI's reports have only a number, so trials of different lengths cannot be compared. It also
    writes the channel's address, which is a secret, to the trial's log.
    """
    v3._logger.addFilter(lambda record: "trial command channel http" not in record.getMessage())

    @wrap(v3.TrialCommandChannelV3)
    def send_metric(original: Function, self: Any, **report: Any) -> None:
        if (share := current_progress()) is None or not 0 <= share <= 1:
            return original(self, **report)
        kind, sequence, value = report["type"], report["sequence"], report["value"]
        send_report(self._channel._url, kind, sequence, value, progress=float(share))


def next_command(url: str) -> Any:
    """Wait for the manager's next command to a trial. Return None if it is shutting down."""
    status = 408
    while status == 408:
        status, body = exchange(url, "GET")
    return json.loads(body) if status == 200 else None


def confirm_delivery(channel: ModuleType) -> None:
    """Raise an error if the manager refuses a report.

    NNI ignores the manager's answer, so a refused metric is lost in silence. It also sends
    localhost's traffic to any configured proxy.
    """

    @replace(channel.HttpChannel)
    def send(self: Any, command: Any) -> None:
        exchange(self._url, "PUT", command)

    @replace(channel.HttpChannel)
    def receive(self: Any) -> Any:
        return next_command(self._url)


def _given_parameters(text: str) -> Any:
    import nni

    try:
        json.loads(text)
    except ValueError as error:
        print(f"error: TRIALYARD_PARAMETERS is not JSON: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    return nni.load(text)


def quiet_plain_runs(standalone: ModuleType) -> None:
    """Let a trial's script run quietly outside an experiment.

    Outside an experiment NNI warns, and prints each metric to stdout. Scripts built on trialyard
    are meant to run so, and print their own progress. TRIALYARD_PARAMETERS repeats a trial.
    """

    @wrap(standalone.StandaloneTrialCommandChannel)
    def receive_parameter(original: Function, self: Any) -> Any:
        if text := os.environ.get("TRIALYARD_PARAMETERS"):
            return {"parameter_id": None, "parameters": _given_parameters(text)}
        empty: Any = {"parameter_id": None, "parameters": {}}
        return empty if "trialyard.trial" in sys.modules else original(self)

    @wrap(standalone.StandaloneTrialCommandChannel)
    def send_metric(original: Function, *args: Any, **kwargs: Any) -> None:
        if "trialyard.trial" not in sys.modules:
            original(*args, **kwargs)


# The failures of a disk or a network that may pass. A missing file or a refusal is none of them.
IO_ERRORS = (
    *("EIO", "ENOSPC", "EDQUOT", "ESTALE", "EREMOTEIO", "ETIMEDOUT", "ECONNRESET", "ECONNABORTED"),
    *("ENETDOWN", "ENETRESET", "ENETUNREACH", "EHOSTDOWN", "EHOSTUNREACH"),
)
LOST_RUN = "lost_run"  # the type of the command
# Two more types, from an Optuna objective: all that it has asked for, and that it gives up.
ASKED, PRUNED = "asked", "pruned"
WAITS = "waits"  # the command that says why a run is queued, or that it no longer is


def report_lost_run(cause: str, channel: str | None = None, ends_search: str = "") -> None:
    """Tell the manager that this run ends for a reason outside its parameters.

    NNI sees only an exit code, which is the same for a full disk as for a mistake in the script.
    This goes over the trial's channel, since its disk may be what has failed.

    `ends_search` says why no other trial may start. This one then runs again on resume.
    """
    if channel := channel or os.environ.get("NNI_TRIAL_COMMAND_CHANNEL"):
        with contextlib.suppress(Exception):  # it must not hide the error itself
            exchange(channel, "PUT", {"type": LOST_RUN, "cause": cause, "endsSearch": ends_search})


def report_if_io_error(error: BaseException | None) -> None:
    """Report a lost run if the error that ends the trial is a passing failure of I/O.

    Libraries wrap an OSError, so the error's causes count too.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if (name := _errno_name(error)) in IO_ERRORS:
            return report_lost_run(name)
        error = error.__cause__ or error.__context__
    return None


def _errno_name(error: BaseException) -> str:
    if isinstance(error, ConnectionResetError):  # http.client raises one without a number
        return "ECONNRESET"
    number = error.errno if isinstance(error, OSError) else None
    return errno.errorcode.get(number, "") if isinstance(number, int) else ""


def watch_for_io_errors(_: ModuleType) -> None:
    """Check the trial's last error at exit, since a script may replace `sys.excepthook`."""
    atexit.register(lambda: report_if_io_error(getattr(sys, "last_value", None)))


# The modules that keep a trial's variables.
_HOLDERS = (
    "nni.contrib.training_service.trial_client",
    "nni.runtime.env_vars",
    "nni.runtime.log",
    "nni.runtime.trial_command_channel.local_legacy",
    "nni.trial",
)


def adopt_trial() -> None:
    """Make NNI know the trial that this forked process has just become.

    `import nni` reads a trial's variables and opens its log only once, in the warm server.
    """
    nni: Any = sys.modules.get("nni")
    if nni is None:
        return
    env_vars = nni.runtime.env_vars
    kind = type(env_vars.trial_env_vars)  # NNI would compile a new named tuple
    variables = kind._make(map(os.environ.get, kind._fields))
    for module in filter(None, map(sys.modules.get, _HOLDERS)):
        vars(module)["trial_env_vars"] = variables
    nni.trial._experiment_id = variables.NNI_EXP_ID or "STANDALONE"
    nni.trial._trial_id = variables.NNI_TRIAL_JOB_ID or "STANDALONE"
    nni.trial._sequence_id = int(variables.NNI_TRIAL_SEQ_ID or 0)
    nni.trial._params, nni.trial._intermediate_seq = None, 0
    nni.runtime.trial_command_channel._channel = None
    if earlier := nni.runtime.log.handlers.get("_default_"):
        # A worker's loggers hold the last trial's file, so this one's takes over its descriptor.
        with open(f"{variables.NNI_OUTPUT_DIR}/trial.log", "ab") as log:
            os.dup2(log.fileno(), earlier.stream.fileno(), inheritable=False)
    else:
        nni.silence_stdout()
        nni.runtime.log._init_logger()

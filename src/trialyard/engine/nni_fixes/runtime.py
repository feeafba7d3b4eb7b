"""Repairs of NNI's runtime: its threads, its log, its serializer, and the tuner's command loop."""

import base64
import contextlib
import json
import os
import re
import sys
import traceback
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from trialyard.engine.nni_fixes.hook import Function, replace, wrap

SPINS = "3000"  # a hundredth of libgomp's default


def shorten_spins(_: object = None) -> None:
    """Shorten the time for which OpenMP's threads spin while they wait for each other.

    On a busy machine, a thread that spins keeps the one that it waits for off the cores. libgomp
    reads this as torch loads it. A search's trials inherit it.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", SPINS)


def drop_half_made_locks(_: object) -> None:
    """Keep the old filelock that NNI pins from printing a traceback at each download of the hub.

    huggingface_hub first tries an argument that only a newer filelock has. The old one then fails
    to release the half-made lock as it is dropped.
    """
    with contextlib.suppress(ImportError):  # other programs import the hub, and must never fail
        from filelock import BaseFileLock

        @wrap(BaseFileLock, "__del__")
        def release_if_made(original: Function, lock: Any) -> None:
            with contextlib.suppress(AttributeError):
                original(lock)


def only_on_terminals(log: ModuleType) -> None:
    """Write colour codes only to a terminal. NNI writes them into files and pipes too."""

    @wrap(log._StdoutFormatter, "formatMessage")
    def format_message(original: Function, *args: Any) -> Any:
        line = original(*args)
        return line if os.isatty(1) else re.sub(r"\x1b\[\d+m", "", line)


def _without_objects(entries: dict[str, Any]) -> dict[str, Any]:
    if any(key.startswith("__") for key in entries):  # as each encoded object is marked
        raise ValueError
    return entries


def skip_the_hooks(serializer: ModuleType) -> None:
    """Give plain JSON a short way through `nni.dump` and `nni.load`.

    On each call NNI inspects the signatures of a dozen hooks, which plain JSON never needs, and
    every report makes five calls. `benchmarks/nni_shortcuts.py` measures the gain.
    """

    @wrap(serializer)
    def dump(original: Function, obj: Any, *args: Any, **options: Any) -> Any:
        if not args and not options:
            with contextlib.suppress(TypeError):
                return json.dumps(obj)
        return original(obj, *args, **options)

    @wrap(serializer)
    def load(original: Function, string: Any = None, **options: Any) -> Any:
        if isinstance(string, str) and not options:
            with contextlib.suppress(ValueError):  # NNI also takes comments
                return json.loads(string, object_hook=_without_objects)
        return original(string, **options)


def handle_in_order(base: ModuleType) -> None:
    """Handle the manager's commands on one thread, and tell the manager of an exception.

    NNI handles a trial's result and its end on two racing threads, and an exception ends only its
    thread.
    """

    @replace(base.MsgDispatcherBase)
    def run(self: Any) -> None:
        try:
            if base.dispatcher_env_vars.NNI_MODE == "resume":
                self.load_checkpoint()
            while not self.stopping:
                command, data = self._channel._receive()
                if command in (None, base.CommandType.Terminate):
                    break
                self.process_command(command, base.load(data) if data else data)
                for queue in (self.default_command_queue, self.assessor_command_queue):
                    while not queue.empty():  # what a custom advisor has sent to itself
                        self.process_command(*queue.get())
        except Exception as error:
            self.report_error(f"{error!r}\n{traceback.format_exc()}")
            raise
        self._channel.disconnect()

    @replace(base.MsgDispatcherBase)
    def handle_ping(self: Any, _data: Any) -> None:
        self.send(base.CommandType.Ping, "")  # tells the manager that all before it is handled


def accept_text_ids(recoverable: ModuleType) -> None:
    """Accept parameter ids that are text.

    NNI compares parameter ids with a number, so Hyperband and BOHB, whose ids are text, die on
    their first result.
    """

    @replace(recoverable.Recoverable)
    def is_created_in_previous_exp(self: Any, param_id: Any) -> bool:
        if isinstance(param_id, int):
            return bool(param_id <= self.recovered_max_param_id)
        return param_id in self.recovered_trial_params


def run_in_this_process(
    config: dict[str, Any], receive: Callable[[], Any], send: Callable[[Any], None]
) -> None:
    """Run a config's tuner and assessor until they are told to end.

    NNI runs them only as a process of their own, which talks to the manager over a websocket.
    """
    from nni import __main__ as tuner_process
    from nni.runtime.tuner_command_channel import channel

    @replace(channel)
    def WsChannelClient(_url: str) -> Any:
        return SimpleNamespace(receive=receive, send=send, connect=tuple, disconnect=tuple)

    settings = {key: value for key, value in config.items() if key != "searchSpace"}
    sys.argv[1:] = ["--exp_params", base64.b64encode(json.dumps(settings).encode()).decode()]
    try:
        tuner_process.main()
    except Exception as error:
        tuner_process.logger.exception(error)
        raise

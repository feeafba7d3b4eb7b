"""Repairs of NNI's Python `Experiment`, which `nnictl` uses too."""

import contextlib
import dataclasses
import logging
import sys
import time
from collections.abc import Iterator
from types import ModuleType, TracebackType
from typing import Any

from trialyard.core.errors import TrialyardError
from trialyard.core.listener import to_print
from trialyard.core.status import SearchStatus
from trialyard.engine.nni_fixes.access import ui_address, with_token
from trialyard.engine.nni_fixes.listing import is_manager
from trialyard.engine.nni_fixes.tools import Function, replace, wrap

_logger = logging.getLogger("nni.experiment")


def hide_traceback() -> None:
    """If the program does not catch our error, show only its message."""
    previous = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not isinstance(error, TrialyardError):
            return previous(kind, error, trace)
        print(f"error: {error}", file=sys.stderr)
        if not hasattr(sys, "ps1"):  # leave an interactive session open
            sys.exit(error.exit_code)

    sys.excepthook = show


@contextlib.contextmanager
def shown_plainly() -> Iterator[None]:
    try:
        yield
    except TrialyardError:
        hide_traceback()
        raise


def as_document(value: Any) -> Any:
    """A config object as the settings of a file, without NNI's validation."""
    if isinstance(value, list | tuple):
        return [as_document(item) for item in value]
    if isinstance(value, dict):
        return {key: as_document(item) for key, item in value.items()}
    if not dataclasses.is_dataclass(value):
        return value
    settings = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if settings.get("name") == "_none_":  # NNI's mark on an algorithm that was never named
        del settings["name"]
        if not settings.get("class_name"):
            return None
    given = {k: v for k, v in settings.items() if v is not None and v is not dataclasses.MISSING}
    return as_document(given)


def check_before_start(module: ModuleType) -> None:
    """NNI starts on a broken config or space, and the tuner dies or searches the wrong thing."""

    @wrap(module.Experiment)
    def start(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        from trialyard.engine.config.findings import Findings
        from trialyard.engine.config.loading import checked_config

        try:
            is_new = self._action == "create" and type(self.config) is module.ExperimentConfig
            if is_new and not hasattr(self.config, "_is_checked"):  # as nnictl's are
                findings = Findings("experiment.config")
                document = as_document(self.config)
                checked = checked_config(document, self.config._base_path, findings)
                vars(self.config).update(vars(checked))
                for warning in findings.warnings:
                    _logger.warning(warning)
            original(self, *args, **kwargs)
        except TrialyardError:
            module.atexit.unregister(self.stop)
            hide_traceback()
            raise

    @wrap(module.Experiment)
    def update_search_space(original: Function, self: Any, value: Any) -> None:
        from trialyard.engine.config.algorithms import check_edited_space
        from trialyard.engine.config.findings import Findings

        with shown_plainly():
            config = self.get_experiment_profile()["params"]
            check_edited_space(value, config, Findings("the new space"))
        original(self, value)


def check_new_limits(module: ModuleType) -> None:
    """`update_max_trial_number` and its like store any value, and then no resume accepts it."""

    @wrap(module.Experiment)
    def _update_experiment_profile(original: Function, self: Any, key: str, value: Any) -> None:
        from trialyard.engine.config.loading import check_update

        if key != "searchSpace":
            with shown_plainly():
                check_update(key, value)
        original(self, key, value)


def describe_every_trial(data: ModuleType) -> None:
    """`list_trial_jobs` raises a TypeError for a waiting trial, which has no start time, and for
    one that a user added, which older experiments have stored without an index."""

    @wrap(data.TrialHyperParameters, "__init__")
    def read(original: Function, self: Any, *args: Any, **fields: Any) -> None:
        known = {key: fields[key] for key in fields.keys() & self.__dataclass_fields__.keys()}
        original(self, *args, **({} if args else {"parameter_index": 0}) | known)

    @wrap(data.TrialJob, "__init__")
    def build(original: Function, self: Any, *args: Any, **fields: Any) -> None:
        original(self, *args, **({} if args else {"startTime": -1}) | fields)


def show_true_address(module: ModuleType) -> None:
    """NNI lists an address on every interface, and none with the URL prefix or a token."""

    @replace(module.Experiment)
    def _start_nni_manager(
        self: Any,
        port: int,
        debug: bool,
        run_mode: Any = module.RunMode.Background,
        tuner_command_channel: str | None = None,
        tags: list[str] | None = None,
    ) -> None:
        self._proc = module.launcher.start_experiment(
            self._action,
            self.id,
            self.config.canonical_copy(),
            port,
            debug,
            run_mode,
            self.url_prefix,
            tuner_command_channel,
            tags,
        )
        self.port = port
        address = ui_address(port, (self.url_prefix or "").strip("/"))
        if with_token(address) == address:
            _logger.info("Web portal URLs: ${CYAN}%s", address)
        else:  # the logger also writes to the experiment's log
            print(f"Web portal URLs: {to_print(with_token(address))}", flush=True)


def notice_the_end(module: ModuleType) -> None:
    """NNI sees the end of a search up to 10 s late, never says why it failed, and shows a traceback
    when it was stopped from elsewhere."""

    @replace(module.Experiment)
    def _wait_completion(self: Any) -> bool:
        while True:
            try:
                state = module.rest.get(self.port, "/check-status", self.url_prefix)
            except module.rest.requests.ConnectionError:
                manager, self._proc = self._proc, None
                if was_killed := bool(manager and manager.wait()):
                    _logger.error("The manager died. Go on with: nnictl resume %s", self.id)
                return not was_killed
            for error in state["errors"]:
                _logger.error("%s", error)
            if (status := SearchStatus(state["status"])) is not SearchStatus.RUNNING:
                return status is not SearchStatus.ERROR
            time.sleep(0.25)


def stop_only_its_own(module: ModuleType) -> None:
    """If the manager has already ended, `stop` shows a traceback, or stops whichever experiment
    has its port now."""

    @wrap(module.Experiment)
    def _stop_nni_manager(original: Function, self: Any) -> None:
        if self._proc is not None and not is_manager(self._proc.pid, self.id):
            self._proc = None
        original(self)


def read_spaces_as_meant(config: ModuleType) -> None:
    """NNI reads `1e-3` as text and broken JSON as YAML, and cannot resume once the file is gone."""

    @wrap(config.ExperimentConfig)
    def _canonicalize(original: Function, self: Any, parents: Any) -> None:
        # Only a stored config has both, and then the stored space is the one in use.
        if self.search_space is not None:
            self.search_space_file = None
        original(self, parents)

    @replace(config)
    def _load_search_space_file(path: str) -> Any:
        from trialyard.engine.config.files import read_document
        from trialyard.engine.config.findings import Findings

        return read_document(config.Path(path), Findings(path))

    def load(cls: Any, path: Any) -> Any:
        from trialyard.engine.config.files import read_document
        from trialyard.engine.config.findings import Findings

        document = read_document(config.Path(path), Findings(str(path)), is_config=True)
        config.utils.set_base_path(config.Path(path).parent)
        try:
            return cls(**document)
        finally:
            config.utils.unset_base_path()

    config.ExperimentConfig.load = classmethod(load)

"""Repairs of NNI's Python `Experiment` and its config, which `nnictl` uses too."""

import contextlib
import dataclasses
import logging
import os
import sqlite3
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import DATABASE
from trialyard.core.listener import to_print
from trialyard.core.status import SearchStatus
from trialyard.engine.nni_fixes.access import ui_address, with_token
from trialyard.engine.nni_fixes.hook import Function, replace, wrap
from trialyard.engine.nni_fixes.registries import is_manager
from trialyard.results.folders import refuse_in_use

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
    """Hide the traceback of our error, if one is raised within."""
    try:
        yield
    except TrialyardError:
        hide_traceback()
        raise


def as_document(value: Any) -> Any:
    """Return a config object as the settings of a file, without NNI's validation."""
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
    """Check the config and each new space.

    NNI starts on a broken config or space, and the tuner dies or searches the wrong thing.
    """

    @wrap(module.Experiment)
    def start(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        from trialyard.engine.config.files import Findings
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
        from trialyard.engine.config.files import Findings

        with shown_plainly():
            config = self.get_experiment_profile()["params"]
            check_edited_space(value, config, Findings("the new space"))
        original(self, value)


def check_new_limits(module: ModuleType) -> None:
    """Check a new limit before it is stored.

    `update_max_trial_number` and its like store any value, and then no resume accepts it.
    """

    @wrap(module.Experiment)
    def _update_experiment_profile(original: Function, self: Any, key: str, value: Any) -> None:
        from trialyard.engine.config.loading import check_update

        if key != "searchSpace":
            with shown_plainly():
                check_update(key, value)
        original(self, key, value)


def describe_every_trial(data: ModuleType) -> None:
    """Let trials be listed whatever fields they lack.

    `list_trial_jobs` raises a TypeError for a waiting trial, which has no start time, and for one
    that a user added, which older experiments have stored without an index.
    """

    @wrap(data.TrialHyperParameters, "__init__")
    def read(original: Function, self: Any, *args: Any, **fields: Any) -> None:
        known = {key: fields[key] for key in fields.keys() & self.__dataclass_fields__.keys()}
        original(self, *args, **({} if args else {"parameter_index": 0}) | known)

    @wrap(data.TrialJob, "__init__")
    def build(original: Function, self: Any, *args: Any, **fields: Any) -> None:
        original(self, *args, **({} if args else {"startTime": -1}) | fields)


def show_true_address(module: ModuleType) -> None:
    """Print the one address at which the web UI answers.

    NNI lists an address on every interface, and none with the URL prefix or a token.
    """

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
    """Make `Experiment.run` end with its search, and say why it failed.

    NNI sees the end of a search up to 10 s late, never says why it failed, and shows a traceback
    when it was stopped from elsewhere.
    """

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
    """Make `stop` leave other experiments alone.

    If the manager has already ended, `stop` shows a traceback, or stops whichever experiment has
    its port now.
    """

    @wrap(module.Experiment)
    def _stop_nni_manager(original: Function, self: Any) -> None:
        if self._proc is not None and not is_manager(self._proc.pid, self.id):
            self._proc = None
        original(self)


def read_spaces_as_meant(config: ModuleType) -> None:
    """Read configs and spaces with our own reader.

    NNI reads `1e-3` as text and broken JSON as YAML, and cannot resume once the file is gone.
    """

    @wrap(config.ExperimentConfig)
    def _canonicalize(original: Function, self: Any, parents: Any) -> None:
        # Only a stored config has both, and then the stored space is the one in use.
        if self.search_space is not None:
            self.search_space_file = None
        original(self, parents)

    @replace(config)
    def _load_search_space_file(path: str) -> Any:
        from trialyard.engine.config.files import Findings, read_document

        return read_document(config.Path(path), Findings(path))

    def load(cls: Any, path: Any) -> Any:
        from trialyard.engine.config.files import Findings, read_document

        document = read_document(config.Path(path), Findings(str(path)), is_config=True)
        config.utils.set_base_path(config.Path(path).parent)
        try:
            return cls(**document)
        finally:
            config.utils.unset_base_path()

    config.ExperimentConfig.load = classmethod(load)


_LIMITS = ("max_trial_number", "max_experiment_duration", "max_trial_duration", "trial_concurrency")


def stored_config(folder: Path) -> dict[str, Any]:
    """Return the config in an experiment's database, or raise InputError."""
    from nni.tools.nnictl.config_utils import Config

    if not (database := folder / DATABASE).is_file():
        raise InputError(f"there is no {database}")
    try:
        return Config(folder.name, str(folder.parent)).get_config()
    except (sqlite3.Error, TypeError):
        raise InputError(f"{database} is damaged, or its experiment never started") from None


def resume_with_the_scripts_config(module: ModuleType) -> None:
    """Resume with the limits and the space that the script gives now.

    A resume ignores the script's new budget and space. For an experiment that is still up, it says
    that the config failed to load.
    """

    @wrap(module.Experiment)
    def load_checkpoint(original: Function, self: Any) -> None:
        entry = module.Experiments().get_all_experiments().get(self.id, {})
        self.url_prefix = self.url_prefix or entry.get("prefixUrl")
        with shown_plainly():
            if entry.get("logDir"):
                refuse_in_use(Path(os.path.expanduser(entry["logDir"]), self.id))
            if type(self.config) is not module.ExperimentConfig:
                return original(self)
            parent = self.config.experiment_working_directory
            if (
                entry.get("logDir")
                and parent == module.ExperimentConfig.experiment_working_directory
            ):
                parent = self.config.experiment_working_directory = entry["logDir"]
            folder = Path(self.config._base_path, os.path.expanduser(parent), self.id)
            _complete(self.config, module.ExperimentConfig(**stored_config(folder)))


def _complete(config: Any, stored: Any) -> None:
    """Fill in what the script leaves unset from the stored config, and check what it changes."""
    from nni.experiment.config.utils import camel_case

    from trialyard.engine.config.algorithms import check_edited_space
    from trialyard.engine.config.files import Findings, read_document
    from trialyard.engine.config.loading import check_values

    findings, given = Findings("experiment.config"), as_document(config)
    for name in (*_LIMITS, "trial_command"):
        if name not in given:
            setattr(config, name, getattr(stored, name))
    for role in ("tuner", "assessor"):
        if _differs(given.get(role), as_document(getattr(stored, role))):
            _logger.warning("A resume keeps the stored %s. For another, use a new id.", role)
    config.tuner, config.assessor, config.advisor = stored.tuner, stored.assessor, stored.advisor

    space = given.get("search_space")
    if space is None and (file := given.get("search_space_file")):
        space = read_document(Path(config._base_path, os.path.expanduser(file)), findings)
    config.search_space = stored.search_space if space is None else space
    check_values({camel_case(name): given[name] for name in _LIMITS if name in given}, findings)
    if config.search_space != stored.search_space:
        tuner = as_document(stored.tuner or stored.advisor) or {}
        check_edited_space(space, {"tuner": {camel_case(k): v for k, v in tuner.items()}}, findings)
    findings.raise_errors()
    for warning in findings.warnings:
        _logger.warning("%s", warning)


def _differs(given: dict[str, Any] | None, stored: dict[str, Any] | None) -> bool:
    """Return whether the script names another algorithm or other arguments than are stored.

    The checks add arguments, such as a seed, and resolve paths before a config is stored.
    """
    if not (given and stored):
        return bool(given)
    arguments = given.get("class_args", {}) | {"warm_start": None}
    kept = stored.get("class_args", {}) | {"warm_start": None}
    names = [str(one.get("name") or one.get("class_name")).lower() for one in (given, stored)]
    return names[0] != names[1] or kept | arguments != kept


def drop_password_warning(_: ModuleType) -> None:
    """Drop NNI's warning that its web UI shows an SSH password, which ours masks."""
    warnings.filterwarnings("ignore", "SSH password will be exposed", module=r"nni\.")


def allow_spreading_over_gpus(local: ModuleType) -> None:
    """Accept `maxTrialNumberPerGpu` without `trialGpuNumber`, which NNI has no meaning for.

    Our scheduler then gives each trial the least used card, and lets none wait.
    """

    @wrap(local.LocalConfig)
    def _validate_canonical(original: Function, self: Any) -> None:
        given = self.max_trial_number_per_gpu
        if self.trial_gpu_number is None and type(given) is int and given > 1:
            self.max_trial_number_per_gpu = 1
        try:
            original(self)
        finally:
            self.max_trial_number_per_gpu = given


def need_no_manager_address(config: ModuleType) -> None:
    """Let a remote config do without this machine's address.

    NNI asks that machines can reach this one, and fails on a network without a default route. Our
    trials report through a tunnel.
    """

    @wrap(config.ExperimentConfig)
    def _canonicalize(original: Function, self: Any, parents: Any) -> None:
        if self.nni_manager_ip is not None:
            return original(self, parents)
        self.nni_manager_ip = ""  # NNI looks for an address only if this is None
        try:
            return original(self, parents)
        finally:
            for section in (self, self.training_service):
                if getattr(section, "nni_manager_ip", None) == "":
                    section.nni_manager_ip = None

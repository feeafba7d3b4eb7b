"""Repairs of `Experiment.resume`, `run_or_resume` and `view`."""

import os
import sqlite3
from pathlib import Path
from types import ModuleType
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.files import DATABASE
from trialyard.engine.nni_fixes.experiment import _logger, as_document, shown_plainly
from trialyard.engine.nni_fixes.tools import Function, wrap
from trialyard.results.activity import refuse_in_use

_LIMITS = ("max_trial_number", "max_experiment_duration", "max_trial_duration", "trial_concurrency")


def stored_config(folder: Path) -> dict[str, Any]:
    from nni.tools.nnictl.config_utils import Config

    if not (database := folder / DATABASE).is_file():
        raise InputError(f"there is no {database}")
    try:
        return Config(folder.name, str(folder.parent)).get_config()
    except (sqlite3.Error, TypeError):
        raise InputError(f"{database} is damaged, or its experiment never started") from None


def resume_with_the_scripts_config(module: ModuleType) -> None:
    """A resume ignores the script's new budget and space. For an experiment that is still up, it
    says that the config failed to load."""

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
    """What the script leaves unset keeps its stored value. What it changes is checked."""
    from nni.experiment.config.utils import camel_case

    from trialyard.engine.config.algorithms import check_edited_space
    from trialyard.engine.config.files import read_document
    from trialyard.engine.config.findings import Findings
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
    """The checks add arguments, such as a seed, and resolve paths before a config is stored."""
    if not (given and stored):
        return bool(given)
    arguments = given.get("class_args", {}) | {"warm_start": None}
    kept = stored.get("class_args", {}) | {"warm_start": None}
    names = [str(one.get("name") or one.get("class_name")).lower() for one in (given, stored)]
    return names[0] != names[1] or kept | arguments != kept

"""Repairs of `nnictl create`, `resume` and `view`."""

import logging
import os
from argparse import Namespace
from pathlib import Path
from types import ModuleType
from typing import Any

from trialyard.core.errors import InputError, suggest
from trialyard.core.files import DATABASE
from trialyard.core.status import SearchStatus
from trialyard.engine.nni_fixes.reopening import stored_config
from trialyard.engine.nni_fixes.tools import Function, wrap
from trialyard.results.activity import refuse_in_use

_logger = logging.getLogger("nni.nnictl")


def _start(launcher: ModuleType, experiment: Any, args: Namespace) -> None:
    if args.foreground:
        experiment.start(args.port, args.debug, launcher.RunMode.Foreground)
        if not experiment._wait_completion():
            raise SystemExit(1)
        if experiment._proc:  # else it was stopped
            _logger.info(
                "The search is done. For more: trialyard resume %s --more N", experiment.id
            )
    else:
        experiment.start(args.port, args.debug, launcher.RunMode.Detach)
        _logger.info('To stop the experiment run "nnictl stop %s"', experiment.id)


def create_checked(launcher: ModuleType) -> None:
    """`create` shows a traceback for a bad config, and in the foreground exits 0 on an error."""

    @wrap(launcher)
    def create_experiment(original: Function, args: Namespace) -> None:
        from trialyard.engine.config.files import read_document
        from trialyard.engine.config.findings import Findings
        from trialyard.engine.config.loading import config_from

        findings = Findings(str(Path(args.config)))
        document = read_document(Path(args.config), findings, is_config=True)
        config = config_from(document, findings)
        for warning in findings.warnings:
            _logger.warning("%s", warning)
        config._is_checked = True
        experiment = launcher.Experiment(config)
        experiment.url_prefix = args.url_prefix
        _start(launcher, experiment, args)


def _stopped_experiment(launcher: ModuleType, args: Namespace) -> Any:
    """The experiment to resume or view, or None if it is one of NNI 1."""
    from nni.tools.nnictl.config_utils import Experiments
    from nni.tools.nnictl.nnictl_utils import update_experiment

    update_experiment()
    listed = Experiments().get_all_experiments()
    entry = listed.get(args.id, {})
    if entry.get("status", SearchStatus.STOPPED) != SearchStatus.STOPPED:
        refuse_in_use(Path(entry["logDir"], args.id).expanduser())
        raise InputError(
            f"{args.id} is still up ({entry['status']}); first run: nnictl stop {args.id}"
        )
    if not (args.experiment_dir or entry):
        hint = suggest(args.id, listed) if listed else "there are none"
        raise InputError(f"unknown experiment {args.id!r}; {hint}")
    parent = os.path.abspath(os.path.expanduser(args.experiment_dir or entry["logDir"]))
    refuse_in_use(Path(parent, args.id))
    database = Path(parent, args.id, DATABASE)
    if not database.is_file():
        raise InputError(
            f"there is no {database}; --experiment_dir names the folder that holds {args.id}"
        )
    stored = stored_config(Path(parent, args.id))
    if stored.get("trainingServicePlatform"):
        return None
    stored["experimentWorkingDirectory"] = parent  # it may have been moved
    if not hasattr(args, "foreground"):  # only viewed, so its code may be gone
        for section in (stored, *(part for part in stored.values() if isinstance(part, dict))):
            section.update(
                {key: parent for key in section if key.lower().endswith("codedirectory")}
            )
    experiment = launcher.Experiment(launcher.ExperimentConfig(**stored), id=args.id)
    experiment.url_prefix = entry.get("prefixUrl")
    return experiment


def reopen_safely(launcher: ModuleType) -> None:
    """`resume` and `view` crash on an unknown id, ignore that a folder has moved, and can start a
    second manager on one database. `resume --foreground` stops the experiment at once."""

    @wrap(launcher)
    def resume_experiment(original: Function, args: Namespace) -> None:
        experiment = _stopped_experiment(launcher, args)
        if experiment is None or type(experiment.config) is not launcher.ExperimentConfig:
            return original(args)
        experiment._action = "resume"
        _start(launcher, experiment, args)

    @wrap(launcher)
    def view_experiment(original: Function, args: Namespace) -> None:
        experiment = _stopped_experiment(launcher, args)
        if experiment is None or type(experiment.config) is not launcher.ExperimentConfig:
            return original(args)
        experiment._action = "view"
        experiment.start(args.port, False, launcher.RunMode.Detach)

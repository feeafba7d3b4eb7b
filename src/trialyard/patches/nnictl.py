"""Repairs of the `nnictl` commands that act on an existing experiment."""

import sys
from argparse import Namespace
from pathlib import Path
from types import ModuleType
from typing import Any

from trialyard.core.status import SearchStatus
from trialyard.errors import TrialyardError
from trialyard.patches.access import with_token
from trialyard.patches.tools import Function, replace, wrap

_printed_errors: list[Any] = []


def count_errors(common_utils: ModuleType) -> None:
    @wrap(common_utils)
    def print_error(original: Function, *content: Any) -> None:
        _printed_errors.append(content)
        original(*content)


def exit_truthfully(nnictl: ModuleType) -> None:
    """nnictl prints an error and exits 0, or shows a traceback for a wrong argument."""

    @replace(nnictl)
    def parse_args() -> None:
        args = nnictl.get_parser().parse_args()
        try:
            args.func(args)
        except KeyboardInterrupt:
            sys.exit(130)
        except (TrialyardError, ValueError, OSError) as error:
            if getattr(args, "debug", False) and not isinstance(error, TrialyardError):
                raise
            print(f"error: {error}", file=sys.stderr)
            sys.exit(getattr(error, "exit_code", 2 if isinstance(error, ValueError) else 1))
        if _printed_errors and not _was_already_stopped(nnictl, args):
            sys.exit(1)


def _was_already_stopped(nnictl: ModuleType, args: Namespace) -> bool:
    from nni.tools.nnictl.config_utils import Experiments

    if args.func is not nnictl.stop_experiment:
        return False
    return not args.id or args.id in Experiments().get_all_experiments()


def listed_entry(args: Namespace, running: bool = True) -> dict[str, Any]:
    from nni.tools.nnictl import nnictl_utils, url_utils

    experiment_id = nnictl_utils.get_config_filename(args)
    entry: dict[str, Any] = nnictl_utils.Experiments().get_all_experiments()[experiment_id]
    if running and entry["status"] == SearchStatus.STOPPED:
        raise TrialyardError(
            f"{experiment_id} is stopped; open it with `nnictl view {experiment_id}` "
            f"or `nnictl resume {experiment_id}`"
        )
    if entry.get("prefixUrl"):
        url_utils.set_prefix_url(entry["prefixUrl"])
    return entry


def ask_manager(entry: dict[str, Any], api: str) -> Any:
    from nni.experiment import rest

    return rest.get(entry["port"], api, entry.get("prefixUrl"))


def reach_the_right_manager(utils: ModuleType) -> None:
    """Commands for a stopped experiment go to whichever one now has its port, and none knows of a
    URL prefix."""

    def guarded(original: Function, args: Namespace) -> Any:
        listed_entry(args)
        return original(args)

    for name in ("trial_kill", "list_experiment", "experiment_status", "log_trial"):
        wrap(utils, name)(guarded)


def update_the_right_manager(updater: ModuleType) -> None:
    """The same for updates, which also claim success when a failed experiment will not go on."""

    def guarded(original: Function, args: Namespace, *change: Any) -> Any:
        status = listed_entry(args)["status"]
        result = original(args, *change)
        if status == SearchStatus.ERROR:
            raise TrialyardError("stored, but the experiment has failed; stop and resume it")
        return result

    for name in ("update_experiment_profile", "import_data"):
        wrap(updater, name)(guarded)


def check_new_space(updater: ModuleType) -> None:
    """`update searchspace` reads only JSON, and passes on a space that kills the tuner."""

    @replace(updater)
    def update_searchspace(args: Namespace) -> None:
        from trialyard.config.edited_space import check_edited_space
        from trialyard.config.files import read_document
        from trialyard.config.findings import Findings

        findings = Findings(args.filename)
        space = read_document(Path(args.filename), findings)
        check_edited_space(
            space, ask_manager(listed_entry(args), "/experiment")["params"], findings
        )
        for warning in findings.warnings:
            updater.print_warning(warning)
        if not updater.update_experiment_profile(args, "searchSpace", space):
            raise TrialyardError("the manager refused the new space")
        updater.print_normal("Update searchSpace success!")


def find_logs_and_address(utils: ModuleType) -> None:
    """`log stdout` and `log stderr` ignore a custom working directory, and `webui url` is empty."""

    @replace(utils)
    def log_internal(args: Namespace, filetype: str) -> None:
        entry = listed_entry(args, running=False)
        log = Path(entry["logDir"], entry["id"], "log", f"nnictl_{filetype}.log")
        print(log if args.path else utils.check_output_command(log, args.head, args.tail))

    @replace(utils)
    def webui_url(args: Namespace) -> None:
        utils.print_normal("Web UI url:", *map(with_token, listed_entry(args)["webuiUrl"]))

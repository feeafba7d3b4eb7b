"""Repairs of `nnictl` itself, and of its commands that show or change a running experiment."""

import csv
import io
import json
import math
import sqlite3
import sys
from argparse import Namespace
from http import HTTPStatus
from pathlib import Path
from types import ModuleType
from typing import Any

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import write_output
from trialyard.core.status import SearchStatus, Status
from trialyard.core.text import counted, parse_duration, spreadsheet_text
from trialyard.engine.nni_fixes.access import with_token
from trialyard.engine.nni_fixes.hook import Function, replace, wrap
from trialyard.results.experiment import open_experiment

_printed_errors: list[Any] = []


def count_errors(common_utils: ModuleType) -> None:
    """Note each error that nnictl prints, so that it can exit with a failure."""

    @wrap(common_utils)
    def print_error(original: Function, *content: Any) -> None:
        _printed_errors.append(content)
        original(*content)


def exit_truthfully(nnictl: ModuleType) -> None:
    """Give nnictl true exit codes and plain messages.

    nnictl prints an error and exits 0, or shows a traceback for a wrong argument.
    """

    @replace(nnictl)
    def parse_args() -> None:
        args = nnictl.get_parser().parse_args()
        try:
            args.func(args)
        except KeyboardInterrupt:
            sys.exit(130)
        except (TrialyardError, ValueError, OSError, sqlite3.Error) as error:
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
    """Return the entry in NNI's list of the experiment that the command names."""
    from nni.tools.nnictl import nnictl_utils

    experiment_id = nnictl_utils.get_config_filename(args)
    entry: dict[str, Any] = nnictl_utils.Experiments().get_all_experiments()[experiment_id]
    if running and entry["status"] == SearchStatus.STOPPED:
        raise TrialyardError(
            f"{experiment_id} is stopped; open it with `nnictl view {experiment_id}` "
            f"or `nnictl resume {experiment_id}`"
        )
    _use_prefix(entry)
    return entry


def _use_prefix(entry: dict[str, Any]) -> None:
    """Set the URL prefix for requests. NNI's own setter adds to the one that was set before."""
    from nni.tools.nnictl import url_utils

    prefix = entry.get("prefixUrl")
    url_utils.API_ROOT_URL = f"/{prefix}/api/v1/nni" if prefix else "/api/v1/nni"


def ask_manager(entry: dict[str, Any], api: str) -> Any:
    """Return the answer of a listed experiment's manager to a GET request."""
    from nni.experiment import rest

    return rest.get(entry["port"], api, entry.get("prefixUrl"))


def reach_the_right_manager(utils: ModuleType) -> None:
    """Send each command to its own experiment's manager, or refuse it.

    Commands for a stopped experiment go to whichever one now has its port, and none knows of a URL
    prefix.
    """

    def guarded(original: Function, args: Namespace) -> Any:
        listed_entry(args)
        return original(args)

    for name in ("trial_kill", "list_experiment", "experiment_status", "log_trial"):
        wrap(utils, name)(guarded)

    @wrap(utils)
    def check_rest_server_quick(original: Function, port: int) -> Any:  # `top` asks each manager
        for entry in utils.Experiments().get_all_experiments().values():
            if entry.get("port") == port and entry.get("status") != SearchStatus.STOPPED:
                _use_prefix(entry)
        return original(port)


def update_the_right_manager(updater: ModuleType) -> None:
    """Send each update to its own experiment's manager, or refuse it.

    NNI also claims success when a failed experiment will not go on, and hides why the manager has
    refused a change.
    """

    @wrap(updater)
    def rest_put(original: Function, *arguments: Any) -> Any:
        response = original(*arguments)
        if response is not None and response.status_code == HTTPStatus.INTERNAL_SERVER_ERROR:
            raise InputError(response.json()["error"])
        return response

    def guarded(original: Function, args: Namespace, *change: Any) -> Any:
        status = listed_entry(args)["status"]
        result = original(args, *change)
        if status == SearchStatus.ERROR:
            raise TrialyardError("stored, but the experiment has failed; stop and resume it")
        return result

    for name in ("update_experiment_profile", "import_data"):
        wrap(updater, name)(guarded)


def check_new_space(updater: ModuleType) -> None:
    """Check a new space before it is sent.

    `update searchspace` reads only JSON, and passes on a space that kills the tuner.
    """

    @replace(updater)
    def update_searchspace(args: Namespace) -> None:
        from trialyard.engine.config.algorithms import check_edited_space
        from trialyard.engine.config.files import Findings, read_document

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


def check_other_updates(updater: ModuleType) -> None:
    """Check durations and imported results before they are sent.

    `update duration` crashes on `1.5h`, which a config may have, and stores `0s`, which none may.
    `experiment import` takes any JSON, and never says that it is done.
    """

    @replace(updater)
    def parse_time(typed: str) -> int:
        return math.ceil(parse_duration("--value", typed))

    @replace(updater)
    def load_imported_data(path: str) -> str:
        try:
            results = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON: {error}") from None
        if not (isinstance(results, list) and all(isinstance(one, dict) for one in results)):
            raise InputError(f'{path} must be a list of {{"parameter": ..., "value": ...}}')
        return json.dumps(results)

    @wrap(updater)
    def import_data_to_restful_server(original: Function, args: Namespace, content: str) -> Any:
        if response := original(args, content):
            updater.print_normal(f"Imported {counted(len(json.loads(content)), 'result')}.")
        return response


def find_logs_and_address(utils: ModuleType) -> None:
    """Make nnictl find an experiment's logs and address.

    `log stdout` and `log stderr` ignore a custom working directory, and `webui url` is empty.
    """

    @replace(utils)
    def log_internal(args: Namespace, filetype: str) -> None:
        entry = listed_entry(args, running=False)
        log = Path(entry["logDir"], entry["id"], "log", f"nnictl_{filetype}.log")
        print(log if args.path else utils.check_output_command(log, args.head, args.tail))

    @replace(utils)
    def webui_url(args: Namespace) -> None:
        utils.print_normal("Web UI url:", *map(with_token, listed_entry(args)["webuiUrl"]))


_WITH_A_RESULT = (Status.SUCCEEDED, Status.DIVERGED)


def rank_trials(utils: ModuleType) -> None:
    """List the trials by the search's own ranking.

    `trial ls --head` always sorts downwards, may put NaN first, and crashes on mixed metrics.
    """

    @replace(utils)
    def trial_ls(args: Namespace) -> Any:
        counts = [count for count in (args.head, args.tail) if count is not None]
        if len(counts) > 1 or min(counts, default=1) < 1:
            raise InputError("give either --head or --tail, with a number above 0")
        entry = listed_entry(args)
        trials = ask_manager(entry, "/trial-jobs")
        if counts:
            experiment = open_experiment(Path(entry["logDir"], entry["id"]))
            ranked = [one.id for one in experiment.ranked() if one.status in _WITH_A_RESULT]
            by_id = {trial["trialJobId"]: trial for trial in trials}
            trials = [by_id[id_] for id_ in ranked if id_ in by_id]
            trials = trials[: args.head] if args.head else trials[::-1][: args.tail]
        trials = [utils.convert_time_stamp_to_date(trial) for trial in trials]
        print(json.dumps(trials, indent=4, sort_keys=True, separators=(",", ":")))
        return trials


def _as_csv(records: list[dict[str, Any]]) -> str:
    rows = []
    for record in records:
        metric = json.loads(record["value"])
        row = dict(record["parameter"])
        for name, value in (metric if isinstance(metric, dict) else {"reward": metric}).items():
            row[f"metrics.{name}" if name in row else name] = value
        if "intermediate" in record:
            row["intermediate"] = f"[{','.join(record['intermediate'])}]"
        row["trialJobId"] = record["trialJobId"]
        rows.append({spreadsheet_text(name): spreadsheet_text(cell) for name, cell in row.items()})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def export_whole(utils: ModuleType) -> None:
    """Export results with true curves and steady columns, atomically.

    `export` lists the final result among the intermediate ones, shuffles its columns, and writes
    over its file in place.
    """

    @replace(utils)
    def export_trials_data(args: Namespace) -> None:
        entry = listed_entry(args)
        records = ask_manager(entry, "/export-data")
        if not records and args.type == "csv":
            raise TrialyardError("no trial has a final result yet")
        if args.intermediate:
            curves = {r["trialJobId"]: r.setdefault("intermediate", []) for r in records}
            for metric in ask_manager(entry, "/metric-data?type=PERIODICAL"):
                curves.get(metric["trialJobId"], []).append(json.loads(metric["data"]))
        text = _as_csv(records) if args.type == "csv" else json.dumps(records)
        write_output(Path(args.path), [text.encode()])


def explain_bad_algorithms(management: ModuleType) -> None:
    """Say what is wrong with an algorithm that cannot be registered.

    `algo register` shows a traceback for a missing key or class.
    """

    @wrap(management)
    def read_reg_meta_list(original: Function, path: str) -> Any:
        try:
            return original(path)
        except (AssertionError, AttributeError):
            raise InputError(
                f"{path} needs algoType (tuner, assessor or advisor), builtinName and className"
            ) from None

    @wrap(management)
    def verify_algo_import(original: Function, meta: Any) -> None:
        try:
            original(meta)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"cannot import {meta.class_name}: {error}") from None


def clean_any_config(utils: ModuleType) -> None:
    """Make `platform clean` say what it does with a config of NNI 2 or 3.

    `platform clean` reads only NNI 1's configs, and exits 0 with `platform None` for others.
    """

    @wrap(utils)
    def platform_clean(original: Function, args: Namespace) -> None:
        from trialyard.engine.config.files import Findings, read_document

        config = read_document(Path(args.config), Findings(args.config), is_config=True)
        if isinstance(config, dict) and "trainingServicePlatform" in config:
            return original(args)
        service = config.get("trainingService") if isinstance(config, dict) else None
        if not (isinstance(service, dict) and service.get("platform") == "local"):
            raise InputError("NNI cleans other machines only from a config in NNI 1's format")
        utils.print_normal("The local platform keeps nothing outside its experiments.")


def refuse_what_is_gone(nnictl: ModuleType) -> None:
    """Refuse the commands that cannot work.

    NNI 3.0 still offers two commands whose parts it no longer ships. `ss_gen` runs a whole training
    and exits 0 with nothing; `jupyter-extension` leaves half an installation.
    """

    @replace(nnictl)
    def search_space_auto_gen(_: Namespace) -> None:
        raise TrialyardError("NNI 3.0 cannot generate a space; write one, or use trialyard sweep")

    @replace(nnictl)
    def _jupyter_install(_: Namespace) -> None:
        raise TrialyardError("NNI 3.0 ships no JupyterLab extension; use the web UI")

    @wrap(nnictl)
    def _jupyter_uninstall(original: Function, args: Namespace) -> None:
        try:
            original(args)
        except (ImportError, FileNotFoundError):
            raise TrialyardError("the JupyterLab extension is not installed") from None

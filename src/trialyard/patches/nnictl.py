"""Repairs of the `nnictl` commands that act on an existing experiment."""

import csv
import io
import json
import sys
from argparse import Namespace
from pathlib import Path
from types import ModuleType
from typing import Any

from trialyard.errors import InputError, TrialyardError
from trialyard.files import atomic_write
from trialyard.patches.access import with_token
from trialyard.patches.tools import Function, replace, wrap
from trialyard.search.scores import direction_of, score_of, worst_if_diverged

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


def _entry(args: Namespace, running: bool = True) -> dict[str, Any]:
    from nni.tools.nnictl import nnictl_utils, url_utils

    experiment_id = nnictl_utils.get_config_filename(args)
    entry: dict[str, Any] = nnictl_utils.Experiments().get_all_experiments()[experiment_id]
    if running and entry["status"] == "STOPPED":
        raise TrialyardError(
            f"{experiment_id} is stopped; open it with `nnictl view {experiment_id}` "
            f"or `nnictl resume {experiment_id}`"
        )
    if entry.get("prefixUrl"):
        url_utils.set_prefix_url(entry["prefixUrl"])
    return entry


def _get(entry: dict[str, Any], api: str) -> Any:
    from nni.experiment import rest

    return rest.get(entry["port"], api, entry.get("prefixUrl"))


def reach_the_right_manager(module: ModuleType) -> None:
    """Commands for a stopped experiment go to whichever one now has its port, and none knows of a
    URL prefix."""

    def guarded(original: Function, args: Namespace, *more: Any) -> Any:
        _entry(args)
        return original(args, *more)

    reading = ("trial_kill", "list_experiment", "experiment_status", "log_trial")
    changing = ("update_experiment_profile", "import_data")
    for guarded.__name__ in changing if module.__name__.endswith("updater") else reading:
        wrap(module)(guarded)


def check_new_space(updater: ModuleType) -> None:
    """`update searchspace` reads only JSON, and passes on a space that kills the tuner."""

    @replace(updater)
    def update_searchspace(args: Namespace) -> None:
        from trialyard.config.edited_space import check_edited_space
        from trialyard.config.files import read_document
        from trialyard.config.findings import Findings

        findings = Findings(args.filename)
        space = read_document(Path(args.filename), findings)
        check_edited_space(space, _get(_entry(args), "/experiment")["params"], findings)
        for warning in findings.warnings:
            updater.print_warning(warning)
        if not updater.update_experiment_profile(args, "searchSpace", space):
            raise TrialyardError("the manager refused the new space")
        updater.print_normal("Update searchSpace success!")


def rank_trials(utils: ModuleType) -> None:
    """`trial ls --head` always sorts downwards, may put NaN first, and crashes on mixed metrics."""

    @replace(utils)
    def trial_ls(args: Namespace) -> Any:
        counts = [count for count in (args.head, args.tail) if count is not None]
        if len(counts) > 1 or min(counts, default=1) < 1:
            raise InputError("give either --head or --tail, with a number above 0")
        entry = _entry(args)
        trials = _get(entry, "/trial-jobs")
        if counts:
            direction = direction_of(_get(entry, "/experiment")["params"]) or "maximize"
            finals = [
                (t, t["finalMetricData"][0]["data"]) for t in trials if "finalMetricData" in t
            ]
            metrics = [(trial, json.loads(json.loads(text))) for trial, text in finals]
            scores = [(t, score_of(worst_if_diverged(metric, direction))) for t, metric in metrics]
            scored = [(trial, score) for trial, score in scores if score is not None]
            scored.sort(
                key=lambda pair: pair[1], reverse=(direction == "maximize") == bool(args.head)
            )
            trials = [trial for trial, _ in scored[: counts[0]]]
        trials = [utils.convert_time_stamp_to_date(trial) for trial in trials]
        print(json.dumps(trials, indent=4, sort_keys=True, separators=(",", ":")))
        return trials


def _as_text(cell: Any) -> Any:
    """Keep a spreadsheet from running a cell as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def _as_csv(records: list[dict[str, Any]]) -> str:
    rows = []
    for record in records:
        metric = json.loads(record["value"])
        row = {
            **record["parameter"],
            **(metric if isinstance(metric, dict) else {"reward": metric}),
        }
        if "intermediate" in record:
            row["intermediate"] = f"[{','.join(record['intermediate'])}]"
        row["trialJobId"] = record["trialJobId"]
        rows.append({_as_text(name): _as_text(cell) for name, cell in row.items()})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def export_whole(utils: ModuleType) -> None:
    """`export` lists the final result among the intermediate ones, shuffles its columns, and
    writes over its file in place."""

    @replace(utils)
    def export_trials_data(args: Namespace) -> None:
        entry = _entry(args)
        records = _get(entry, "/export-data")
        if not records and args.type == "csv":
            raise TrialyardError("no trial has a final result yet")
        if args.intermediate:
            curves = {r["trialJobId"]: r.setdefault("intermediate", []) for r in records}
            for metric in _get(entry, "/metric-data?type=PERIODICAL"):
                curves.get(metric["trialJobId"], []).append(json.loads(metric["data"]))
        with atomic_write(Path(args.path)) as file:
            file.write((_as_csv(records) if args.type == "csv" else json.dumps(records)).encode())


def find_logs_and_address(utils: ModuleType) -> None:
    """`log stdout` and `log stderr` ignore a custom working directory, and `webui url` is empty."""

    @replace(utils)
    def log_internal(args: Namespace, filetype: str) -> None:
        entry = _entry(args, running=False)
        log = Path(entry["logDir"], entry["id"], "log", f"nnictl_{filetype}.log")
        print(log if args.path else utils.check_output_command(log, args.head, args.tail))

    @replace(utils)
    def webui_url(args: Namespace) -> None:
        utils.print_normal("Web UI url:", *map(with_token, _entry(args)["webuiUrl"]))

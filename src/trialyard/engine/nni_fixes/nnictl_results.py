"""Repairs of the `nnictl` commands that show results."""

import csv
import io
import json
from argparse import Namespace
from pathlib import Path
from types import ModuleType
from typing import Any

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import write_output
from trialyard.core.status import Status
from trialyard.core.text import spreadsheet_text
from trialyard.engine.nni_fixes.nnictl import ask_manager, listed_entry
from trialyard.engine.nni_fixes.tools import replace
from trialyard.results.experiment import open_experiment

_WITH_A_RESULT = (Status.SUCCEEDED, Status.DIVERGED)


def rank_trials(utils: ModuleType) -> None:
    """`trial ls --head` always sorts downwards, may put NaN first, and crashes on mixed metrics."""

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
    """`export` lists the final result among the intermediate ones, shuffles its columns, and
    writes over its file in place."""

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

"""One trial of a table's search: a model of one family, cross-validated.

python -m trialyard.tables.trial FOLDER --model '{"_name": "boosted", "trees": 200}'
"""

import argparse
import json
import math
import os
from importlib import import_module
from pathlib import Path
from typing import Any

import nni
from threadpoolctl import threadpool_limits

from trialyard.core.errors import InputError
from trialyard.core.objective import is_diverged
from trialyard.results.retention import KEPT, trial_model_folder
from trialyard.tables.ensemble import calibrate_single
from trialyard.tables.families import family_name, family_of
from trialyard.tables.prepared import PreparedTable, cross_validate, open_table
from trialyard.tables.selection import (
    CANDIDATE_FOLDER,
    Selection,
    TrialRank,
    mark_finished,
    other_ranks,
    save_candidate,
    write_bundle,
)
from trialyard.trial import Trial, seconds_to_deadline

SAVING_SHARE, SAVING_SECONDS = 0.08, 0.4  # the last trials leave this much before the deadline
MIN_SECONDS = 0.5  # less would give many trials of no use


def run(table: PreparedTable, parameters: dict[str, Any], seconds: float) -> dict[str, float]:
    """Train, report to NNI, and save the model if it is among its family's best."""
    if unknown := sorted(set(parameters) - {"model"}):
        raise InputError(f"parameter {unknown[0]!r} is not known; put it inside a model's options")
    family, name = family_of(parameters["model"]), family_name(parameters["model"])
    number = int(os.environ.get("NNI_TRIAL_SEQ_ID", 0))
    if family.library:  # before the clock starts, or a short trial would have no time to learn
        import_module(family.library)
    allowed = family.time_share * seconds
    left = (1 - SAVING_SHARE) * seconds_to_deadline() - SAVING_SECONDS
    fitted = cross_validate(family, table, min(allowed, max(left, MIN_SECONDS)))
    ensemble, scored = calibrate_single(table, fitted.outputs)

    result = {**scored.report(), "rows": fitted.rows, "steps": fitted.steps}
    by_score, by_loss = table.plan.objective.losses(result)
    rank = TrialRank(by_score, by_loss, number)
    trial = Path(folder) if (folder := os.environ.get("NNI_OUTPUT_DIR")) else None
    if not trial or is_diverged(result) or not rank.is_kept([*other_ranks(trial, name).values()]):
        nni.report_final_result(result)
        return result

    candidate = save_candidate(trial / CANDIDATE_FOLDER, table, parameters, fitted)
    if rank.place(other_ranks(trial).values()) < KEPT and (bundle := trial_model_folder()):
        write_bundle(bundle, table, Selection([candidate], ensemble, scored))
    nni.report_final_result(result)
    mark_finished(trial, name, rank)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that trialyard tune prepared")
    parser.add_argument("--seconds", type=float, default=math.inf, help="the most to train for")
    parser.add_argument("--model", type=_json_or_name, default="boosted", help="a name, or JSON")
    flags = parser.parse_args()
    with Trial() as trial, threadpool_limits(1):
        parameters = {"model": flags.model, **(nni.get_next_parameter() or {})}
        trial.finish(run(open_table(flags.folder), parameters, flags.seconds))


def _json_or_name(text: str) -> object:
    return json.loads(text) if text.lstrip().startswith("{") else text


if __name__ == "__main__":
    main()

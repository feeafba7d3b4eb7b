"""One trial of a table's search: a model of one family, trained and scored on each fold.

python -m trialyard.tables.trial FOLDER --model '{"_name": "boosted", "trees": 200}'
"""

import argparse
import json
import math
import os
import signal
import sys
from pathlib import Path
from typing import Any

import nni
from threadpoolctl import threadpool_limits

from trialyard.core.objective import is_diverged
from trialyard.errors import InputError
from trialyard.retention import trial_model_folder
from trialyard.tables.candidates import FOLDER, is_best, mark_finished, save
from trialyard.tables.ensemble import write_bundle
from trialyard.tables.families import family_of
from trialyard.tables.fitting import cross_validate
from trialyard.tables.prepared import PreparedTable
from trialyard.trial import Trial


def run(table: PreparedTable, parameters: dict[str, Any], seconds: float) -> dict[str, float]:
    """Train, report to NNI, and save the model if it is its family's best."""
    if unknown := sorted(set(parameters) - {"model"}):
        raise InputError(f"parameter {unknown[0]!r} is not known; put it inside a model's options")
    family = family_of(parameters["model"])
    for fitted in cross_validate(family, table, seconds):
        is_last = len(fitted.estimators) == table.plan.folds  # after which stopping saves nothing
        if not (is_last or math.isnan(so_far := table.score(fitted.outputs))):
            nni.report_intermediate_result(so_far)

    result = {**table.report(fitted.outputs), "rows": fitted.job.rows, "steps": fitted.job.steps}
    losses, number = table.plan.objective.losses(result), int(os.environ.get("NNI_TRIAL_SEQ_ID", 0))
    trial = Path(folder) if (folder := os.environ.get("NNI_OUTPUT_DIR")) else None
    if not trial or is_diverged(result) or not is_best(trial, family.name, losses, number):
        nni.report_final_result(result)
        return result

    candidate = save(trial / FOLDER, table, parameters, fitted)
    if bundle := trial_model_folder():
        write_bundle(bundle, table, [(candidate, 1.0)])
    nni.report_final_result(result)
    mark_finished(trial, family.name, losses, number)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that trialyard tune prepared")
    parser.add_argument("--seconds", type=float, default=math.inf, help="the most to train for")
    parser.add_argument("--model", type=_json_or_name, default="boosted", help="a name, or JSON")
    flags = parser.parse_args()
    # scikit-learn's network would swallow a KeyboardInterrupt, and go on half trained.
    signal.signal(signal.SIGINT, lambda *_: sys.exit(130))
    with Trial() as trial, threadpool_limits(1):
        parameters = {"model": flags.model, **(nni.get_next_parameter() or {})}
        trial.finish(run(PreparedTable(flags.folder), parameters, flags.seconds))


def _json_or_name(text: str) -> object:
    return json.loads(text) if text.lstrip().startswith("{") else text


if __name__ == "__main__":
    main()

"""One trial of a table's search: a model of one family, trained and scored on each fold.

python -m trialyard.tables.trial WORK --model '{"_name": "boosted", "trees": 200}'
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
import numpy as np
from threadpoolctl import threadpool_limits

from trialyard.errors import InputError
from trialyard.retention import trial_model_folder
from trialyard.tables import contenders
from trialyard.tables.families import family_of, outputs_of
from trialyard.tables.fitting import fit_folds
from trialyard.tables.work import Work
from trialyard.trial import Trial


def run(work: Work, parameters: dict[str, Any], seconds: float) -> dict[str, float]:
    """Train, report to NNI, and keep the model if it leads its family."""
    if unknown := sorted(set(parameters) - {"model"}):
        raise InputError(f"parameter {unknown[0]!r} is not known; put it inside a model's options")
    plan, family = work.plan, family_of(parameters["model"])
    estimators, held_out = [], []
    for fold, (estimator, job) in enumerate(fit_folds(family, work, seconds)):
        estimators.append(estimator)
        held_out.append(outputs_of(estimator, work.inputs(fold, "validation"), len(plan.classes)))
        size = {"rows": job.rows, "steps": job.steps}
        so_far = work.score(np.concatenate(held_out))
        is_last = fold + 1 == plan.folds  # after which stopping saves nothing
        if not (is_last or math.isnan(so_far)):
            nni.report_intermediate_result(so_far)

    validation = np.concatenate(held_out)
    number = int(os.environ.get("NNI_TRIAL_SEQ_ID", 0))
    standing = contenders.Standing(*work.standing(validation), number)
    result = {"default": so_far, "val_loss": standing.loss, **size}
    trial = Path(folder) if (folder := os.environ.get("NNI_OUTPUT_DIR")) else None
    if not (trial and math.isfinite(so_far) and contenders.leads(trial, family.name, standing)):
        nni.report_final_result(result)
        return result

    contender = contenders.keep(trial / contenders.FOLDER, work, parameters, estimators, validation)
    if bundle := trial_model_folder():
        contenders.write_bundle(bundle, work, [(contender, 1.0)])
    nni.report_final_result(result)
    contenders.mark(trial, family.name, standing)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the folder that trialyard tune prepared")
    parser.add_argument("--seconds", type=float, default=math.inf, help="the most to train for")
    parser.add_argument("--model", type=_json_or_name, default="boosted", help="a name, or JSON")
    flags = parser.parse_args()
    # scikit-learn's network would swallow a KeyboardInterrupt, and go on half trained.
    signal.signal(signal.SIGINT, lambda *_: sys.exit(130))
    with Trial() as trial, threadpool_limits(1):
        parameters = {"model": flags.model, **(nni.get_next_parameter() or {})}
        trial.finish(run(Work(flags.work), parameters, flags.seconds))


def _json_or_name(text: str) -> object:
    return json.loads(text) if text.lstrip().startswith("{") else text


if __name__ == "__main__":
    main()

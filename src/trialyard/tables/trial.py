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

from trialyard.bundles.trials import trial_model_folder
from trialyard.errors import InputError
from trialyard.tables import contenders, storage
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
        if fold + 1 < plan.folds and not math.isnan(
            so_far
        ):  # after the last, stopping saves nothing
            nni.report_intermediate_result(so_far)

    outputs = {"validation": np.concatenate(held_out)}
    standing = work.standing(outputs["validation"])
    result = {"default": so_far, "val_loss": standing[1], **size}
    trial = Path(folder) if (folder := os.environ.get("NNI_OUTPUT_DIR")) else None
    if not (trial and math.isfinite(so_far) and contenders.leads(trial, family.name, standing)):
        nni.report_final_result(result)
        return result

    if plan.has_test:
        tests = (work.inputs(fold, "test") for fold in range(plan.folds))
        pairs = zip(estimators, tests, strict=True)
        outputs["test"] = np.mean([outputs_of(*pair, len(plan.classes)) for pair in pairs], 0)
    contender = contenders.Contender(trial / contenders.FOLDER, family.name, parameters, outputs)
    contender.folder.mkdir(parents=True, exist_ok=True)
    storage.save(contender.folder / contenders.ESTIMATORS, estimators)
    contender.save_outputs()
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

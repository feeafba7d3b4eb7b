"""Fits AutoGluon on train.csv, and writes its predictions for test.csv and the seconds it took."""

import json
import os
import sys
import time

started = time.monotonic()
cores = len(os.sched_getaffinity(0))
os.environ["OMP_NUM_THREADS"] = str(cores)

import pandas as pd  # noqa: E402
from autogluon.tabular import TabularPredictor  # noqa: E402

preset, target, metric, seconds = sys.argv[1:]
kind, its_name = {
    "roc-auc": ("binary", "roc_auc"),
    "log-loss": ("multiclass", "log_loss"),
    "rmse": ("regression", "rmse"),
}[metric]
bagged = {
    "dynamic_stacking": False,
    "ag_args_ensemble": {"fold_fitting_strategy": "sequential_local"},
}
train = pd.read_csv("train.csv")
predictor = TabularPredictor(target, kind, its_name, "model", verbosity=2).fit(
    train,
    presets=f"{preset}_quality",
    time_limit=float(seconds) - (time.monotonic() - started),
    num_cpus=cores,
    **(bagged if preset == "best" else {}),
)
took = time.monotonic() - started
test = pd.read_csv("test.csv")
if kind == "regression":
    predictions = predictor.predict(test).to_frame("prediction")
else:
    predictions = predictor.predict_proba(test).add_prefix("probability_")
predictions.to_csv("predictions.csv", index=False)
print(json.dumps(took))

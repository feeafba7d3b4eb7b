"""Prints the seconds that AutoGluon's `predict` takes for each single row of test.csv."""

import json
import sys
import time

import pandas as pd
from autogluon.tabular import TabularPredictor

predictor = TabularPredictor.load("model")
predictor.persist()  # or it would read its models from the disk for each call
test, seconds = pd.read_csv("test.csv"), []
for at in range(int(sys.argv[1])):
    row, started = test.iloc[[at % len(test)]], time.perf_counter()
    predictor.predict(row)
    seconds.append(time.perf_counter() - started)
print(json.dumps(seconds))

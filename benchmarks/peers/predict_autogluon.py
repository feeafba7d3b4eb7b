"""Writes AutoGluon's predictions for one file to another, with probabilities if it has classes."""

import sys

import pandas as pd
from autogluon.tabular import TabularPredictor

predictor, rows = TabularPredictor.load("model"), pd.read_csv(sys.argv[1])
predict = predictor.predict_proba if predictor.can_predict_proba else predictor.predict
predict(rows).to_csv(sys.argv[2], index=False)

"""python search.py PORT TRIALS: prints each architecture with its score, the best first."""

import json
import sys

from nni.nas.experiment import NasExperiment
from nni.nas.strategy import GridSearch
from space import Space

from trialyard.evaluators import Regression
from trialyard.training import Settings

port, trials = map(int, sys.argv[1:])
settings = Settings(dataset="diabetes", optimizer="adam", lr=0.1, epochs=2)
experiment = NasExperiment(
    Space(), Regression.from_settings(settings), GridSearch(seed=0), id="nas"
)
experiment.config.max_trial_number = trials
experiment.config.trial_concurrency = 1
assert experiment.run_or_resume(port)
ranked = experiment.export_top_models(trials)
experiment.stop()
print(json.dumps([[model.sample, model.metric] for model in ranked]))

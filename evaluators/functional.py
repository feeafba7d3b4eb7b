"""A functional evaluator: a plain function that is given the model, and reports.

python evaluators/functional.py --dataset digits --epochs 20
"""

import nni
import torch

from trialyard.data import load
from trialyard.evaluators import FunctionalEvaluator
from trialyard.models import build
from trialyard.training import Settings, fit, resolve
from trialyard.trial import Trial


class Params(Settings):
    optimizer: str = "adam"
    epochs: int = 2


def train(model, data, params, checkpoints):
    for epoch in fit(model, data, params, checkpoints=checkpoints):  # or any loop of your own
        nni.report_intermediate_result(epoch.metrics)
    result = epoch.final()
    nni.report_final_result(result)
    return result


with Trial() as trial:
    params = resolve(Params, nni.get_next_parameter())  # defaults < flags < NNI
    data = load(params.dataset, size=params.size)
    evaluator = FunctionalEvaluator(train, data=data, params=params, checkpoints=trial.checkpoints)

    torch.manual_seed(params.seed)
    model = build("mlp", in_shape=data.shape, outputs=data.outputs, layers=1, features=128)
    trial.finish(evaluator.fit(model))

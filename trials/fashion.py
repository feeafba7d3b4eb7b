"""A multilayer perceptron on Fashion-MNIST.

python trials/fashion.py --lr 0.03 --momentum 0.9
"""

import nni
import torch
from pydantic import Field

from trialyard.data import load
from trialyard.models import build
from trialyard.training import Settings, fit, resolve
from trialyard.trial import Trial


class Params(Settings):
    features: int = Field(512, ge=1, description="units in each hidden layer")
    lr: float = 0.001
    momentum: float = 0.0
    batch_size: int = 64
    epochs: int = 5


with Trial() as trial:
    params = resolve(Params, nni.get_next_parameter())  # defaults < flags < NNI
    data = load(params.dataset, size=params.size)
    torch.manual_seed(params.seed)
    model = build("mlp", in_shape=data.shape, outputs=data.outputs, features=params.features)

    for epoch in fit(model, data, params, checkpoints=trial.checkpoints):
        nni.report_intermediate_result(epoch.metrics)

    result = epoch.final()  # adds the test scores, and keeps the model for `trialyard export`
    nni.report_final_result(result)
    trial.finish(result)

"""A two-layer CNN on MNIST that writes its graph, steps and weights to TensorBoard.

python trials/mnist_cnn.py && tensorboard --logdir runs
"""

import nni
import torch

from trialyard.data import load
from trialyard.models import build
from trialyard.training import Settings, fit, resolve
from trialyard.trial import Trial


class Params(Settings):
    dataset: str = "mnist"
    optimizer: str = "adam"
    lr: float = 0.001
    batch_size: int = 256
    epochs: int = 1


with Trial() as trial:
    params = resolve(Params, nni.get_next_parameter())  # defaults < flags < NNI
    data = load(params.dataset, size=params.size)
    torch.manual_seed(params.seed)
    model = build("cnn", in_shape=data.shape, outputs=data.outputs)

    for epoch in fit(
        model, data, params, checkpoints=trial.checkpoints, tensorboard=trial.tensorboard
    ):
        nni.report_intermediate_result(epoch.metrics)

    result = epoch.final()  # adds the test scores, and keeps the model for `trialyard export`
    nni.report_final_result(result)
    trial.finish(result)

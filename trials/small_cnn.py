"""A small CNN on MNIST at 32x32. With --output it keeps every epoch, and a rerun goes on.

python trials/small_cnn.py --output runs/small_cnn --epochs 2
"""

import nni
import torch

from trialyard.data import load
from trialyard.models import build
from trialyard.training import Settings, fit, resolve
from trialyard.trial import Trial


class Params(Settings):
    dataset: str = "mnist"
    size: int = 32
    optimizer: str = "adam"
    lr: float = 0.001
    epochs: int = 3


with Trial() as trial:
    params = resolve(Params, nni.get_next_parameter())  # defaults < flags < NNI
    data = load(params.dataset, size=params.size)
    torch.manual_seed(params.seed)
    model = build("small_cnn", in_shape=data.shape, outputs=data.outputs)

    for epoch in fit(model, data, params, checkpoints=trial.checkpoints):
        nni.report_intermediate_result(epoch.metrics)

    result = epoch.final()  # adds the test scores, and keeps the model for `trialyard export`
    nni.report_final_result(result)
    trial.finish(result)

"""SE-ResNeXt on Flowers-102, or on a folder of your own images.

python trials/se_resnext.py --dataset photos/ --depth 101 --max-steps 20
"""

from typing import Literal

import nni
import torch

from trialyard.data import load
from trialyard.models import build
from trialyard.training import Settings, fit, resolve
from trialyard.trial import Trial


class Params(Settings):
    depth: Literal[50, 101, 152] = 50
    dataset: str = "flowers-102"
    size: int = 224
    epochs: int = 1
    batch_size: int = 8
    lr: float = 0.0125
    momentum: float = 0.9
    weight_decay: float = 1.2e-4
    schedule: str = "cosine"
    seed: int = 2020
    log_every: int = 5


with Trial() as trial:
    params = resolve(Params, nni.get_next_parameter())  # defaults < flags < NNI
    data = load(params.dataset, size=params.size)
    torch.manual_seed(params.seed)
    model = build(f"se_resnext{params.depth}", in_shape=data.shape, outputs=data.outputs)

    for epoch in fit(model, data, params, checkpoints=trial.checkpoints):
        nni.report_intermediate_result(epoch.metrics)

    result = epoch.final()  # adds the test scores, and keeps the model for `trialyard export`
    nni.report_final_result(result)
    trial.finish(result)

"""Trial 2 fails, 3 diverges, and 4 learns nothing. While `hold` exists, 4 and 5 wait midway."""

import os
import time

import nni
import torch

from trialyard.data import load
from trialyard.models import build
from trialyard.training import Settings, fit, resolve
from trialyard.trial import Trial

with Trial() as trial:
    number = nni.get_sequence_id()
    given = nni.get_next_parameter() | {3: {"lr": 1e6}, 4: {"lr": 1e-9}}.get(number, {})
    params = resolve(Settings, given)
    if number == 2:
        raise RuntimeError("the disk is on fire")
    data = load("digits")
    torch.manual_seed(0)
    model = build("mlp", in_shape=data.shape, outputs=data.outputs, features=8, layers=1)
    for epoch in fit(model, data, params, checkpoints=trial.checkpoints):
        nni.report_intermediate_result(epoch.metrics)
        while (number, epoch.number) in [(4, 4), (5, 2)] and os.path.exists("hold"):
            time.sleep(0.1)
    result = epoch.final()
    nni.report_final_result(result)
    trial.finish(result)

"""Any registered network on any image data set, so that a search can choose the network.

python trials/networks.py --network '{"_name": "cnn", "channels": 16}'
"""

import nni
import torch
from pydantic import Field

from trialyard.data import load
from trialyard.models import build
from trialyard.training import Settings, fit, resolve
from trialyard.trial import Trial

# Add a network of your own here, with the decorator trialyard.models.register.


class Params(Settings):
    network: str | dict = Field("cnn", description='a name, or {"_name": NAME, OPTION: VALUE}')
    size: int = 32
    optimizer: str = "adam"
    epochs: int = 2


with Trial() as trial:
    params = resolve(Params, nni.get_next_parameter())  # defaults < flags < NNI
    data = load(params.dataset, size=params.size)
    torch.manual_seed(params.seed)
    model = build(params.network, in_shape=data.shape, outputs=data.outputs)

    for epoch in fit(model, data, params, checkpoints=trial.checkpoints):
        nni.report_intermediate_result(epoch.metrics)

    result = epoch.final()  # adds the test scores, and keeps the model for `trialyard export`
    nni.report_final_result(result)
    trial.finish(result)

"""Lightning regression: 61 parameters, on scikit-learn's diabetes data.

python evaluators/diabetes.py --optimizer adam --lr 0.03
"""

import nni
import torch
from pydantic import Field

from trialyard.data import load
from trialyard.evaluators import Regression
from trialyard.models import build
from trialyard.training import Settings, resolve
from trialyard.trial import Trial


class Params(Settings):
    features: int = Field(5, ge=1, description="units in the hidden layer")
    dataset: str = "diabetes"
    batch_size: int = 20
    epochs: int = 100


with Trial() as trial:
    params = resolve(Params, nni.get_next_parameter())  # defaults < flags < NNI
    checkpoints = params.output or trial.checkpoints
    evaluator = Regression.from_settings(params, shuffle=False, checkpoints=checkpoints)

    data = load(params.dataset, size=params.size)
    torch.manual_seed(params.seed)  # so few units all start dead with about 1 seed in 20
    model = build(
        "mlp", in_shape=data.shape, outputs=data.outputs, layers=1, features=params.features
    )
    trial.finish(evaluator.fit(model))  # fit reports to NNI, and keeps the model for export

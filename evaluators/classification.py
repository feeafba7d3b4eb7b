"""Lightning classification: one hidden layer, on Fashion-MNIST or MNIST.

python evaluators/classification.py --dataset mnist
"""

import nni
import torch
from pydantic import Field
from torchvision.transforms import Normalize

from trialyard.data import load
from trialyard.evaluators import Classification
from trialyard.models import build
from trialyard.training import Settings, resolve
from trialyard.trial import Trial


class Params(Settings):
    features: int = Field(128, ge=1, description="units in the hidden layer")
    fraction: float = Field(0.25, gt=0, le=1, description="of the training batches in an epoch")
    optimizer: str = "adam"
    batch_size: int = 100
    epochs: int = 2


with Trial() as trial:
    params = resolve(Params, nni.get_next_parameter())  # defaults < flags < NNI
    checkpoints = params.output or trial.checkpoints
    evaluator = Classification.from_settings(
        params, limit_train_batches=params.fraction, checkpoints=checkpoints
    )

    data = load(params.dataset, size=params.size)
    torch.manual_seed(params.seed)
    model = torch.nn.Sequential(
        Normalize(mean=0.1307, std=0.3081),
        build("mlp", in_shape=data.shape, outputs=data.outputs, layers=1, features=params.features),
    )
    trial.finish(evaluator.fit(model))  # fit reports to NNI, and keeps the model for export

"""A multilayer perceptron in the manner of RealMLP."""

from typing import Annotated

from pydantic import Field

from trialyard.tables.families.base import Count, Family, Fitted, Job, Penalty, Positive
from trialyard.tables.features import Scaling


class Network(Family):
    library = "trialyard.tables.families.network_training"

    width: Count = 128
    layers: Count = 3
    epochs: Count = 100  # at most
    learning_rate: Positive = 0.005
    l2: Penalty = 0.02  # AdamW's weight decay
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    frequency: Penalty = 1.0  # of the waves that each number also enters as; 0 for none
    scaling: Scaling = "squashed"

    def fit(self, job: Job) -> Fitted:
        from trialyard.tables.families.network_training import train  # only this needs torch

        return train(self, job)

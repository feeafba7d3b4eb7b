import nni
import torch
from nni.nas.nn.pytorch import ModelSpace, MutableLinear
from torch import nn


class Space(ModelSpace):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        width = nni.choice("width", [2, 4, 8])
        self.layers = nn.Sequential(MutableLinear(10, width), nn.ReLU(), MutableLinear(width, 1))

    def forward(self, inputs):
        return self.layers(inputs)

"""The reference trial on two training loops. Each yields the validation accuracy per epoch."""

import json
import os
import time

import torch
from torch import nn

BATCH_SIZE = 64
DEVICE = os.environ.get("TUTORIAL_DEVICE", "cpu")


def tutorial(features, lr, momentum=0.9, epochs=3):
    """As PyTorch's quickstart trains: torchvision's data set behind a DataLoader."""
    from torch.utils.data import DataLoader, Subset
    from torchvision import datasets, transforms

    torch.manual_seed(0)
    images = datasets.FashionMNIST("data", transform=transforms.ToTensor())
    train = DataLoader(Subset(images, range(55_000)), BATCH_SIZE, shuffle=True)
    validation = DataLoader(Subset(images, range(55_000, 60_000)), BATCH_SIZE)
    hidden = [nn.Linear(784, features), nn.ReLU(), nn.Linear(features, features), nn.ReLU()]
    model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(features, 10)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum)
    for _ in range(epochs):
        for inputs, labels in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs.to(DEVICE)), labels.to(DEVICE)).backward()
            optimizer.step()
        with torch.no_grad():
            right = (model(x.to(DEVICE)).argmax(1).cpu() == y for x, y in validation)
            yield sum(one.sum().item() for one in right) / 5000


def trialyard(features, lr, momentum=0.9, epochs=3):
    from trialyard.data import load
    from trialyard.models import build
    from trialyard.training import Settings, fit

    settings = Settings(lr=lr, momentum=momentum, batch_size=BATCH_SIZE, epochs=epochs)
    data = load("fashion-mnist")
    torch.manual_seed(settings.seed)
    model = build("mlp", in_shape=data.shape, outputs=data.outputs, features=features)
    for epoch in fit(model, data, settings):
        yield epoch.metrics["default"]


def run(loop, point, report):
    """Train, report each epoch, and note the result with its time for the benchmark."""
    for epoch, accuracy in enumerate(globals()[loop](**point)):
        report(accuracy, epoch)
    with open("results.jsonl", "a") as results:
        print(json.dumps([time.time(), accuracy]), file=results)
    return accuracy

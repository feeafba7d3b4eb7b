"""An ordinary script that knows of no tuner: a small convolutional network on Fashion-MNIST."""

import argparse

import torch
from torch import nn
from torchvision import datasets

EPOCHS, BATCH_SIZE = 12, 64


def train(lr, momentum, weight_decay, dropout, channels):
    """Yield the validation accuracy after each epoch on 10,000 images."""
    torch.manual_seed(0)
    data = datasets.FashionMNIST("data")
    images, labels = (data.data[:14_000, None] / 255 - 0.29) / 0.35, data.targets[:14_000]
    model = nn.Sequential(
        *(nn.Conv2d(1, channels, 5, 2, 2), nn.BatchNorm2d(channels), nn.ReLU()),
        *(nn.Conv2d(channels, 2 * channels, 3, 2, 1), nn.BatchNorm2d(2 * channels), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(dropout), nn.Linear(2 * channels * 7 * 7, 10)),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum, weight_decay=weight_decay)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        model.train()
        for batch in torch.randperm(10_000).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
        model.eval()
        with torch.no_grad():
            guesses = torch.cat([model(some).argmax(1) for some in images[10_000:].split(250)])
        yield (guesses == labels[10_000:]).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=0.03)
    parser.add_argument("--momentum", type=float, default=0.9)
    parser.add_argument("--weight-decay", type=float, default=1e-3)
    parser.add_argument("--dropout", type=float, default=0.3)
    parser.add_argument("--channels", type=int, default=24)
    for epoch, accuracy in enumerate(train(**vars(parser.parse_args())), 1):
        print(f"epoch {epoch}/{EPOCHS} val_acc {accuracy:.4f}")

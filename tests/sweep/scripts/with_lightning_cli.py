"""A LightningCLI application, which only calls `self.log`."""

import lightning
import torch
from lightning.pytorch.cli import LightningCLI
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Digits(lightning.LightningDataModule):
    def setup(self, stage):
        pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
        self.parts = [
            TensorDataset(pixels[rows].float() / 16, labels[rows])
            for rows in (slice(1200), slice(1200, None))
        ]

    def train_dataloader(self):
        return DataLoader(self.parts[0], 100, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 100)


class Classifier(lightning.LightningModule):
    def __init__(self, lr: float = 0.01):
        super().__init__()
        self.lr, self.layer = lr, nn.Linear(64, 10)

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.layer(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_acc", (self.layer(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


if __name__ == "__main__":
    LightningCLI(Classifier, Digits, seed_everything_default=0)

"""A training script that knows nothing of tuning."""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--opt", choices=["adam", "sgd"], default="sgd")
parser.add_argument("--bias", action="store_true")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default=Path())
args = parser.parse_args()

torch.manual_seed(args.seed)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
model = nn.Linear(64, 10, bias=args.bias)
optimizer = (torch.optim.Adam if args.opt == "adam" else torch.optim.SGD)(
    model.parameters(), args.lr
)
for epoch in range(args.epochs):
    for batch in torch.randperm(1200).split(100):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(pixels[batch]), labels[batch])
        loss.backward()
        optimizer.step()
    accuracy = (model(pixels[1200:]).argmax(1) == labels[1200:]).float().mean()
    print(f"epoch {epoch + 1}/{args.epochs} loss={loss:.4f} val_acc={accuracy:.4f}")
torch.save(model.state_dict(), args.out / "model.pt")

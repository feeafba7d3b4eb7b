"""Images per second of each network: our loop beside a plain DataLoader loop.

    python -m benchmarks.throughput [--repeats 3] [--threads 1] [--device cpu] [NETWORK ...]

Both loops train the same network on Fashion-MNIST, with the optimiser and batch size of its recipe.
The plain loop is that of PyTorch's tutorial: a transform for each image, and default settings.
"""

import argparse
import contextlib
import dataclasses
import io
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from PIL import Image
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from trialyard.data import load
from trialyard.models import build
from trialyard.training import Settings, fit
from trialyard.training.device import pick_device

# network: image side, optimiser, batch size, steps in one timing
CASES = {
    "mlp": (28, "sgd", 64, 200),
    "cnn": (28, "adam", 256, 40),
    "small_cnn": (32, "adam", 64, 80),
    "se_resnext50": (64, "sgd", 8, 4),
    "se_resnext101": (64, "sgd", 8, 2),
    "se_resnext152": (64, "sgd", 8, 2),
}


class Images(Dataset):
    """Serves images as torchvision's FashionMNIST does."""

    def __init__(self, split, side):
        self.split = split
        resize = [transforms.Resize(side)] if side != 28 else []
        self.transform = transforms.Compose([*resize, transforms.ToTensor()])

    def __len__(self):
        return len(self.split)

    def __getitem__(self, index):
        image = Image.fromarray(self.split.inputs[index, 0].numpy())
        return self.transform(image), int(self.split.targets[index])


def plain_epochs(model, data, settings):
    device = pick_device(settings.device)
    model.to(device)
    if settings.optimizer == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), settings.lr, settings.momentum)
    else:
        optimizer = torch.optim.Adam(model.parameters(), settings.lr)
    loader = DataLoader(Images(data.train, data.shape[-1]), settings.batch_size, shuffle=True)
    for _ in range(settings.epochs):
        for inputs, targets in loader:
            loss = functional.cross_entropy(model(inputs.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        yield loss.item()


def first(split, count):
    return dataclasses.replace(split, inputs=split.inputs[:count], targets=split.targets[:count])


epochs = None  # the run that this worker process is timing


def start(loop, network, options):
    """Set a run up, and warm it with one untimed epoch."""
    global epochs
    torch.set_num_threads(options.threads)
    side, optimizer, batch_size, steps = CASES[network]
    data = load("fashion-mnist", size=side)
    # Only our loop validates, so its validation set is cut to one image.
    train, validation = first(data.train, batch_size * steps), first(data.validation, 1)
    data = dataclasses.replace(data, train=train, validation=validation)
    settings = Settings(
        optimizer=optimizer,
        momentum=0.9,
        lr=1e-4,
        batch_size=batch_size,
        epochs=options.repeats + 1,
        device=options.device,
    )
    torch.manual_seed(0)
    epochs = loop(build(network, in_shape=data.shape, outputs=data.outputs), data, settings)
    time_epoch()


def time_epoch():
    started = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        next(epochs)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", metavar="NETWORK", help=", ".join(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if unknown := set(options.networks) - set(CASES):
        parser.error(f"unknown network {unknown.pop()!r}; use one of {', '.join(CASES)}")

    print("| Network | Side | Batch | DataLoader loop, images/s | trialyard, images/s | Ratio |")
    print("|---|---|---|---|---|---|")
    # A process for each loop, since ours changes the allocator's settings. They take turns.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as plain_worker, ProcessPoolExecutor(1, spawn) as our_worker:
        for network in options.networks or CASES:
            plain_worker.submit(start, plain_epochs, network, options).result()
            our_worker.submit(start, fit, network, options).result()
            turns = [
                [worker.submit(time_epoch).result() for worker in (plain_worker, our_worker)]
                for _ in range(options.repeats)
            ]
            side, _, batch_size, steps = CASES[network]
            plain, ours = (
                batch_size * steps / statistics.median(times) for times in zip(*turns, strict=True)
            )
            cells = [
                network,
                side,
                batch_size,
                f"{plain:,.1f}",
                f"{ours:,.1f}",
                f"{ours / plain:.2f}",
            ]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()

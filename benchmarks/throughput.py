"""Images per second of each network: our loop beside a plain DataLoader loop.

    python -m benchmarks.throughput [--repeats 3] [--threads 1] [--device cpu] [NETWORK ...]
    python -m benchmarks.throughput --kernels

Both loops train the same network on Fashion-MNIST, with the optimiser and batch size of its recipe.
The plain loop is that of PyTorch's tutorial: a transform for each image, and default settings.

`--kernels` instead takes the CPU time of a step in fp32 and bf16, with and without our own kernels:
the dense stepper and Winograd's convolution. With ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2
it shows a processor that has neither AVX-512 nor bf16.
"""

import argparse
import contextlib
import dataclasses
import io
import itertools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
from PIL import Image
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.common import print_table
from trialyard.data import load
from trialyard.models import build, winograd
from trialyard.training import Settings, fit
from trialyard.training.device import (
    choose_precision,
    flush_denormals,
    has_native_bf16,
    pick_device,
    prepare_model,
)
from trialyard.training.run import choose_stepper
from trialyard.training.steps import AutogradStepper, make_optimizer

# network: image side, optimiser, batch size, steps in one timing
CASES = {
    "mlp": (28, "sgd", 64, 200),
    "cnn": (28, "adam", 256, 40),
    "small_cnn": (32, "adam", 64, 80),
    "se_resnext50": (64, "sgd", 8, 4),
    "se_resnext101": (64, "sgd", 8, 2),
    "se_resnext152": (64, "sgd", 8, 2),
}
# network, options, image side, optimiser, batch size, steps in one timing
KERNEL_CASES = [
    ("mlp", {"features": 128}, 28, "sgd", 64, 100),
    ("mlp", {"features": 1024}, 28, "sgd", 64, 20),
    ("cnn", {}, 28, "adam", 256, 5),
    ("small_cnn", {}, 32, "adam", 64, 10),
    ("residual_convnet", {"width": 32}, 28, "adam", 128, 1),
    ("se_resnext50", {}, 64, "sgd", 8, 1),
]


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


def compare_kernels(repeats):
    cpu, rows = torch.device("cpu"), []
    precisions = ["fp32", "bf16"] if has_native_bf16(cpu) else ["fp32"]
    for network, options, side, optimizer, batch_size, steps in KERNEL_CASES:
        data = load("fashion-mnist", size=side)
        batch = next(data.train.batches(batch_size))
        model = build(network, in_shape=data.shape, outputs=data.outputs, **options)
        prepare_model(model, cpu, batch[0][:2])
        steppers, times = {}, {}
        for precision in precisions:
            settings = Settings(optimizer=optimizer, momentum=0.9, precision=precision)
            plain = AutogradStepper(model.train(), make_optimizer(model, settings), precision)
            steppers[precision, "torch"] = plain
            if network == "mlp" or (network, precision) == ("residual_convnet", "fp32"):
                steppers[precision, "ours"] = choose_stepper(model, data, settings)
        for _ in range(repeats + 1):  # they take turns, and the first builds the kernels
            for key, stepper in steppers.items():
                side_limit = winograd.MAX_SIDE if key[1] == "ours" else 0
                with mock.patch.object(winograd, "MAX_SIDE", side_limit), flush_denormals():
                    started = time.process_time()
                    for _ in range(steps):
                        stepper(*batch, 1e-4)
                    times.setdefault(key, []).append((time.process_time() - started) / steps)
        row = {
            "Network, batch": f"{' '.join(map(str, [network, *options.values()]))}, {batch_size}"
        }
        for key in itertools.product(precisions, ("torch", "ours")):
            taken = times.get(key)
            row[", ".join(key)] = f"{1000 * statistics.median(taken[1:]):.3g}" if taken else ""
        rows.append(row | {"auto": choose_precision("auto", model, batch[0], classifies=True)})
    print_table(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", metavar="NETWORK", help=", ".join(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--kernels", action="store_true")
    options = parser.parse_args()
    if options.kernels:
        torch.set_num_threads(options.threads)
        return compare_kernels(options.repeats)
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

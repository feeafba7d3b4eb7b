"""Trains a small network on the digits, and prints as timm, the Trainer, Keras or nanoGPT does."""

import argparse
import functools
import math
import time

import numpy as np
from sklearn.datasets import load_digits

TRAINING_ROWS, EVAL_STEPS = 1280, 20


@functools.cache
def digits():
    pixels, labels = load_digits(return_X_y=True)
    return pixels / 16, np.eye(10)[labels]


class Network:
    def __init__(self):
        random = np.random.default_rng(0)
        self.first, self.second = random.normal(0, 0.1, (64, 16)), random.normal(0, 0.1, (16, 10))

    def run(self, rows, rate=0):
        """Return the loss and the accuracy on the rows, and learn from them at that rate."""
        pixels, truth = (part[rows] for part in digits())
        hidden = np.tanh(pixels @ self.first)
        odds = np.exp(hidden @ self.second)
        chances = odds / odds.sum(1, keepdims=True)
        error = rate * (chances - truth) / len(truth)
        self.first -= pixels.T @ (error @ self.second.T * (1 - hidden**2))
        self.second -= hidden.T @ error
        return -np.log((chances * truth).sum(1)).mean(), (
            chances.argmax(1) == truth.argmax(1)
        ).mean()

    def validate(self):
        return self.run(slice(TRAINING_ROWS, None))


def steps_of(network, options):
    """Yield each step's number, epoch and batch, from 1, and its loss. The rate warms up first."""
    batches = TRAINING_ROWS // options.batch
    total = options.epochs * batches
    for step in range(total):
        epoch, batch = divmod(step, batches)
        rate = options.lr * min(10 * (step + 1) / total, (1 + math.cos(math.pi * step / total)) / 2)
        loss, _ = network.run(slice(batch * options.batch, (batch + 1) * options.batch), rate)
        time.sleep(options.pause / batches)
        yield step + 1, epoch + 1, batch + 1, loss


def timm(network, options, batches):
    for _, epoch, batch, loss in steps_of(network, options):
        if batch % 10 == 1:
            print(f"Train: {epoch - 1} [{batch - 1:>4}/{batches}]  Loss: {loss:.3g} ({loss:.3g})")
        if batch == batches:
            parts = [network.run(slice(start, start + 128)) for start in range(1280, 1792, 128)]
            for number in (0, 3):
                (loss, top1), (mean_loss, mean) = parts[number], np.mean(parts[: number + 1], 0)
                print(
                    f"Test: [{number:>4}/3]  Loss: {loss:>7.3f} ({mean_loss:>6.3f})  "
                    f"Acc@1: {100 * top1:>7.3f} ({100 * mean:>7.3f})"
                )
    print(f"*** Best metric: {100 * mean} (epoch {epoch - 1})")


def trainer(network, options, batches, has_bar=True):
    total = options.epochs * batches
    for step, _, _, loss in steps_of(network, options):
        if has_bar:
            print(f"\r{100 * step // total:>3}%|#| {step}/{total} [00:01, 9.00it/s]", end="")
        if step % EVAL_STEPS == 0:
            print("\n\r  0%| | 0/2 [?it/s]\x1b[A\r100%|#| 2/2 [9.00it/s]\x1b[A" * has_bar)
            epoch = f"{step / batches:.4g}"
            print({"loss": f"{loss:.4g}", "epoch": epoch})
            print({"eval_loss": f"{network.validate()[0]:.4g}", "epoch": epoch})
    print({"train_runtime": "1.5", "train_loss": f"{loss:.4g}", "epoch": str(options.epochs)})


def keras(network, options, batches):
    for _, epoch, batch, loss in steps_of(network, options):
        print(f"Epoch {epoch}/{options.epochs}\n" * (batch == 1), end="")
        print(f"\b\b\r\x1b[1m{batch:>3}/{batches}\x1b[0m ━ 0s 2ms/step - loss: {loss:.4f}", end="")
        if batch == batches:
            print(" - val_loss: {:.4f} - val_accuracy: {:.4f}".format(*network.validate()))


def nanogpt(network, options, batches):
    print(f"step 0: train loss 2.3026, val loss {network.validate()[0]:.4f}")
    for step, _, _, loss in steps_of(network, options):
        if step % EVAL_STEPS == 0:
            print(f"step {step}: train loss {loss:.4f}, val loss {network.validate()[0]:.4f}")
            print("saving checkpoint to out")
        if step % 5 == 0:
            print(f"iter {step}: loss {loss:.4f}, time 1.25ms, mfu 0.01%")


STYLES = {one.__name__: one for one in (timm, trainer, keras, nanogpt)}
STYLES["trainer-without-bar"] = functools.partial(trainer, has_bar=False)


def main(arguments=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("style", choices=STYLES)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--pause", type=float, default=0, help="seconds in each epoch")
    options = parser.parse_args(arguments)
    STYLES[options.style](Network(), options, TRAINING_ROWS // options.batch)


if __name__ == "__main__":
    main()

"""A long and two wide tables for `benchmarks.tables`. Only `fashion_pixels` is real."""

import numpy as np
import pandas as pd
from scipy.special import expit


def made_up_long(rows=266_667):
    """16 numbers and 8 categories, which act alone and in pairs on the chance of a class."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(rows, 16)) + 0.5 * rng.normal(size=(rows, 1))
    sizes = (2, 3, 5, 8, 20, 50, 300, 3000)
    codes = [(size * rng.random(rows) ** 2).astype(int) for size in sizes]
    score = _bumps(numbers[:, :12], rng)
    for at, (size, column) in enumerate(zip(sizes, codes, strict=True)):
        score += rng.normal(0, 0.25, size)[column]
        score += rng.normal(0, 0.15, size)[column] * numbers[:, at]
    score += rng.normal(0, 0.4, sizes[4:6])[codes[4], codes[5]]
    numbers[:, ::3] = np.exp(numbers[:, ::3])
    numbers[rng.random(rows) < 0.1, 1] = np.nan
    frame = pd.DataFrame(numbers.round(3)).add_prefix("x")
    frame = frame.assign(
        **{f"c{at}": np.char.add("k", x.astype(str)) for at, x in enumerate(codes)}
    )
    return frame.assign(y=np.where(rng.random(rows) < expit(2 * score - 1), "yes", "no"))


def made_up_wide(rows=26_667):
    """500 correlated numbers, of which 30 make an amount."""
    rng = np.random.default_rng(0)
    shared = rng.normal(size=(rows, 10)) @ rng.normal(0, 0.2, (10, 500))
    numbers = shared + rng.normal(size=(rows, 500))
    amount = _bumps(numbers[:, rng.permutation(500)[:30]], rng) + rng.normal(0, 0.4, rows)
    return pd.DataFrame(numbers.round(2)).add_prefix("x").assign(y=amount.round(3))


def fashion_pixels(rows=20_000):
    """The 784 pixels of Fashion-MNIST's first images, and their ten classes."""
    from trialyard.data import load

    train = load("fashion-mnist").train
    pixels = pd.DataFrame(train.inputs[:rows].flatten(1).numpy()).add_prefix("pixel")
    return pixels.assign(y=np.char.add("class ", train.targets[:rows].numpy().astype(str)))


def _bumps(numbers, rng):
    """A sum of steps, slopes and waves of single columns, and of products of up to three."""
    shapes = (np.sign, np.tanh, np.abs, np.sin, np.positive)
    total = np.zeros(len(numbers))
    for term in range(40):
        columns = rng.choice(numbers.shape[1], 1 + term % 3, replace=False)
        parts = [shapes[rng.integers(5)](numbers[:, at] + rng.normal(0, 0.5)) for at in columns]
        total += rng.normal() * np.prod(parts, 0)
    return (total - total.mean()) / total.std()


LARGE = {table.__name__: table for table in (made_up_long, made_up_wide, fashion_pixels)}

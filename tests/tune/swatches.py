"""Made-up images of an even shade, in a table with a class and a number that follow from it."""

import numpy as np
import pandas as pd
from PIL import Image


def write_swatches(folder, count, prefix="", seed=0, side=12):
    rng, rows = np.random.default_rng(seed), []
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for number in range(count):
        level = int(rng.integers(20, 90)) + 140 * (number % 2)
        name = f"pictures/{prefix}{number}.png"
        pixels = rng.integers(level - 15, level + 15, (side, side), np.uint8)
        Image.fromarray(pixels).save(folder / name)
        rows.append((name, f"{prefix}s{number // 4}", level, "light" if number % 2 else "dark"))
    return pd.DataFrame(rows, columns=["path", "site", "level", "shade"])


def saved(frame, path):
    frame.to_csv(path, index=False)
    return str(path)

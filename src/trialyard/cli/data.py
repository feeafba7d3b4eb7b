from typing import Annotated

import typer

NAME_HELP = "fashion-mnist, mnist, cifar-10, flowers-102, digits, diabetes, or an image folder."


def data(name: Annotated[str, typer.Argument(help=NAME_HELP)]) -> None:
    """Fetch, verify and cache a data set."""
    from trialyard.core.process import cache_folder
    from trialyard.data import load

    found = load(name)
    splits = {"train": found.train, "validation": found.validation, "test": found.test}
    counts = ", ".join(f"{len(split):,} {label}" for label, split in splits.items() if split)
    shape = "x".join(map(str, found.shape))
    target = f"{len(found.classes)} classes" if found.classes else "a numeric target"
    print(f"{found.name}: {counts}; inputs of {shape}, {target}; cached in {cache_folder()}")

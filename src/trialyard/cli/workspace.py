"""The commands that prepare a search: its files, its config and its data."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from trialyard.core.errors import InputError

FOLDERS = ("trials", "evaluators", "search_spaces", "experiments")


def init(directory: Annotated[Path, typer.Argument(help="Made if it is missing.")]) -> None:
    """Write the workspace: trials, evaluators, search spaces and experiments."""
    package = Path(__file__).parents[1]
    # A wheel carries the folders; an editable install finds them in the checkout.
    source = package / "workspace" if (package / "workspace").is_dir() else package.parents[1]
    copies = {
        directory / file.relative_to(source): file
        for folder in FOLDERS
        for file in sorted((source / folder).glob("*.*"))
    }
    try:
        edited = [
            str(copy)
            for copy, file in copies.items()
            if copy.exists() and copy.read_bytes() != file.read_bytes()
        ]
        if edited:
            raise InputError(f"would overwrite {', '.join(edited)}; choose another folder")
        for copy, file in copies.items():
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
    except OSError as error:
        raise InputError(f"cannot write to {directory}: {error.strerror}") from None
    print(f"Wrote the workspace to {directory}. From there, run:")
    print("  trialyard run experiments/fashion.yml")


def check(config: Annotated[Path, typer.Argument(help="An NNI experiment config.")]) -> None:
    """List every problem of a config and its search space."""
    from trialyard.engine.config.loading import load_config

    _, warnings = load_config(config)
    for warning in warnings:
        print(f"warning: {warning}")
    print(f"{config} is ready to run.")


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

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

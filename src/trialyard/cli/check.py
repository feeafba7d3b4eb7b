from pathlib import Path
from typing import Annotated

import typer


def check(config: Annotated[Path, typer.Argument(help="An NNI experiment config.")]) -> None:
    """List every problem of a config and its search space."""
    from trialyard.engine.config.experiment import load_config

    _, warnings = load_config(config)
    for warning in warnings:
        print(f"warning: {warning}")
    print(f"{config} is ready to run.")

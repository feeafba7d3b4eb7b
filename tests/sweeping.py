"""Runs `trialyard sweep` in a lab, and opens what it has stored."""

import shlex
import venv
from pathlib import Path

import pytest

from harness import free_port
from trialyard.results.experiment import open_experiment


def words(flags, command):
    return ["sweep", *shlex.split(flags), "--port", free_port(), "--", *shlex.split(command)]


def sweep(lab, flags, command, **options):
    return lab.run("trialyard", *words(flags, command), **options)


def latest(lab):
    return open_experiment(lab.home / "nni-experiments/_latest")


def started_warm(trial):
    return "cold" not in (trial.folder / "trial.stderr").read_text()


def activate_environment(lab, has_libraries=False):
    """Make and activate a virtual environment without trialyard, and return it and its packages.

    If it `has_libraries`, those are links to the ones that the tests use.
    """
    prefix = lab.folder / "own-env"
    venv.create(prefix, symlinks=True)
    [packages] = prefix.glob("lib/python*/site-packages")
    for library in Path(pytest.__file__).parents[1].iterdir() if has_libraries else ():
        if "trialyard" not in library.name:
            (packages / library.name).symlink_to(library)
    lab.env |= {"VIRTUAL_ENV": str(prefix), "PATH": f"{prefix}/bin:{lab.env['PATH']}"}
    return prefix, packages

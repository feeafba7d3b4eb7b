"""Checks the arguments of `trialyard.search.Tuner`, and completes them for storing."""

import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trialyard.core.errors import TrialyardError
from trialyard.core.objective import ASSUMED
from trialyard.engine.config.findings import Findings
from trialyard.search.arguments import Problem, problems_alone, read_rules, why_outside
from trialyard.search.candidates import Candidates
from trialyard.search.encoding import UnitCube
from trialyard.search.sampler import Sampler


def check(arguments: dict[str, Any], space: Any, folder: Path, findings: Findings) -> None:
    """`space` is None if it has problems of its own. A relative path starts at `folder`."""
    if arguments.get("seed") is None:
        arguments["seed"] = secrets.randbits(31)  # stored, so that the search can be repeated
    problems = list(problems_alone(arguments))
    sound = {name: value for name, value in arguments.items() if name not in dict(problems)}
    if space is not None:
        cube = UnitCube(space)
        problems += _problems_in_space(sound, cube)
        if sound.get("warm_start"):
            problems += _settle_warm_start(arguments, cube, folder)
    for name, problem in problems:
        findings.error(f"tuner.classArgs.{name}", problem)


def _problems_in_space(arguments: dict[str, Any], cube: UnitCube) -> Iterator[Problem]:
    rules, problems = read_rules(arguments.get("constraints") or [], cube, strict=True)
    yield from problems
    nothing = np.empty((0, len(cube.columns)))
    candidates = Candidates(cube, rules, nothing, np.random.default_rng(0))
    if not (has_room := len(candidates.anywhere()) > 0):
        yield "constraints", "no point of the space keeps them all, or too few to find"
    for number, point in enumerate(arguments.get("initial_points") or []):
        if problem := why_outside(point, cube):
            yield f"initial_points[{number}]", problem
        elif has_room and not len(candidates.completing(point)):
            yield f"initial_points[{number}]", "breaks the constraints"


def _settle_warm_start(
    arguments: dict[str, Any], cube: UnitCube, folder: Path
) -> Iterator[Problem]:
    from trialyard.results.locate import find_folder, is_experiment
    from trialyard.search.warm_start import earlier_trials

    given = arguments["warm_start"]
    beside_config = folder / os.path.expanduser(given)
    is_meant = is_experiment(beside_config) or (os.sep in str(given) and beside_config.is_dir())
    try:
        found = find_folder(beside_config if is_meant else given)
        arguments["warm_start"] = str(found)  # the tuner runs in another folder
        if not Sampler(cube, [], earlier_trials(found, ASSUMED)).earlier_best():
            yield "warm_start", "none of its finished trials lies in this search space"
    except TrialyardError as error:
        yield "warm_start", str(error)

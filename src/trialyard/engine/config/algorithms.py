"""Checks a config's tuner and assessor, and the search space against its tuner."""

import copy
import functools
import importlib
import inspect
import logging
import os
import secrets
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nni.tools.package_utils import get_algo_meta, get_all_algo_meta

from trialyard import search
from trialyard.core.errors import TrialyardError, install_command, suggest
from trialyard.core.objective import ASSUMED, DIRECTIONS, Direction, Objective
from trialyard.core.space import SHAPES, Choice, is_number, parse
from trialyard.engine.config import ASSESSOR, TUNER
from trialyard.engine.config.files import Findings
from trialyard.engine.config.space import SpaceCheck, SpaceRules

Settings = dict[str, Any]

_BOUNDED = [kind for kind in SHAPES if "normal" not in kind]
_PLAIN = ["choice", "randint", "uniform", "quniform"]
SPACE_RULES = {
    "TPE": SpaceRules(),
    "Random": SpaceRules(),
    "GridSearch": SpaceRules(),
    "Batch": SpaceRules(types=["choice"], nested=False),
    "Evolution": SpaceRules(free_form=True),
    "PBT": SpaceRules(free_form=True),
    "Hyperband": SpaceRules(free_form=True),
    "GP": SpaceRules(types=_BOUNDED, nested=False, text=False),
    "DNGO": SpaceRules(types=_BOUNDED, nested=False, text=False),
    "Metis": SpaceRules(types=_PLAIN, nested=False, text=False),
    "SMAC": SpaceRules(types=[*_PLAIN, "loguniform"], nested=False),
    "BOHB": SpaceRules(types=["choice", "randint", "uniform", "loguniform"], nested=False),
}
_OLD_NAS = "searches only NNI 1's architecture spaces; use nni.nas, or Evolution"
UNSUPPORTED = {
    "NetworkMorphism": "fails on current numpy; use nni.nas",
    "PPO": _OLD_NAS,
    "RegularizedEvolutionTuner": _OLD_NAS,
}
# For an algorithm whose library is missing: our extra that has it, and one to use instead.
EXTRAS = {
    "Anneal": ("tuners", "TPE"),
    "TPE_legacy": ("tuners", "TPE"),
    "BOHB": ("bohb", "Hyperband"),
    "DNGO": ("tuners", "GP"),
}
REMEDIES = {
    "SMAC": "NNI's smac extra has it but seldom builds now, so use GP, or TPE for text choices",
}
# Arguments that take one of a few words.
ALLOWED_VALUES = {
    "optimize_mode": DIRECTIONS,
    "exec_mode": ("serial", "parallelism"),
    "utility": ("ei", "ucb", "poi"),
}
# These stop trials themselves, and talk to the manager as soon as they are built.
ADVISORS = ("Hyperband", "BOHB")
# Ours are named by their class, and are checked like NNI's.
OWN = {"tuner": TUNER, "assessor": ASSESSOR}
_OWN_OR_MISSPELT = [["trialyard", name] for name in ("search", "Tuner", "Assessor")]
_OWN_SEARCHES = ("trialyard.search.", "trialyard.tune.")  # a rerun takes any tuner's space
GOAL_ARGUMENTS = ("maximize", "minimize", "require")
# These choose without looking at scores.
IGNORE_SCORES = ("Random", "GridSearch", "Batch")


@functools.cache
def _builtins() -> dict[str, Any]:
    """Return NNI's algorithms by lower-case name and alias. NNI would parse its list each time."""
    listed = (meta for meta in get_all_algo_meta() if meta.is_builtin)
    return {name.lower(): meta for meta in listed for name in (meta.name, meta.alias) if name}


def builtin_name(algorithm: Settings) -> str | None:
    """Return the usual name of one of NNI's algorithms, or None for any other."""
    meta = _builtins().get(str(algorithm["name"]).lower()) if algorithm.get("name") else None
    return meta.name if meta else None


def is_custom(tuner: Settings) -> bool:
    """Return whether the tuner is a user's own, named by its class or with `nnictl algo`."""
    if builtin_name(tuner):
        return False
    if tuner.get("name") and get_algo_meta(str(tuner["name"])):
        return True
    return "className" in tuner and not str(tuner["className"]).startswith(_OWN_SEARCHES)


def check_algorithms(config: Settings, findings: Findings) -> None:
    """Check the tuner and the assessor, and write their one direction into both."""
    classes: dict[str, type] = {}
    for role in ("tuner", "assessor"):
        if role in config and (found := _check_algorithm(config[role], role, findings)):
            classes[role] = found
    if "assessor" in config and builtin_name(config.get("tuner", {})) in ADVISORS:
        findings.warn("assessor", "is ignored, since this tuner stops trials itself")
        del config["assessor"]
    _share_goals(config, findings)
    _resolve_direction(config, classes, findings)


def _share_goals(config: Settings, findings: Findings) -> None:
    """Copy our tuner's named goals and limits to the assessor, and set the direction by them."""
    tuner, assessor = config.get("tuner", {}), config.get("assessor")
    arguments = tuner.get("classArgs", {})
    if tuner.get("className") != OWN["tuner"] or not any(map(arguments.get, GOAL_ARGUMENTS)):
        return
    from trialyard.search.arguments import problems_alone  # slow to import

    given = {name: arguments.get(name) for name in ("optimize_mode", *GOAL_ARGUMENTS)}
    if any(problems_alone(given)) or given["optimize_mode"] not in (None, *DIRECTIONS):
        return  # the tuner's own check names them
    objective = Objective.of_arguments(given)
    assert objective
    if given["optimize_mode"] not in (None, objective.direction):
        findings.error("tuner.classArgs.optimize_mode", f"contradicts `{objective}`; remove it")
    arguments["optimize_mode"] = objective.direction.value
    if assessor and assessor.get("className") == OWN["assessor"]:
        assessor["classArgs"] |= {name: arguments.get(name) for name in GOAL_ARGUMENTS}
    elif assessor and not objective.is_plain:
        findings.error(
            "assessor",
            f"sees only the score, and would stop the best trials; use {OWN['assessor']}",
        )


def check_space(space: Any, tuner: Settings, findings: Findings) -> None:
    """Check a search space against its tuner, unless that is a user's own, with its own format."""
    name = builtin_name(tuner)
    if is_custom(tuner) or "config_space" in tuner.get("classArgs", {}):
        return
    rules = SPACE_RULES.get(str(name), SpaceRules(conditions=not name))
    SpaceCheck(str(name), rules, findings).check(space)
    if name and not findings.errors:
        _dry_run(tuner, "tuner", findings, space)


def _check_algorithm(algorithm: Settings, role: str, findings: Findings) -> type | None:
    """Check a tuner or an assessor, and return its class unless it is a user's own."""
    if ("name" in algorithm) == ("className" in algorithm):
        findings.error(role, "needs either a name, or a className for your own")
        return None
    if algorithm.get("className", "").split(".")[:2] in _OWN_OR_MISSPELT:
        return _check_trialyard_class(algorithm, role, findings)
    if "className" in algorithm:
        _check_custom(algorithm, role, findings)
        return None
    name = algorithm["name"]
    meta = _builtins().get(name.lower()) or get_algo_meta(name)
    if meta is None or _role_of(meta) != role:
        known = (m.name for m in get_all_algo_meta() if _role_of(m) == role)
        hint = suggest(name, (other for other in known if other not in UNSUPPORTED))
        findings.error(f"{role}.name", f"unknown {role} {name!r}; {hint}")
    elif meta.is_builtin and meta.name in UNSUPPORTED:
        findings.error(f"{role}.name", f"{meta.name} {UNSUPPORTED[meta.name]}")
    elif meta.is_builtin:
        try:
            found = _class_of(meta.name)
        except ImportError as error:
            remedy = REMEDIES.get(meta.name, "install it, or use TPE")
            if meta.name in EXTRAS:
                extra, other = EXTRAS[meta.name]
                remedy = f"use {other}, or run: {install_command(extra)}"
            findings.error(f"{role}.name", f"{meta.name} needs {error.name or error}; {remedy}")
            return None
        if _check_arguments(algorithm.get("classArgs", {}), found, f"{role}.classArgs", findings):
            _dry_run(algorithm, role, findings)
        return found
    return None


def _role_of(meta: Any) -> str:
    return "assessor" if meta.algo_type == "assessor" else "tuner"


def _class_of(name: str) -> type:
    module, _, class_name = _builtins()[name.lower()].class_name.rpartition(".")
    return getattr(importlib.import_module(module), class_name)


def _check_trialyard_class(algorithm: Settings, role: str, findings: Findings) -> type | None:
    if algorithm["className"] != OWN[role]:
        findings.error(f"{role}.className", f"trialyard's {role} is {OWN[role]}")
        return None
    found = getattr(search, role.title())
    _check_arguments(algorithm.setdefault("classArgs", {}), found, f"{role}.classArgs", findings)
    return found


def _check_custom(algorithm: Settings, role: str, findings: Findings) -> None:
    package, dot, _ = algorithm["className"].partition(".")
    folder = algorithm["codeDirectory"]
    if not (package and dot):
        findings.error(f"{role}.className", "must name the module too, as in my_tuner.MyTuner")
    elif not (
        package in sys.modules or PathFinder.find_spec(package, [folder]) or find_spec(package)
    ):
        findings.error(f"{role}.className", f"no module {package!r} is installed or in {folder}")


def _check_arguments(arguments: Settings, algorithm: type, where: str, findings: Findings) -> bool:
    """Check `classArgs` against the class's signature, and return whether all are valid."""
    before = len(findings.errors)
    accepted = inspect.signature(algorithm).parameters
    for name, value in arguments.items():
        if name not in accepted:
            hint = suggest(name, accepted) if accepted else "this one takes none"
            findings.error(f"{where}.{name}", f"unknown argument; {hint}")
        elif name in ALLOWED_VALUES and value not in ALLOWED_VALUES[name]:
            findings.error(
                f"{where}.{name}", f"unknown {value!r}; {suggest(value, ALLOWED_VALUES[name])}"
            )
        elif is_number(accepted[name].default) and not is_number(value):
            findings.error(f"{where}.{name}", f"must be a number, not {value!r:.60}")
        elif name in ("R", "min_budget", "max_budget", "population_size") and value < 1:
            findings.error(f"{where}.{name}", f"must be at least 1, not {value}")
        elif name == "eta" and value <= 1:
            findings.error(f"{where}.{name}", f"must be above 1, not {value}")
    return len(findings.errors) == before


def _dry_run(algorithm: Settings, role: str, findings: Findings, space: Any = None) -> None:
    """Build the algorithm, and draw one point, to catch what no rule here foresees."""
    name = str(builtin_name(algorithm))
    if name in ADVISORS or name == "SMAC":  # it writes files and reads the command line
        return
    arguments = dict(_builtins()[name.lower()].class_args or {})
    arguments |= {"all_checkpoint_dir": "unused"} if name == "PBT" else {}
    muted = logging.root.manager.disable
    logging.disable()
    try:
        built = _class_of(name)(**arguments | algorithm.get("classArgs", {}))
        if space is not None:
            built.update_search_space(copy.deepcopy(space))
            built.generate_parameters(0)
    except Exception as error:
        where = f"{role}.classArgs" if space is None else "search space"
        findings.error(where, f"{name} cannot use this: {' '.join(str(error).split())}")
    finally:
        logging.disable(muted)


def _resolve_direction(config: Settings, classes: dict[str, type], findings: Findings) -> None:
    """Give the tuner and the assessor one direction, and report a clash or an assumed default."""
    stated: dict[str, Direction] = {}
    assumed: dict[str, Direction] = {}
    unset_roles, is_misspelt = [], False
    for role in (role for role in ("tuner", "assessor") if role in config):
        mode = config[role].get("classArgs", {}).get("optimize_mode")
        if objective := Objective.if_stated(mode):
            stated[role] = objective.direction
        elif mode is not None:
            is_misspelt = True  # which is an error of its own
        elif role in classes:
            name = builtin_name(config[role])
            parameter = inspect.signature(classes[role]).parameters.get("optimize_mode")
            if name == "Curvefitting":
                stated["Curvefitting assessor"] = Direction.MAXIMIZE  # it knows no other way
            elif parameter:
                unset_roles.append(role)
                if name not in IGNORE_SCORES:
                    assumed[role] = Direction(parameter.default)
    if len(set(stated.values())) > 1:
        clash = " and ".join(f"the {role} would {mode}" for role, mode in stated.items())
        findings.error("tuner.classArgs.optimize_mode", f"{clash}; give both the same direction")
    elif modes := stated or assumed:
        mode = next(iter(modes.values()))  # of two defaults, the tuner's
        is_given = is_misspelt or stated.keys() & {"tuner", "assessor"}
        if assumed and not is_given:
            both = "both the tuner and the assessor" if len(stated | assumed) > 1 else "the search"
            findings.warn("tuner.classArgs.optimize_mode", f"is not set, so {both} will {mode}")
        for role in unset_roles:
            config[role].setdefault("classArgs", {})["optimize_mode"] = mode.value


if TYPE_CHECKING:
    from trialyard.search.arguments import Problem
    from trialyard.search.encoding import UnitCube


def check_own_tuner(
    arguments: dict[str, Any], space: Any, folder: Path, findings: Findings
) -> None:
    """Check the arguments of `trialyard.search.Tuner`, and complete them for storing.

    `space` is None if it has problems of its own. A relative path starts at `folder`.
    """
    from trialyard.search.arguments import problems_alone  # slow to import
    from trialyard.search.encoding import UnitCube

    if arguments.get("seed") is None:
        arguments["seed"] = secrets.randbits(31)  # stored, so that the search can be repeated
    problems = list(problems_alone(arguments))
    valid = {name: value for name, value in arguments.items() if name not in dict(problems)}
    if space is not None:
        cube = UnitCube(space)
        problems += _problems_in_space(valid, cube)
        if valid.get("warm_start"):
            problems += _resolve_warm_start(arguments, cube, folder)
    for name, problem in problems:
        findings.error(f"tuner.classArgs.{name}", problem)


def _problems_in_space(arguments: dict[str, Any], cube: "UnitCube") -> Iterator["Problem"]:
    import numpy as np

    from trialyard.search.arguments import read_rules, why_outside
    from trialyard.search.sampler import Candidates

    rules, problems = read_rules(arguments.get("constraints") or [], cube, strict=True)
    yield from problems
    candidates = Candidates(cube, rules, set(), np.random.default_rng(0))
    if not (has_room := len(candidates.anywhere()) > 0):
        yield "constraints", "no point of the space keeps them all, or too few to find"
    for number, point in enumerate(arguments.get("initial_points") or []):
        if problem := why_outside(point, cube):
            yield f"initial_points[{number}]", problem
        elif has_room and not len(candidates.completing(point)):
            yield f"initial_points[{number}]", "breaks the constraints"


def _resolve_warm_start(
    arguments: dict[str, Any], cube: "UnitCube", folder: Path
) -> Iterator["Problem"]:
    """Replace `warm_start` by the earlier experiment's folder, and yield its problems."""
    from trialyard.results.folders import find_folder, is_experiment
    from trialyard.search.history import earlier_trials

    given = arguments["warm_start"]
    beside_config = folder / os.path.expanduser(given)
    is_path = is_experiment(beside_config) or (os.sep in str(given) and beside_config.is_dir())
    try:
        found = find_folder(beside_config if is_path else given)
        arguments["warm_start"] = str(found)  # the tuner runs in another folder
        finished = (one for one in earlier_trials(found, ASSUMED) if one.result)
        if all(cube.row(trial.point) is None for trial in finished):
            yield "warm_start", "none of its finished trials lies in this search space"
    except TrialyardError as error:
        yield "warm_start", str(error)


def check_edited_space(space: Any, config: dict[str, Any], findings: Findings) -> None:
    """Raise InputError unless a running experiment's tuner can search this new space."""
    if config.get("experimentType") != "nas":
        check_space(space, config.get("tuner") or {}, findings)
    findings.raise_errors()
    if " -m trialyard.sweep." in (config.get("trialCommand") or ""):
        for name in _lost_parameters(config.get("searchSpace"), space):
            findings.error(
                name, "cannot be removed, since every trial needs it; give it one option"
            )
    findings.raise_errors()


def _lost_parameters(old: Any, new: Any, prefix: str = "") -> Iterator[str]:
    """Yield the names that a new space lacks, unless they went with their option of a choice."""
    for name, spec in (old or {}).items():
        if name not in new:
            yield f"{prefix}{name}"
        elif isinstance(was := parse(spec), Choice) and isinstance(now := parse(new[name]), Choice):
            for option in was.options:
                for kept in now.groups_named(option):
                    yield from _lost_parameters(option, kept, f"{prefix}{name}.{option['_name']}.")

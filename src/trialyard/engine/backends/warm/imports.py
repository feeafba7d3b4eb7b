"""Works out what a script imports, without running it.

Only installed libraries may be loaded ahead. The user's own modules are read for further imports,
and loaded anew by each trial so that edits count.
"""

from __future__ import annotations

import ast
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec

_OWN_FOLDER = os.path.abspath(f"{__file__}/../../../..")  # the package trialyard
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, _OWN_FOLDER + os.sep)
_STANDARD_MODULES = getattr(sys, "stdlib_module_names", ())  # from Python 3.10 on
# Code that may change what a later import does. The choice of GPUs is read only on first use.
_SETUP = re.compile(
    r"environ(\[(?!'CUDA_VISIBLE_DEVICES')[^\n]*?\] \+?= |\.(update|setdefault|pop)\(| \|= )"
    r"|del os\.environ|putenv\(|load_dotenv\(|sched_setaffinity\("
    r"|sys\.path(\.insert\(|(\[.*\])? = )"
)


def is_installed(origin: str | None) -> bool:
    """Return whether a module's file is that of a library, and none of the user's own."""
    if not isinstance(origin, str) or not os.path.isabs(origin):
        return True  # built into Python or a library
    return origin.startswith(_LIBRARY_FOLDERS) or bool(re.search("/(site|dist)-packages/", origin))


@dataclass
class Plan:
    """What the server loads ahead for one script."""

    imports: list[tuple[str, list[str]]] = field(default_factory=list)  # module, names from it
    own_modules: set[str] = field(default_factory=set)
    preload: str = ""  # `__preload__`: a `module:function` that loads the data of all trials
    note: str = ""  # set if some imports must wait for the trial
    may_preload_lazy: bool = True  # whether what a trial imports later may be loaded ahead too
    stamps: dict[str, float] = field(default_factory=dict, compare=False)

    def is_current(self) -> bool:
        """Return whether no file that the plan was made from has changed."""
        return all(_stamp(path) == stamp for path, stamp in self.stamps.items())


def _stamp(path: str) -> float:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


def plan_imports(target: list[str]) -> Plan:
    """Return the plan for `target`: a script, or `-m` and a module."""
    reader = _Reader()
    reader.plan.stamps[sys.path[0]] = _stamp(sys.path[0])  # a new file there may hide a library
    if target[0] != "-m":
        reader.read(target[0], package="")
    elif (spec := _find(target[1])) and spec.origin:
        reader.take(target[1].rpartition(".")[0], [])
        if spec.submodule_search_locations:
            reader.take(target[1], [])
        else:
            reader.read(spec.origin, spec.parent or "")
    if (
        reader.uses_optimizer
        and not reader.plan.note
        and ("torch" in (name.split(".")[0] for name, _ in reader.plan.imports))
    ):
        reader.plan.imports.append(("torch._dynamo", []))  # the first optimiser loads it
    return reader.plan


def _find(name: str) -> ModuleSpec | None:
    """Locate a module without importing its parents."""
    parent, _, _ = name.rpartition(".")
    try:
        if not parent:
            return (
                name not in sys.builtin_module_names and PathFinder.find_spec(name)
            ) or find_spec(name)
        spec = _find(parent)
        folders = spec and spec.submodule_search_locations
        return PathFinder.find_spec(name, list(folders)) if folders else None
    except (ImportError, KeyError, ValueError):
        return None


class _Reader:
    """Builds a plan from the top-level statements of a script and of the user's modules."""

    def __init__(self) -> None:
        self.plan = Plan()
        self.uses_optimizer = False
        self.setup_at = ""
        self.setup_functions: set[str] = set()

    def read(self, path: str, package: str) -> None:
        if path in self.plan.stamps:
            return
        self.plan.stamps[path] = _stamp(path)
        try:
            with open(path, "rb") as file:
                tree = ast.parse(file.read())
        except (OSError, SyntaxError, ValueError):
            return  # the trial will show the error
        for statement in _top_level(tree.body):
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    self.take(alias.name, [])
            elif isinstance(statement, ast.ImportFrom):
                base = package.rsplit(".", statement.level - 1)[0] if statement.level else ""
                name = ".".join(filter(None, [base, statement.module]))
                self.take(name, [alias.name for alias in statement.names])
            else:
                self._note_code(statement, path)

    def _note_code(self, statement: ast.stmt, path: str) -> None:
        """Note whether a statement changes the environment in which later imports load."""
        code = ast.unparse(statement)
        if found := re.fullmatch(r"__preload__ = '([\w.:]+)'", code):
            self.plan.preload = found[1]
        self.uses_optimizer |= bool(re.search(r"\boptim\b|\b(SGD|AdamW?)\(", code))
        called = set(re.findall(r"(\w+)\(", code))
        sets_up = bool(_SETUP.search(code) or called & self.setup_functions)
        self.plan.may_preload_lazy &= not sets_up
        if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
            if sets_up:
                self.setup_functions.add(statement.name)
        elif sets_up or "basicConfig" in called:  # which does nothing once NNI has set up logging
            self.setup_at = self.setup_at or f"{os.path.basename(path)}:{statement.lineno}"

    def take(self, name: str, members: list[str]) -> None:
        """Plan one import: load a library ahead, or read a module of the user's."""
        top = _find(name.split(".")[0]) if name else None
        if top is None:
            return
        if not is_installed(top.origin or next(iter(top.submodule_search_locations or []), None)):
            self.plan.own_modules.add(top.name)
            parts = name.split(".")
            parents = [".".join(parts[: count + 1]) for count in range(len(parts))]
            for own in [*parents, *(f"{name}.{member}" for member in members)]:
                if (spec := _find(own)) and spec.origin:
                    self.read(spec.origin, spec.parent or "")
        elif not self.setup_at:
            self.plan.imports.append((name, members))
        elif top.name not in _STANDARD_MODULES and not self.plan.note:
            self.plan.may_preload_lazy = False
            self.plan.note = (
                f"importing {top.name} cold, since {self.setup_at} first changes the environment"
            )


def _top_level(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements that run on import, with those in the body of a `try`."""
    for statement in statements:
        if isinstance(statement, ast.Try):
            yield from _top_level(statement.body)
        else:
            yield statement

"""A digest of a function and of all that it refers to, the same in every process.

A pickle's bytes would not do: they hold line numbers, file names and the ids of classes.
"""

import contextlib
import dis
import hashlib
import os
import pickle
import sys
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from trialyard.engine.backends.warm.imports import is_installed

MOST_PATHS = 50  # more are a list of data


def is_own(module: ModuleType | None) -> bool:
    """Whether a module is the user's, and no installed library."""
    return module is not None and not is_installed(vars(module).get("__file__"))


def variables_of(holder: Any) -> dict[str, Any]:
    """Return what a module or a class holds, but for Python's own entries."""
    return {
        name: value
        for name, value in vars(holder).items()
        if not name.startswith(("__", "_abc_")) or isinstance(value, FunctionType)
    }


class Fingerprint:
    """Notes the user's own modules that it meets, and with `is_deep` includes what they hold."""

    def __init__(self, value: Any, is_deep: bool = False) -> None:
        self.modules: dict[str, ModuleType] = {}
        self.imports: set[str] = set()  # within the user's functions, so perhaps not yet run
        self.paths: set[str] = set()  # absolute ones, where the function might write
        self._hash, self._is_deep = hashlib.sha256(), is_deep
        self._seen: dict[int, tuple[int, Any]] = {}  # which keeps each alive, so that ids stay
        waiting = [iter([value])]
        while waiting:  # without recursion, since data may be nested deeply
            if (item := next(waiting[-1], self)) is self:
                waiting.pop()
            elif not self._add_plain(item):
                self._seen[id(item)] = len(self._seen), item
                waiting.append(self._parts(item))
        self.digest = self._hash.hexdigest()

    def _add_plain(self, value: Any) -> bool:
        if isinstance(value, str | PurePath) and len(self.paths) < MOST_PATHS:
            self._note_path(str(value))
        if value is None or type(value) in (bool, int, float, complex, str):
            text = hex(value) if type(value) is int else ascii(value)
            self._hash.update(f"{text};".encode())
        elif type(value) in (bytes, bytearray, pickle.PickleBuffer):
            self._hash.update(value.raw() if type(value) is pickle.PickleBuffer else value)
        elif id(value) in self._seen and type(value) not in (tuple, frozenset):
            self._hash.update(f"@{self._seen[id(value)][0]};".encode())
        else:
            return False
        return True

    def _note_path(self, text: str) -> None:
        if text.startswith(("/", "~/", "../")) and 1 < len(text) < 256 and text.isprintable():
            self.paths.add(os.path.abspath(os.path.expanduser(text)))

    def _parts(self, value: Any) -> Iterator[Any]:
        yield type(value).__qualname__
        if type(value) in (list, tuple):
            yield len(value)
            yield from value
        elif type(value) is dict:
            yield from (*value, *value.values())
        elif type(value) in (set, frozenset):
            yield from sorted(value, key=repr)
        elif isinstance(value, ModuleType):
            yield from self._module(value)
        elif isinstance(value, CodeType):
            self.imports.update(_imports(value) if self._is_deep else ())
            yield from (value.co_code, value.co_consts, value.co_names)
        elif isinstance(value, FunctionType | type):
            yield from self._definition(value)
        elif isinstance(value, staticmethod | classmethod | property):
            yield value.fget if isinstance(value, property) else value.__func__
        else:
            yield from self._state(value)

    def _module(self, module: ModuleType) -> Iterator[Any]:
        yield module.__name__
        spec = vars(module).get("__spec__")
        is_loading = getattr(spec, "_initializing", False)
        if is_own(module) and spec and not is_loading and module.__name__ != "__main__":
            self.modules[module.__name__] = module
            if self._is_deep:
                yield variables_of(module)

    def _definition(self, value: Any) -> Iterator[Any]:
        yield value.__qualname__
        module = sys.modules.get(value.__module__ or "")
        if module and value.__module__ != "__main__":
            yield module
            if not is_own(module):
                if (
                    "<locals>" in value.__qualname__
                ):  # a library's wrapper, around the user's values
                    yield from _enclosed(value)
                return
        if isinstance(value, type):
            yield from (value.__bases__, variables_of(value))
            return
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
        yield from _enclosed(value)
        for name in _names(value.__code__) if self._is_deep else ():
            if name in value.__globals__:
                yield value.__globals__[name]
            elif is_own(imported := sys.modules.get(name)):  # within the function
                yield imported

    def _state(self, value: Any) -> Iterator[Any]:
        """Yield what a pickle would hold. A lock or a file has nothing but its type."""
        torch = sys.modules.get("torch")
        with contextlib.suppress(Exception):  # any object's __reduce__ may raise anything
            if torch and isinstance(value, torch.Tensor):  # whose own pickle holds an address
                yield tuple(value.shape)
                yield value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
                return
            if hasattr(value, "__wrapped__") and callable(value):
                yield value.__wrapped__
            reduced = value.__reduce_ex__(5)
            for part in [reduced] if isinstance(reduced, str) else reduced:
                yield list(part) if isinstance(part, Iterator) else part
            return
        if isinstance(value, Mapping):
            yield dict(value)


def _enclosed(definition: Any) -> Iterator[Any]:
    for cell in getattr(definition, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # it is empty
            yield cell.cell_contents


def _imports(code: CodeType) -> Iterator[str]:
    """Yield what the code imports. A name from a package may be a module too."""
    module = ""
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME":
            yield (module := step.argval)
        elif step.opname == "IMPORT_FROM":
            yield f"{module}.{step.argval}"


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)

"""Finds the user's own code that a search runs, so that an edit of it is noticed.

For a command, that is its `SourceFiles`. For a function, it is a `Fingerprint` and its modules.
"""

import ast
import contextlib
import dis
import hashlib
import inspect
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from trialyard.engine.backends.warm.imports import is_installed
from trialyard.results.code import Revision, revision_of

SCRIPTS = (".py", ".sh", ".bash", ".r", ".jl", ".js", ".lua", ".pl", ".rb")
SETTINGS = (".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".gin")
SETTINGS_FOLDERS = ("conf", "config", "configs")  # as Hydra's
MAX_FILE_BYTES, MAX_FILES = 2**20, 2000  # anything beyond is data
MAX_PATHS = 50  # that a function refers to; more are a list of data
_LAUNCHER = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|accelerate launch|deepspeed |mpirun|mpiexec|srun "
)
_TOKEN = re.compile(r"[\w./~@+-]+")


class SourceFiles:
    """The files that a command names, and those that they import or name in turn. None is run."""

    def __init__(self, words: Iterable[str] = ()) -> None:
        words = list(words)
        self.files: set[Path] = set()
        self.places: set[str] = set()  # absolute paths, and those that leave the working folder
        self.is_distributed = bool(_LAUNCHER.search(" ".join(words)))
        self._roots = [Path.cwd()]
        for before, word in zip(["", *words], words, strict=False):
            if before == "-m":
                self.add_module(f"{word}.__main__", self._roots)
            for name in {word, word.rpartition("=")[2], *_TOKEN.findall(word)}:
                self._take(name, Path.cwd(), is_argument=True)

    def _take(self, name: str, beside: Path, is_argument: bool = False) -> None:
        """Note a word that may be a path, and read the script or settings file that it names."""
        if "\0" in name or not 0 < len(name) < 256:
            return
        if re.match(r"(/|~/|\.\./)[\w.]", name):
            self.places.add(os.path.abspath(os.path.expanduser(name)))
        for path in {Path(name).absolute(), beside / name}:
            suffix = path.suffix.lower()
            # A script's own JSON is more often a result than a setting.
            if suffix in SCRIPTS or (suffix in SETTINGS and (is_argument or suffix != ".json")):
                self._read(path)
            elif path.name in SETTINGS_FOLDERS:
                for settings in path.glob("**/*.y*ml"):
                    self._read(settings)

    def _read(self, path: Path) -> None:
        path = Path(os.path.abspath(path))
        if path in self.files or len(self.files) >= MAX_FILES or is_installed(str(path)):
            return
        with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
            if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
                return
            text = path.read_text(errors="replace")
            self.files.add(path)
            if path.suffix == ".py":
                self.is_distributed |= "init_process_group" in text and "spawn(" in text
                names = self._python_names(ast.parse(text), path)
            else:
                self.is_distributed |= bool(_LAUNCHER.search(text))
                names = iter(_TOKEN.findall(text))
            for name in set(names):
                self._take(name, path.parent)

    def _python_names(self, tree: ast.AST, path: Path) -> Iterator[str]:
        """Follow the imports of a Python file, and yield its string constants."""
        if path.parent not in self._roots and not path.with_name("__init__.py").exists():
            self._roots.append(path.parent)
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    self.add_module(alias.name, [path.parent, *self._roots])
            elif isinstance(node, ast.ImportFrom):
                roots = path.parents[node.level - 1 : node.level] if node.level else None
                for alias in node.names:
                    name = ".".join(filter(None, [node.module, alias.name]))
                    self.add_module(name, roots or [path.parent, *self._roots])

    def add_module(self, name: str, roots: Iterable[Path]) -> None:
        """Read a module and its packages, if they lie in one of the folders `roots`."""
        for place in list(roots):
            for part in name.split("."):
                place /= part
                self._read(place / "__init__.py")
                self._read(Path(f"{place}.py"))


def is_own(module: ModuleType | None) -> bool:
    """Return whether a module is the user's, and no installed library."""
    return module is not None and not is_installed(vars(module).get("__file__"))


def variables_of(holder: Any) -> dict[str, Any]:
    """Return what a module or a class holds, but for Python's own entries."""
    return {
        name: value
        for name, value in vars(holder).items()
        if not name.startswith(("__", "_abc_")) or isinstance(value, FunctionType)
    }


class Fingerprint:
    """A digest of a value and of all that it refers to, which is the same in every process.

    A pickle's bytes would not do, since they hold line numbers, file names and the ids of classes.
    It notes the user's own modules that it meets, and with `is_deep` includes what they hold.
    """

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
        """Hash a value that has no parts or was seen before, and return whether it is one."""
        if isinstance(value, str | PurePath) and len(self.paths) < MAX_PATHS:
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
        """Yield the values that make up a value."""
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
                # A library's wrapper may enclose the user's values.
                if "<locals>" in value.__qualname__:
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
    """Yield the values in a function's closure."""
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
    """Yield the global and attribute names that the code and its inner functions use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def code_of(
    function: Callable[..., Any], objects: Mapping[str, Mapping[str, Any]]
) -> tuple[Revision, dict[str, ModuleType]]:
    """Return the revision of a function and its options, and the modules that they reach."""
    own = Fingerprint(function, is_deep=True)
    options = {
        f"{name}={label}": Fingerprint(option, is_deep=True)
        for name, labelled in objects.items()
        for label, option in labelled.items()
    }
    modules: dict[str, ModuleType] = {}
    imported, places = SourceFiles(), {os.getcwd()}
    roots = [
        Path(path).absolute() for path in sys.path if not is_installed(f"{Path(path).absolute()}/")
    ]
    for part in (own, *options.values()):
        modules |= part.modules
        places |= part.paths
        for name in part.imports:
            imported.add_module(name, roots)
    # A trial's `__file__` is the caller's, so a model that it saves beside it is not its own.
    if script := getattr(sys.modules["__main__"], "__file__", None):
        places.add(os.path.dirname(os.path.abspath(script)))
    files = imported.files | {Path(inspect.getfile(module)) for module in modules.values()}
    revision = revision_of(files, places | imported.places, own.digest)
    return revision._replace(options={name: x.digest for name, x in options.items()}), modules

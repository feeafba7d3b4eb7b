"""Finds the user's own files that a command runs, and the paths that they name."""

import ast
import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from trialyard.engine.backends.warm.imports import is_installed

SCRIPTS = (".py", ".sh", ".bash", ".r", ".jl", ".js", ".lua", ".pl", ".rb")
SETTINGS = (".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".gin")
SETTINGS_FOLDERS = ("conf", "config", "configs")  # as Hydra's
LARGEST_BYTES, MOST_FILES = 2**20, 2000  # anything beyond is data
_LAUNCHER = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|accelerate launch|deepspeed |mpirun|mpiexec|srun "
)
_TOKEN = re.compile(r"[\w./~@+-]+")


class Sources:
    """Reads the files that `words` name, and what those import or name in turn. It runs none."""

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
        if path in self.files or len(self.files) >= MOST_FILES or is_installed(str(path)):
            return
        with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
            if not path.is_file() or path.stat().st_size > LARGEST_BYTES:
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
        """Follow the imports, and yield the texts."""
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

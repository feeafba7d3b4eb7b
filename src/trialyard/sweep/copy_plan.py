"""Which of the user's files a trial's working folder gets as copies, and which as links.

A folder of data is copied or linked as a whole, since `os.walk` and `Path.rglob` enter no link
below the folder that they start from, and would find only a part of the data.
"""

import collections
import contextlib
import itertools
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from trialyard.sweep.guard import Guard, is_model

PARENTS = 2  # folders above the working folder, so that `../data` is found
MOST_ENTRIES = 2000  # in all, after which folders are linked
MOST_IN_A_TREE = 200  # entries in and below a folder that is copied as a whole
LARGEST_BYTES, MOST_BYTES = 16 << 20, 256 << 20  # of the files that are copied
MOST_MODEL_BYTES = 4 << 30  # of the models, which a script is likely to write again
FOLDER, LINK = "folder", "link"

_TOOL_FILES = ("pyvenv.cfg", "conda-meta")  # mark an environment
_FOR_OUTPUT = re.compile(
    r"(.*[._-])?(out|output|checkpoint|ckpt|model|weight|saved?|run|multirun|mlrun|result|log"
    r"|exp|experiment|wandb|work_dir)s?",
    re.IGNORECASE,
)

Entry = os.DirEntry[str]


class Copy(NamedTuple):
    size: int
    changed: int


Plan = dict[str, str | Copy]  # by absolute path in the user's folders, each after its folder


def entries_of(folder: str, most: int | None = None) -> list[Entry]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return list(itertools.islice((one for one in entries if one.name != "__pycache__"), most))
    return []


def plan_copy(source: Path, guard: Guard, named: Iterable[str], shared: Collection[str]) -> Plan:
    """Return the plan for the working folder `source`, and have `guard` watch what it links.

    `named` are the paths of the code and its outputs, and `shared` folders are trialyard's own.
    """
    return _Planner(source, guard, named, shared).plan


class _Planner:
    def __init__(
        self, source: Path, guard: Guard, named: Iterable[str], shared: Collection[str]
    ) -> None:
        self.plan: Plan = {}
        self._guard, self._shared, self._room = guard, shared, MOST_ENTRIES
        self._named = {str(one) for name in named for one in (Path(name), *Path(name).parents)}
        self._is_home = source == Path.home()  # where other programs write all the time
        self._files: list[tuple[os.stat_result, str]] = []
        self._linked_models: list[str] = []
        # Folders that are yet to be planned, and whether each lies among outputs.
        self._waiting: collections.deque[tuple[Entry, bool]] = collections.deque()
        for parent in reversed(source.parents[:PARENTS]):
            self._link_entries(str(parent))
        self._open(str(source), entries_of(str(source)), is_output=False)
        while self._waiting:
            self._plan_folder(*self._waiting.popleft())
        self._copy_files()
        for model in self._linked_models:  # last, since the guard holds only so many
            guard.watch_file(model)

    def _link_entries(self, parent: str) -> None:
        self.plan[parent] = FOLDER
        for entry in entries_of(parent):
            self.plan[entry.path] = LINK
            if is_model(entry.name):
                self._linked_models.append(entry.path)
            elif _FOR_OUTPUT.fullmatch(entry.name):
                self._guard.watch_place(entry.path)

    def _open(self, folder: str, entries: list[Entry], is_output: bool) -> None:
        """Make a folder of the trial's own, and plan each of its entries."""
        self.plan[folder] = FOLDER
        self._room -= len(entries)
        for entry in sorted(entries, key=lambda one: one.name):
            self._add_link(entry)
            if self._is_folder(entry):
                self._waiting.append((entry, is_output))

    def _add_link(self, entry: Entry) -> None:
        """Add a link, which becomes a copy if the entry is a file that there is room for."""
        self.plan[entry.path] = LINK
        with contextlib.suppress(OSError):
            if entry.is_file():
                self._files.append((entry.stat(), entry.path))

    def _plan_folder(self, folder: Entry, is_among_outputs: bool) -> None:
        is_output = bool(_FOR_OUTPUT.fullmatch(folder.name))
        is_written = is_output or folder.path in self._named
        if not is_written and (folder.name.startswith(".") or folder.name == "node_modules"):
            return
        if any(os.path.exists(f"{folder.path}/{name}") for name in _TOOL_FILES):
            return
        most = max(0, min(MOST_IN_A_TREE, self._room))
        if is_written or is_among_outputs:
            limit = most if is_among_outputs and folder.path not in self._named else MOST_ENTRIES
            if len(entries := entries_of(folder.path, limit + 1)) <= limit:
                return self._open(folder.path, entries, is_output or is_among_outputs)
        tree = self._tree(folder.path, most + 1)
        if len(tree) > most or folder.is_symlink():
            return self._watch(folder, tree)
        self._room -= len(tree)
        self.plan[folder.path] = FOLDER
        for entry in tree:
            if self._is_folder(entry) and not entry.is_symlink():
                self.plan[entry.path] = FOLDER
            else:
                self._add_link(entry)
                if self._is_folder(entry):
                    self._watch(entry, [])

    def _watch(self, folder: Entry, tree: list[Entry]) -> None:
        """Watch a linked folder, as far as `tree` lists it."""
        self._linked_models += (entry.path for entry in tree if is_model(entry.name))
        for entry in filter(self._is_folder, [folder, *tree]):
            self._guard.watch_folder(entry.path, only_models=self._is_home)

    def _copy_files(self) -> None:
        room = {False: MOST_BYTES, True: MOST_MODEL_BYTES}
        for found, path in sorted(self._files, key=lambda file: file[0].st_size):
            model, size = is_model(path), found.st_size
            is_copied = size <= room[model] and (model or size <= LARGEST_BYTES)
            if is_copied:
                room[model] -= size
                self.plan[path] = Copy(size, found.st_mtime_ns)
            if model or not is_copied:  # a script may know the working folder's own path
                self._guard.watch_file(path)

    def _is_folder(self, entry: Entry) -> bool:
        """Whether it is a folder of the user's, or a link to one."""
        with contextlib.suppress(OSError):  # such as a loop of links
            return entry.is_dir() and entry.path not in self._shared
        return False

    def _tree(self, folder: str, most: int) -> list[Entry]:
        """Return at most so many entries in and below a folder, the upper ones first."""
        tree = entries_of(folder, most)
        for entry in tree:  # which grows meanwhile
            if len(tree) < most and self._is_folder(entry) and not entry.is_symlink():
                tree += entries_of(entry.path, most - len(tree))
        return tree

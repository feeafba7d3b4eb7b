"""A trial's own copy of the working folder. What the trial changes there becomes its files.

Small files and models are copied, and large data is linked. A copy serves one trial at a time, and
is brought up to date for the next, which costs only a look at each file.
"""

import collections
import contextlib
import itertools
import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from trialyard.core.layout import experiments_home
from trialyard.locks import try_lock
from trialyard.sweep.guard import Guard, is_model

PARENTS = 2  # folders above the working folder, so that `../data` is found
MOST_ENTRIES, MOST_IN_A_FOLDER = 2000, 200  # a folder beyond these is linked as a whole
LARGEST_BYTES, MOST_BYTES = 16 << 20, 256 << 20  # of the files that are copied
MOST_MODEL_BYTES = 4 << 30  # of the models, which a script is likely to write again
PARENT = "parent"  # stands for `..` among a trial's files
_LEFT_ALONE = ("__pycache__",)
_TOOL_FILES = ("pyvenv.cfg", "conda-meta")  # mark an environment

FOLDER, LINK = "folder", "link"


class _Copy(NamedTuple):
    size: int
    changed: int


Plan = dict[str, str | _Copy]  # by absolute path in the user's folders


class Workspace:
    def __init__(self, source: Path, pool: Path, guard: Guard, named: Iterable[str] = ()) -> None:
        """`named` are paths in the command, whose folders are copied even if they are large."""
        self._source, self._guard = str(source), guard
        self._top = str([source, *source.parents][: PARENTS + 1][-1])
        self._named = {str(one) for name in named for one in (Path(name), *Path(name).parents)}
        self._shared = {str(experiments_home()), str(pool.parent), str(pool.parent.parent)}
        self._root, self._lock = _take_slot(pool)
        self._started = time.time()
        self._plan = self._make_plan()
        self._update()

    @property
    def folder(self) -> str:
        return self._root + self._source

    def inside(self, path: str) -> str:
        """Return an absolute path into the working folder as one into the copy."""
        is_inside = path == self._source or path.startswith(f"{self._source}/")
        return self._root + path if is_inside else path

    def close(self) -> None:
        os.close(self._lock)

    def _make_plan(self) -> Plan:
        plan: Plan = {}
        for folder in map(str, reversed(Path(self._source).parents[:PARENTS])):
            plan[folder] = FOLDER
            for entry in _entries(folder):
                plan[entry.path] = LINK
                if is_model(entry.name):
                    self._guard.watch_file(entry.path)
        files: list[tuple[os.stat_result, str]] = []
        waiting, room = collections.deque([self._source]), MOST_ENTRIES
        while waiting:
            folder = waiting.popleft()
            most = None if folder in self._named or folder == self._source else MOST_IN_A_FOLDER
            entries = _entries(folder, most and most + 1)
            is_tool = folder != self._source and any(one.name in _TOOL_FILES for one in entries)
            if is_tool or (most and len(entries) > min(most, room)):
                plan[folder] = LINK
                if not is_tool:
                    self._guard.watch_folder(folder)
                continue
            plan[folder], room = FOLDER, room - len(entries)
            for entry in entries:
                plan[entry.path] = LINK
                with contextlib.suppress(OSError):
                    if entry.is_file():
                        files.append((entry.stat(), entry.path))
                    elif entry.is_dir() and not self._is_shared(entry):
                        if entry.is_symlink() and entry.path not in self._named:
                            self._guard.watch_folder(entry.path)
                        else:
                            waiting.append(entry.path)
        return plan | self._copies(files)

    def _is_shared(self, folder: os.DirEntry[str]) -> bool:
        """Whether a folder belongs to a tool, such as `.git`, and holds no trial's files."""
        is_hidden = folder.name.startswith(".") or folder.name == "node_modules"
        return folder.path in self._shared or (is_hidden and folder.path not in self._named)

    def _copies(self, files: list[tuple[os.stat_result, str]]) -> Plan:
        copies: Plan = {}
        room = {False: MOST_BYTES, True: MOST_MODEL_BYTES}
        for found, path in sorted(files, key=lambda file: file[0].st_size):
            model, size = is_model(path), found.st_size
            if size <= room[model] and (model or size <= LARGEST_BYTES):
                room[model] -= size
                copies[path] = _Copy(size, found.st_mtime_ns)
            if model or path not in copies:  # a script may know the working folder's own path
                self._guard.watch_file(path)
        return copies

    def _update(self) -> None:
        os.makedirs(self._root + self._top, exist_ok=True)
        present = {self._top}
        for path, entry in list(self._walk()):
            if self._is_as_planned(path, entry):
                present.add(path)
            elif entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.path)
            else:
                os.unlink(entry.path)
        for path, planned in self._plan.items():
            if path in present:
                continue
            if planned == FOLDER:
                os.mkdir(self._root + path)
            elif planned == LINK or not self._copy(path):
                self._plan[path] = LINK
                os.symlink(path, self._root + path)

    def _copy(self, path: str) -> bool:
        try:
            found = os.stat(shutil.copy2(path, self._root + path))
        except (FileNotFoundError, PermissionError):  # the trial will find the same
            return False
        self._plan[path] = _Copy(found.st_size, found.st_mtime_ns)
        return True

    def _walk(self) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Yield the copy's entries within the planned folders, by their path outside it."""
        waiting = [self._root + self._top]
        while waiting:
            for entry in _entries(waiting.pop()):
                path = entry.path.removeprefix(self._root)
                if self._plan.get(path) == FOLDER and entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
                yield path, entry

    def _is_as_planned(self, path: str, entry: os.DirEntry[str]) -> bool:
        planned = self._plan.get(path)
        if planned == FOLDER:
            return entry.is_dir(follow_symlinks=False)
        if planned == LINK:
            return entry.is_symlink() and os.readlink(entry) == path
        found = entry.stat(follow_symlinks=False)
        return stat.S_ISREG(found.st_mode) and planned == (found.st_size, found.st_mtime_ns)

    def move_changes(self, output: Path) -> None:
        """Move what the trial has made or changed to `output`, under the same names."""
        for path, entry in list(self._walk()):
            if not self._is_as_planned(path, entry):
                parts = Path(os.path.relpath(path, self._source)).parts
                names = (PARENT if part == os.pardir else part for part in parts)
                self._move(Path(entry.path), output.joinpath(*names))

    def _move(self, path: Path, target: Path) -> None:
        if path.is_dir() and not path.is_symlink():  # by its files, to join an earlier run's
            for entry in _entries(str(path)):
                self._move(Path(entry.path), target / entry.name)
            return
        with contextlib.suppress(FileNotFoundError):
            if target.is_dir() or target.lstat().st_mtime >= self._started:  # of its {trial_dir}
                target = target.with_name(f"working-folder-{target.name}")
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() and (linked := os.readlink(path)).startswith(self._root):
            path.unlink()  # as `last.ckpt`, which must still find its file after the move
            path.symlink_to(os.path.relpath(linked, path.parent))
        path.replace(target)


def _entries(folder: str, most: int | None = None) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return [one for one in itertools.islice(entries, most) if one.name not in _LEFT_ALONE]
    return []


def _take_slot(pool: Path) -> tuple[str, int]:
    """Return a copy that no other trial uses, and its lock."""
    pool.mkdir(mode=0o700, parents=True, exist_ok=True)
    for number in itertools.count():
        lock = os.open(pool / f"{number}.lock", os.O_WRONLY | os.O_CREAT, 0o600)
        if try_lock(lock, pool):
            break
        os.close(lock)
    return str(pool / str(number)), lock

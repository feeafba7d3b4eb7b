"""A trial's own copy of the working folder. What the trial changes there becomes its files.

Small files and models are copied, and large data is linked. A copy serves one trial at a time, and
is brought up to date for the next, which costs only a look at each file.
"""

import contextlib
import itertools
import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from trialyard.core.files import experiments_home, try_lock
from trialyard.sweep.copy_plan import FOLDER, LINK, PARENTS, Copy, entries_of, plan_copy
from trialyard.sweep.guard import Guard

PARENT = "parent"  # stands for `..` among a trial's files


class Workspace:
    def __init__(self, source: Path, pool: Path, guard: Guard, named: Iterable[str] = ()) -> None:
        """`named` are the paths of the code and its outputs, whose folders are never links."""
        self._source = str(source)
        self._top = str([source, *source.parents][: PARENTS + 1][-1])
        self._root, self._lock = _take_slot(pool)
        self._started = time.time()
        shared = {str(experiments_home()), str(pool.parent), str(pool.parent.parent)}
        self._plan = plan_copy(source, guard, named, shared)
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
        self._plan[path] = Copy(found.st_size, found.st_mtime_ns)
        return True

    def _walk(self) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Yield the copy's entries within the planned folders, by their path outside it."""
        waiting = [self._root + self._top]
        while waiting:
            for entry in entries_of(waiting.pop()):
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

    def restore(self, output: Path, origins: Mapping[str, str]) -> None:
        """Copy an earlier run's files back, so that a script finds its checkpoint."""
        for name, origin in origins.items():
            target = Path(os.path.normpath(Path(self.folder, origin)))
            if target.parent.resolve().is_relative_to(os.path.realpath(self._root)):  # not linked
                with contextlib.suppress(OSError):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.unlink(missing_ok=True)
                    shutil.copy2(output / name, target, follow_symlinks=False)

    def move_changes(self, output: Path) -> dict[str, str]:
        """Move what the trial has made or changed to `output`, under the same names.

        Return each file's origin, relative to the working folder, by its name in `output`.
        """
        origins = {}
        for path, entry in list(self._walk()):
            if not self._is_as_planned(path, entry):
                parts = Path(os.path.relpath(path, self._source)).parts
                names = (PARENT if part == os.pardir else part for part in parts)
                for origin, target in self._move(Path(entry.path), output.joinpath(*names)):
                    origins[str(target.relative_to(output))] = os.path.relpath(origin, self.folder)
        return origins

    def _move(self, path: Path, target: Path) -> Iterator[tuple[Path, Path]]:
        if path.is_dir() and not path.is_symlink():  # by its files, to join an earlier run's
            for entry in entries_of(str(path)):
                yield from self._move(Path(entry.path), target / entry.name)
            return
        with contextlib.suppress(FileNotFoundError):
            if target.is_dir() or target.lstat().st_mtime >= self._started:  # of its {trial_dir}
                target = target.with_name(f"working-folder-{target.name}")
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() and (linked := os.readlink(path)).startswith(self._root):
            path.unlink()  # as `last.ckpt`, which must still find its file after the move
            path.symlink_to(os.path.relpath(linked, path.parent))
        yield path, path.replace(target)


def _take_slot(pool: Path) -> tuple[str, int]:
    """Return a copy that no other trial uses, and its lock."""
    pool.mkdir(mode=0o700, parents=True, exist_ok=True)
    for number in itertools.count():
        lock = os.open(pool / f"{number}.lock", os.O_WRONLY | os.O_CREAT, 0o600)
        if try_lock(lock, pool):
            break
        os.close(lock)
    return str(pool / str(number)), lock

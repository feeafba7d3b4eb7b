"""A trial's own copy of the working folder. What the trial changes there becomes its files.

Small files and models are copied, and large data is linked and guarded against writes. A copy
serves one trial at a time, and is brought up to date for the next, which costs one `stat` a file.
"""

import collections
import contextlib
import errno
import fcntl
import itertools
import os
import re
import shutil
import signal
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from trialyard.core.files import experiments_home, try_lock

MODEL_SUFFIXES = (
    *(".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors", ".bin", ".h5", ".keras", ".onnx"),
    *(".pkl", ".pickle", ".joblib", ".model", ".msgpack"),
)
MAX_FILES = 300  # each takes a descriptor
MAX_LISTED_ENTRIES = 1000  # entries of one folder
BACKUP_SUFFIX = ".before-trialyard"  # ends the name of a model that a trial had replaced


def is_model(name: str) -> bool:
    """Return whether a file has the suffix of a saved model."""
    return name.lower().endswith(MODEL_SUFFIXES)


class _WatchedFile(NamedTuple):
    descriptor: int
    state: os.stat_result
    is_leased: bool


class WriteGuard:
    """Notices writes to the user's files that a trial can reach outside its working copy.

    A lease makes Linux hold up whoever opens a file for writing, and send us SIGIO first; see
    "Leases" in fcntl(2). Where there are none, as on NFS, a change is noticed afterwards.
    """

    def __init__(self) -> None:
        self._files: dict[str, _WatchedFile] = {}
        # With the time of its last change, and whether only a new model counts.
        self._folders: dict[str, tuple[int | None, bool]] = {}
        self._started = time.time_ns()
        self._on_write: Callable[[], object] = lambda: None
        self._handler = signal.signal(signal.SIGIO, lambda *_: self._on_write())

    def on_write(self, stop: Callable[[], object]) -> None:
        """Call `stop` when a watched file is opened for writing. It must end the writer."""
        self._on_write = stop
        if self._broken_lease():
            stop()

    def watch_file(self, path: str) -> None:
        """Watch an existing file, with a lease if one can be had."""
        if path in self._files or len(self._files) >= MAX_FILES:
            return
        with contextlib.suppress(OSError):
            descriptor, is_leased = os.open(path, os.O_RDONLY | os.O_NONBLOCK), True
            try:
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except OSError as error:
                if error.errno == errno.EAGAIN and not is_model(path):
                    return os.close(descriptor)  # another program writes it, such as its log
                is_leased = False
            self._files[path] = _WatchedFile(descriptor, os.fstat(descriptor), is_leased)

    def watch_folder(self, path: str, only_models: bool = False) -> None:
        """Watch for a new entry. The folder may be made later."""
        self._folders.setdefault(path, (_changed(path), only_models))

    def watch_place(self, path: str) -> None:
        """Watch a model, or a folder for its models, since other programs use such a place too."""
        self.watch_folder(path, only_models=True)
        for model in _models_at(path):
            self.watch_file(model)

    def holds(self, path: str) -> bool:
        """Return whether the path is that of a watched file, which was there before the trial."""
        return path in self._files

    def written(self) -> str | None:
        """Return a watched path that has been written to, or is about to be."""
        if path := self._broken_lease():
            return path
        for path, held in self._files.items():
            with contextlib.suppress(FileNotFoundError):
                now = os.stat(path)
                if (now.st_ino, now.st_mtime_ns) != (held.state.st_ino, held.state.st_mtime_ns):
                    return path
        for folder, (changed, only_models) in self._folders.items():
            if _changed(folder) != changed and (new := self._new_entry(folder, only_models)):
                return new
        return None

    def _broken_lease(self) -> str | None:
        """Return a file that someone waits to write."""
        for path, held in self._files.items():
            if held.is_leased and fcntl.fcntl(held.descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
                return path
        return None

    def _new_entry(self, folder: str, only_models: bool) -> str | None:
        """Return an entry of the folder that is newer than the trial."""
        slack = 10**7  # a file's time comes from a coarse clock
        with contextlib.suppress(OSError):
            for path in _models_at(folder) if only_models else map(str, Path(folder).iterdir()):
                is_new = os.lstat(path).st_ctime_ns > self._started - slack
                if is_new and not path.endswith("__pycache__"):
                    return path
        return None

    def close(self) -> None:
        """Stop watching, and back up each model that a rename, which breaks no lease, replaced."""
        for path, held in self._files.items():
            with open(held.descriptor, "rb") as old, contextlib.suppress(OSError):
                is_replaced = os.stat(path).st_ino != held.state.st_ino
                if is_replaced and is_model(path) and not os.fstat(held.descriptor).st_nlink:
                    with open(path + BACKUP_SUFFIX, "xb") as rescued:
                        shutil.copyfileobj(old, rescued)
        self._files.clear()
        signal.signal(signal.SIGIO, self._handler)


def _changed(path: str) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return None


def _models_at(place: str) -> Iterator[str]:
    if is_model(place) and Path(place).is_file():
        yield place
    with contextlib.suppress(OSError), os.scandir(place) as entries:
        for entry in itertools.islice(entries, MAX_LISTED_ENTRIES):
            if is_model(entry.name) and entry.is_file():
                yield entry.path


PARENTS = 2  # folders above the working folder, so that `../data` is found
MAX_ENTRIES = 2000  # in all, after which folders are linked
MAX_TREE_ENTRIES = 200  # entries in and below a folder that is copied as a whole
MAX_FILE_BYTES, MAX_TOTAL_BYTES = 16 << 20, 256 << 20  # of the files that are copied
MAX_MODEL_BYTES = 4 << 30  # of the models, which a script is likely to write again
FOLDER, LINK = "folder", "link"

_TOOL_FILES = ("pyvenv.cfg", "conda-meta")  # mark an environment
_FOR_OUTPUT = re.compile(
    r"(.*[._-])?(out|output|checkpoint|ckpt|model|weight|saved?|run|multirun|mlrun|result|log"
    r"|exp|experiment|wandb|work_dir)s?",
    re.IGNORECASE,
)

Entry = os.DirEntry[str]


class Copy(NamedTuple):
    """The size and the modification time of a file that is copied."""

    size: int
    changed: int


Plan = dict[str, str | Copy]  # by absolute path in the user's folders, each after its folder


def entries_of(folder: str, max_entries: int | None = None) -> list[Entry]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return list(
            itertools.islice((one for one in entries if one.name != "__pycache__"), max_entries)
        )
    return []


def plan_copy(
    source: Path, guard: WriteGuard, named: Iterable[str], shared: Collection[str]
) -> Plan:
    """Return the plan for the working folder `source`, and have `guard` watch what it links.

    `named` are the paths of the code and its outputs, and `shared` folders are trialyard's own.
    """
    return _Planner(source, guard, named, shared).plan


class _Planner:
    """Decides which of the user's files are copied, and which are linked.

    A folder of data is copied or linked as a whole, since `os.walk` and `Path.rglob` enter no link
    below the folder that they start from, and would find only a part of the data.
    """

    def __init__(
        self, source: Path, guard: WriteGuard, named: Iterable[str], shared: Collection[str]
    ) -> None:
        self.plan: Plan = {}
        self._guard, self._shared, self._entries_left = guard, shared, MAX_ENTRIES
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
        """Plan a folder above the working folder, with a link for each of its entries."""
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
        self._entries_left -= len(entries)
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
        max_entries = max(0, min(MAX_TREE_ENTRIES, self._entries_left))
        if is_written or is_among_outputs:
            limit = (
                max_entries if is_among_outputs and folder.path not in self._named else MAX_ENTRIES
            )
            if len(entries := entries_of(folder.path, limit + 1)) <= limit:
                return self._open(folder.path, entries, is_output or is_among_outputs)
        tree = self._tree(folder.path, max_entries + 1)
        if len(tree) > max_entries or folder.is_symlink():
            return self._watch(folder, tree)
        self._entries_left -= len(tree)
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
        """Turn links to files into copies, the smallest first, while they fit the limits."""
        bytes_left = {False: MAX_TOTAL_BYTES, True: MAX_MODEL_BYTES}
        for found, path in sorted(self._files, key=lambda file: file[0].st_size):
            model, size = is_model(path), found.st_size
            is_copied = size <= bytes_left[model] and (model or size <= MAX_FILE_BYTES)
            if is_copied:
                bytes_left[model] -= size
                self.plan[path] = Copy(size, found.st_mtime_ns)
            if model or not is_copied:  # a script may know the working folder's own path
                self._guard.watch_file(path)

    def _is_folder(self, entry: Entry) -> bool:
        """Return whether an entry is a folder of the user's, or a link to one."""
        with contextlib.suppress(OSError):  # such as a loop of links
            return entry.is_dir() and entry.path not in self._shared
        return False

    def _tree(self, folder: str, max_entries: int) -> list[Entry]:
        """Return at most so many entries in and below a folder, the upper ones first."""
        tree = entries_of(folder, max_entries)
        for entry in tree:  # which grows meanwhile
            if len(tree) < max_entries and self._is_folder(entry) and not entry.is_symlink():
                tree += entries_of(entry.path, max_entries - len(tree))
        return tree


PARENT = "parent"  # stands for `..` among a trial's files


class Workspace:
    """A copy of the working folder, locked for one trial."""

    def __init__(
        self, source: Path, pool: Path, guard: WriteGuard, named: Iterable[str] = ()
    ) -> None:
        """Copy `source` into `pool`. The folders of the paths that are `named` are never links."""
        self._source = str(source)
        self._top = str([source, *source.parents][: PARENTS + 1][-1])
        self._root, self._lock = _take_slot(pool)
        self._started = time.time()
        shared = {str(experiments_home()), str(pool.parent), str(pool.parent.parent)}
        self._plan = plan_copy(source, guard, named, shared)
        self._update()

    @property
    def folder(self) -> str:
        """The working folder within the copy."""
        return self._root + self._source

    def inside(self, path: str) -> str:
        """Return an absolute path into the working folder as one into the copy."""
        is_inside = path == self._source or path.startswith(f"{self._source}/")
        return self._root + path if is_inside else path

    def owns(self, path: Path) -> bool:
        """Return whether a path lies in the copy itself, and not in a folder that it links to."""
        return path.parent.resolve().is_relative_to(os.path.realpath(self._root))

    def close(self) -> None:
        """Release the copy for the next trial."""
        os.close(self._lock)

    def _update(self) -> None:
        """Make the copy match the plan, and keep what already does."""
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
            if self.owns(target):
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
    node = os.environ.get("SLURMD_NODENAME", "")  # a cluster's disk may lock only within a node
    for number in itertools.count():
        name = f"{node}-{number}" if node else str(number)
        lock = os.open(pool / f"{name}.lock", os.O_WRONLY | os.O_CREAT, 0o600)
        if try_lock(lock, pool):
            break
        os.close(lock)
    return str(pool / name), lock

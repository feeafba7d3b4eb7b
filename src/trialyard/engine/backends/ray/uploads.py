"""Chooses what nodes get from this machine: the code folder, and the paths in the command."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from trialyard.core.errors import InputError
from trialyard.core.files import DATABASE
from trialyard.engine.backends.ray.transfer import (
    contents,
    digest,
    is_credential,
    link_target,
    may_be_private,
    names_down_to,
    walk,
)

CODE_FOLDER = "trial-code"  # in the archive, whose top Ray puts on its workers' sys.path
MAX_CODE_BYTES, MAX_CODE_FILES = 400 << 20, 100_000  # Ray takes archives of 500 MiB at most
MAX_DATA_BYTES, MAX_DATA_FILES = 50 << 30, 2_000_000
LARGE_BYTES, LARGE_FILES = 20 << 20, 2000  # named data of that size travels apart from the code
IGNORE_FILES = (".nniignore", ".rayignore")
_NO_CODE = re.compile(r"(.*/)?(\.git|\.\w+_cache|__pycache__|node_modules|nni-experiments)/")
_NEED_NO_CODE = ("trialyard.tables.", "trialyard.tune.")


@dataclass(frozen=True)
class Input:
    """An argument that names data. The node puts the path of its own copy after `prefix`."""

    prefix: str
    path: Path
    digest: str


class Uploads:
    """The code and the data that one experiment sends to its nodes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.packed: set[Path] = set()  # the archive's files and folders
        self.left_behind: list[str] = []  # credentials, and links out of the code folder
        self.files: dict[str, tuple[Path, list[str]]] = {}  # by an input's digest
        self._digests: dict[Path, str] = {}
        self._originals: dict[str, list[Path]] = {}
        self._lock, self._download_lock = threading.Lock(), threading.Lock()

    def pack(self, command: list[str], archive: Path) -> None:
        """Write the code that `command`, the arguments of `python`, may need."""
        target, arguments = _split(command)
        names: list[str] = []
        if not (target[-2:-1] == ["-m"] and target[-1].startswith(_NEED_NO_CODE)):
            named = filter(None, (self._named_path(one)[1] for one in arguments))
            within = [path for path in named if self.folder in path.parents]
            apart = {path for path in within if _is_large(path) or _links_out(path)}
            names = self._code_files(self._file_filter(apart))
        with zipfile.ZipFile(archive, "w", strict_timestamps=False) as packed:
            packed.writestr(zipfile.ZipInfo("README"), f"{CODE_FOLDER} holds a search's code.\n")
            packed.writestr(zipfile.ZipInfo(f"{CODE_FOLDER}/.trialyard"), "")
            for name in names:
                packed.write(self.folder / name, f"{CODE_FOLDER}/{name}", zipfile.ZIP_DEFLATED, 1)
                self.packed.update([self.folder / name, *(self.folder / name).parents])

    def code_files(self) -> list[str]:
        """Return all that may leave this machine. A folder's name ends in `/`."""
        return self._code_files(self._file_filter(set()))

    def _file_filter(self, apart: set[Path]) -> Callable[[str], bool]:
        from pathspec import GitIgnoreSpec

        def patterns(*names: str) -> GitIgnoreSpec:
            files = filter(Path.is_file, (self.folder / name for name in names))
            texts = (file.read_text("utf-8-sig", errors="replace") for file in files)
            return GitIgnoreSpec.from_lines(line for text in texts for line in text.splitlines())

        ignored, untracked = patterns(*IGNORE_FILES), patterns(".gitignore")
        real_folder = self.folder.resolve()

        def is_private(name: str) -> bool:
            if ignored.check_file(name).include is False:  # by a line that starts with !
                return False
            if is_credential(name) or (may_be_private(name) and untracked.match_file(name)):
                return True
            if not (target := link_target(self.folder, name)) or target == real_folder:
                return False
            if not target.is_relative_to(real_folder):
                return True
            return any(is_unwanted(x) or is_private(x) for x in names_down_to(target, real_folder))

        def is_unwanted(name: str) -> bool:
            path = self.folder / name
            marks = ("pyvenv.cfg", "conda-meta", DATABASE) if name.endswith("/") else ()
            is_no_code = _NO_CODE.fullmatch(name) or any((path / one).exists() for one in marks)
            return bool(is_no_code) or ignored.match_file(name)

        def skip(name: str) -> bool:
            if is_unwanted(name) or self.folder / name in apart:
                return True
            if is_left := is_private(name):
                self.left_behind.append(name)
            return is_left

        return skip

    def _code_files(self, skip: Callable[[str], bool]) -> list[str]:
        """Return the files, and the folders too, since a script may write into an empty one."""
        names: list[str] = []
        total = 0

        def skip_or_note(name: str) -> bool:
            if not (is_skipped := skip(name)) and name.endswith("/"):
                names.append(name)
            return is_skipped

        for name, (size, _) in walk(self.folder, skip_or_note):
            names.append(name)
            if (total := total + size) > MAX_CODE_BYTES or len(names) > MAX_CODE_FILES:
                raise InputError(
                    f"the code folder {self.folder} is too large to ship: it passes "
                    f"{MAX_CODE_BYTES >> 20} MiB or {MAX_CODE_FILES:,} files at {name}; list "
                    "what trials do not need in .nniignore; on Ray, name their data in trialCommand"
                )
        return names

    def for_node(self, command: list[str]) -> list[str | Input]:
        """Return `command` with its paths as a node needs them."""
        target, arguments = _split(command)
        if "-m" not in target:
            script = self._absolute(target[-1])
            if script not in self.packed or not script.is_relative_to(self.folder):
                why = "is ignored or outside" if script.exists() else "does not exist in"
                raise InputError(f"the script {target[-1]} {why} the code folder, {self.folder}")
            target[-1] = f"./{script.relative_to(self.folder)}"
        return [*target, *map(self._argument, arguments)]

    def _argument(self, argument: str) -> str | Input:
        prefix, path = self._named_path(argument)
        if path is None:
            return argument
        if path.is_relative_to(self.folder) and (path in self.packed or path == self.folder):
            is_relative = not argument.removeprefix(prefix).startswith(("/", "~", ".."))
            return argument if is_relative else f"{prefix}./{path.relative_to(self.folder)}"
        places = (self.folder, Path.home(), Path(tempfile.gettempdir()))
        if any(place.is_relative_to(path) for place in places):
            return argument  # `/` or `~` is no data set
        with self._lock:
            if path not in self._digests:
                self._digests[path] = self._list(path)
        return Input(prefix, path, self._digests[path])

    def _list(self, path: Path) -> str:
        if link := _links_out(path):
            raise InputError(
                f"{path / link} is a link out of {path} or to a credential, and no such link is "
                "followed to the cluster; name a copy without links, as `cp -rL` makes it"
            )
        files, total = [], 0
        for file in contents(path):
            files.append(file)
            if (total := total + file[1][0]) > MAX_DATA_BYTES or len(files) > MAX_DATA_FILES:
                raise InputError(
                    f"{path} is too large to send to each node: it passes {MAX_DATA_BYTES >> 30} "
                    f"GiB or {MAX_DATA_FILES:,} files; put it on the nodes, and give the script "
                    "its path in a variable"
                )
        self.files[key := digest(path, files)] = (path.parent, [name for name, _ in files])
        return key

    def _named_path(self, argument: str) -> tuple[str, Path | None]:
        """Return the text before the value in `VALUE` or `NAME=VALUE`, and the path it names."""
        name, equals, value = argument.partition("=")
        for prefix, text in (("", argument), (name + equals, value)):
            path = self._absolute(text)
            if text and (os.path.isdir(path) or os.path.isfile(path)):
                return prefix, None if _is_device(path) else path
        return "", None

    def _absolute(self, text: str) -> Path:
        return Path(os.path.normpath(self.folder / os.path.expanduser(text)))

    def original(self, source: str, file: str) -> Path | None:
        """Return a data set's or a network's published file, if this machine can get it."""
        with self._download_lock:
            if not self._originals.get(source):
                # In a process of its own, since the data package loads torch.
                command = [sys.executable, "-P", "-m", "trialyard.data.download", source]
                listed = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
                self._originals[source] = list(map(Path, listed.splitlines()))
        return next((path for path in self._originals[source] if path.name == file), None)


def _split(command: list[str]) -> tuple[list[str], list[str]]:
    """Split a command into the arguments of `python` and those of the script."""
    count = 1 + (command[0] == "-u")
    count += command[count - 1] == "-m"
    return command[:count], command[count:]


def _is_device(path: Path) -> bool:
    is_kernels = any(map(path.is_relative_to, ("/dev", "/proc", "/sys")))
    return is_kernels and not path.is_relative_to("/dev/shm")


def _links_out(path: Path) -> str | None:
    """Return the first link in a folder of data that leads out of it, or to a credential."""
    real, found = path.resolve(), []

    def note_or_skip(name: str) -> bool:
        if is_credential(name):
            return True
        if (target := link_target(path, name)) and (
            not target.is_relative_to(real) or any(map(is_credential, names_down_to(target, real)))
        ):
            found.append(name)
        return bool(found)

    for _ in islice(contents(path, note_or_skip), MAX_DATA_FILES):
        pass
    return found[0] if found else None


def _is_large(path: Path) -> bool:
    total = 0
    for count, (_, (size, _)) in enumerate(contents(path)):
        if (total := total + size) > LARGE_BYTES or count > LARGE_FILES:
            return True
    return False

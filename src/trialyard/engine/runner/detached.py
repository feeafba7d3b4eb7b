"""Carries out `--detach`: the command goes on in the background, and logs its output.

It forks at its start, and keeps the terminal until its search runs. So bad input gets its message
and its exit code as ever, and all that follows the search, such as the export of `tune`, is done.
"""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NoReturn, Self

from trialyard.core.files import FolderLock, atomic_write, holder
from trialyard.core.process import on_stop_signal
from trialyard.results.provenance import read_starts

LOG, RECORD = Path("log", "detached.log"), Path("log", "detached.json")
VERSION = 1


@dataclass
class Record:
    """The state of a detached command, which is stored for `attach`."""

    start: int  # how often the search had started by then; a later resume outdates the record
    search_ended_at: int | None = None  # an offset in the log
    exit_code: int | None = None

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            fields = json.loads((folder / RECORD).read_bytes())
            if fields.pop("version") == VERSION and fields["start"] == len(read_starts(folder)):
                return cls(**fields)
        return None

    def write(self, folder: Path) -> None:
        with contextlib.suppress(OSError), atomic_write(folder / RECORD) as file:
            file.write(json.dumps({"version": VERSION, **asdict(self)}).encode())


@dataclass
class _Command:
    to_parent: int
    folder: Path | None = None  # once it has left the terminal

    def note(self, **fields: int) -> None:
        if self.folder and (record := Record.read(self.folder)):
            Record(**asdict(record) | fields).write(self.folder)


_command: _Command | None = None  # in the forked process


def is_running(folder: Path) -> bool:
    """Return whether a detached command of this experiment is alive, in its search or after it."""
    return holder(folder / LOG.parent) is not None


def how_to_go_on(id_: str) -> str:
    return (
        "The search goes on in the background.\n"
        f"  trialyard attach {id_}   # follows it to its end\n"
        f"  nnictl stop {id_}        # stops it, and keeps its results"
    )


@contextlib.contextmanager
def detachable(is_asked: bool) -> Iterator[None]:
    """Run the block in a process and a session of its own, which `leave_terminal` sets free."""
    global _command
    if not is_asked:
        yield
        return
    sys.stdout.flush()
    from_child, to_parent = os.pipe()
    if child := os.fork():
        os.close(to_parent)
        _stand_in_for(child, from_child)
    os.close(from_child)
    os.setsid()
    _command = _Command(to_parent)
    try:
        yield
    except BaseException as error:
        code = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        _command.note(exit_code=getattr(error, "exit_code", code))
        raise
    _command.note(exit_code=0)


def _stand_in_for(child: int, from_child: int) -> NoReturn:
    """Pass on Ctrl-C, and end as the child does, or as soon as it has left the terminal."""
    with on_stop_signal(lambda number: os.kill(child, number)):
        has_left = bool(os.read(from_child, 1))
    code = 0 if has_left else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(code if code >= 0 else 128 - code)


def leave_terminal(folder: Path) -> None:
    """Once the search runs, send a detached command's output to its log, and end its parent."""
    if not _command:
        return
    FolderLock(folder / LOG.parent, folder.name)  # held until the last word is in the log
    with (folder / LOG).open("ab") as log, open(os.devnull, "rb") as nothing:
        Record(len(read_starts(folder))).write(folder)
        print(how_to_go_on(folder.name), f"Its output is in {folder / LOG}", sep="\n", flush=True)
        for descriptor, file in enumerate((nothing, log, log)):
            os.dup2(file.fileno(), descriptor)
    _command.folder = folder
    with contextlib.suppress(OSError):
        os.write(_command.to_parent, b"\n")


def note_search_end() -> None:
    """Store where the search ended in the log, since `attach` prints the log from there on."""
    if _command and _command.folder:
        _command.note(search_ended_at=os.fstat(1).st_size)

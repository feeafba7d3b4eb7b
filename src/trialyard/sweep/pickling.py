"""Sends a function to its trials in a file. They map its arrays, and so share one copy of them."""

import contextlib
import functools
import inspect
import io
import linecache
import marshal
import mmap
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle

from trialyard.errors import InputError, TrialyardError
from trialyard.files import atomic_write
from trialyard.launch.imports import is_installed
from trialyard.sweep.function_space import Space

VERSION = 1
ALIGNMENT = 64  # bytes, as NumPy and torch align their own memory


class Job(NamedTuple):
    function: Callable[[dict[str, Any]], Any]
    space: Space

    @property
    def inner_function(self) -> Callable[..., Any]:
        """A partial has no name, module or code of its own."""
        function = self.function
        while isinstance(function, functools.partial):
            function = function.func
        return function


class Pickled(NamedTuple):
    body: bytes
    buffers: list[memoryview]  # the caller's own arrays, not copies


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, held: Any) -> Any:
        if type(held) is CodeType:  # cloudpickle drops its file's name, which a traceback needs
            return marshal.loads, (marshal.dumps(held),)
        torch = sys.modules.get("torch")
        if torch and type(held) is torch.Tensor:
            with contextlib.suppress(RuntimeError, TypeError):  # on a GPU, or of a type NumPy lacks
                return torch.from_numpy, (held.numpy(),)  # torch's own way copies its memory
        return super().reducer_override(held)


def pickled(job: Job) -> Pickled:
    """Raises InputError, which names the variable at fault."""
    with _by_value_unless_importable(job.inner_function):
        try:
            return _dumps((job.function, job.space.objects))
        except Exception as error:  # any object's __reduce__ may raise anything
            raise InputError(
                f"{_place_of(job.inner_function)} cannot be sent to a trial{_culprit(job)}: "
                f"{error}; make that inside the function"
            ) from None


def _dumps(value: Any) -> Pickled:
    body = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(body, protocol=5, buffer_callback=buffers.append).dump(value)
    return Pickled(body.getvalue(), [buffer.raw() for buffer in buffers])


@contextlib.contextmanager
def _by_value_unless_importable(function: Any) -> Iterator[None]:
    """A module that calls `optimize` as it loads would do so again in each trial."""
    module = inspect.getmodule(function)
    spec = getattr(module, "__spec__", None)
    is_loading = getattr(spec, "_initializing", False)
    is_lost = (
        spec and not is_installed(spec.origin) and not PathFinder.find_spec(spec.name.split(".")[0])
    )
    with contextlib.ExitStack() as undo:
        if module and module.__name__ != "__main__" and (is_loading or is_lost):
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _place_of(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})" if code else repr(function)


def _culprit(job: Job) -> str:
    used = {f"space[{name!r}]": options for name, options in job.space.objects.items()}
    with contextlib.suppress(TypeError, ValueError):  # it is no plain function
        variables = inspect.getclosurevars(job.inner_function)
        used |= {**variables.globals, **variables.nonlocals}
    for name, value in used.items():
        try:
            _dumps(value)
        except Exception:
            return f", since it uses {name}"
    return ""


def write(path: Path, job: Pickled) -> None:
    """A header, the pickle, and then each array."""
    header = {
        "version": VERSION,
        "python": sys.version_info[:2],
        # Relative within the working folder, which a Ray node has elsewhere.
        "path": [os.path.relpath(p) if Path(p).is_relative_to(Path.cwd()) else p for p in sys.path],
        # A notebook's cells are in no file, and a traceback needs their lines.
        "sources": {name: one for name, one in linecache.cache.items() if one[1:2] == (None,)},
        "sizes": [len(job.body), *(buffer.nbytes for buffer in job.buffers)],
    }
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            pickle.dump(header, file)
            for part in (memoryview(job.body), *job.buffers):
                file.write(bytes(-file.tell() % ALIGNMENT))
                file.write(part)
    except OSError as error:
        raise TrialyardError(f"cannot write {path}: {error.strerror}") from None


@functools.cache  # the warm server loads it, and its forks find it loaded
def load(path: str) -> Job:
    with open(path, "rb") as file:
        header, offset = pickle.load(file), file.tell()
        # A trial that changes an array changes only its own copy of the pages.
        content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    if header["version"] > VERSION or header["python"] != sys.version_info[:2]:
        raise InputError(f"{path} needs Python {header['python']}, or a newer trialyard")
    sys.path[:] = dict.fromkeys([*map(os.path.abspath, header["path"]), *sys.path])
    linecache.cache.update(header["sources"])
    parts = []
    for size in header["sizes"]:
        offset += -offset % ALIGNMENT
        parts.append(content[offset : offset + size])
        offset += size
    function, objects = pickle.loads(parts[0], buffers=parts[1:])
    return Job(function, Space(objects=objects))


def preload(arguments: list[str]) -> None:
    load(arguments[0])

"""Sends a function to its trials in a file. They map its arrays, and so share one copy of them.

The file also carries what the caller has set in its own modules, such as `config.EPOCHS = 3`.
A trial imports those modules afresh, and then takes over each value that differs.
"""

import contextlib
import functools
import importlib
import inspect
import io
import linecache
import marshal
import mmap
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from trialyard.core.errors import InputError, TrialyardError
from trialyard.core.files import atomic_write
from trialyard.engine.backends.warm.imports import is_installed
from trialyard.results.code import read_revisions
from trialyard.sweep.code import Fingerprint, variables_of
from trialyard.sweep.functions.space import Space

VERSION = 2  # version 1 had only the function and the space's objects
TRIAL_VARIABLE = "TRIALYARD_FUNCTION_TRIAL"  # set in a trial, and in the processes that it starts
ALIGNMENT = 64  # bytes, as NumPy and torch align their own memory

_SETUP = re.compile(rb"environ(?!ment)|putenv|load_dotenv|sched_setaffinity")


class Job(NamedTuple):
    """A function and its search space."""

    function: Callable[[Any], Any]
    space: Space
    definitions: Sequence[Any] = ()  # the functions and classes of the caller's script
    script: str | None = None

    @property
    def inner_function(self) -> Callable[..., Any]:
        """The function within any partials, which have no name, module or code of their own."""
        function = self.function
        while isinstance(function, functools.partial):
            function = function.func
        return function


class PickledJob(NamedTuple):
    """A pickle and its out-of-band buffers."""

    body: bytes
    buffers: list[memoryview]  # the caller's own arrays, not copies


class _Pickler(cloudpickle.Pickler):
    """Keeps the file names of code, and sends tensors without a copy."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.definitions: list[Any] = []

    def reducer_override(self, held: Any) -> Any:
        if isinstance(held, FunctionType | type) and _is_sent_by_value(held):
            self.definitions.append(held)
        if type(held) is CodeType:  # cloudpickle drops its file's name, which a traceback needs
            return marshal.loads, (marshal.dumps(held),)
        torch = sys.modules.get("torch")
        if torch and type(held) is torch.Tensor:
            with contextlib.suppress(RuntimeError, TypeError):  # on a GPU, or of a type NumPy lacks
                return torch.from_numpy, (held.numpy(),)  # torch's own way copies its memory
        return super().reducer_override(held)


def _is_sent_by_value(definition: Any) -> bool:
    """Return whether it has its name in a module that a trial will not import."""
    module = definition.__module__
    is_named = getattr(sys.modules.get(module), definition.__qualname__, None) is definition
    return is_named and module in {"__main__", *cloudpickle.list_registry_pickle_by_value()}


def pickle_job(job: Job, modules: Mapping[str, ModuleType]) -> PickledJob:
    """Pickle a job with the state of the user's `modules` that it reaches.

    Raises InputError, which names the variable at fault.
    """
    with _by_value_unless_importable(job.inner_function):
        by_value = cloudpickle.list_registry_pickle_by_value()
        imported = [module for name, module in modules.items() if name not in by_value]
        variables = variables_in(filter(_is_importable, imported), _can_send)
        script = getattr(sys.modules["__main__"], "__file__", None)
        try:
            return _dumps((job.function, job.space.objects, job.space.places, variables, script))
        except Exception as error:  # any object's __reduce__ may raise anything
            raise InputError(
                f"{_location_of(job.inner_function)} cannot be sent to a trial"
                f"{_unpicklable_variable(job)}: {error}; make that inside the function"
            ) from None


def _dumps(value: Any) -> PickledJob:
    body = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(body, protocol=5, buffer_callback=buffers.append)
    pickler.dump(value)
    pickler.dump(pickler.definitions)  # which refers to the objects above
    return PickledJob(body.getvalue(), [buffer.raw() for buffer in buffers])


def _can_send(value: Any) -> bool:
    try:
        return bool(_dumps(value))
    except Exception:  # any object's __reduce__ may raise anything
        return False


def _is_importable(module: ModuleType) -> bool:
    spec = module.__spec__
    return bool(
        spec and (is_installed(spec.origin) or PathFinder.find_spec(spec.name.split(".")[0]))
    )


@contextlib.contextmanager
def _by_value_unless_importable(function: Any) -> Iterator[None]:
    """Pickle the function's module by value if a trial cannot import it.

    That includes a module that calls `optimize` as it loads, and would do so again in each trial.
    """
    module = inspect.getmodule(function)
    spec = getattr(module, "__spec__", None)
    is_loading = getattr(spec, "_initializing", False)
    is_lost = module and spec and not _is_importable(module)
    with contextlib.ExitStack() as undo:
        if module and module.__name__ != "__main__" and (is_loading or is_lost):
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _location_of(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})" if code else repr(function)


def _unpicklable_variable(job: Job) -> str:
    """Return a clause that names the variable which cannot be pickled, if one is found."""
    used = {f"space[{name!r}]": options for name, options in job.space.objects.items()}
    with contextlib.suppress(TypeError, ValueError):  # it is no plain function
        variables = inspect.getclosurevars(job.inner_function)
        used |= {**variables.globals, **variables.nonlocals}
    return next((f", since it uses {name}" for name, x in used.items() if not _can_send(x)), "")


def write(path: Path, job: PickledJob) -> None:
    """Write a job to a file: a header, the pickle, and then each array."""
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
    """Read a job from its file, and give this process the caller's import path and variables."""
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
    unpickler = pickle.Unpickler(io.BytesIO(parts[0]), buffers=parts[1:])
    if header["version"] == 1:
        function, objects = unpickler.load()
        return Job(function, Space(objects=objects))
    function, objects, places, variables, script = unpickler.load()
    restore(variables)
    return Job(function, Space(objects=objects, places=places), unpickler.load(), script)


def may_change_imports(path: str) -> bool:
    """Return whether a job's code names the environment, which a library may read as it loads."""
    with open(path, "rb") as file:
        size = pickle.load(file)["sizes"][0]
        texts = [file.read(ALIGNMENT + size)]  # which has the names that its functions use
    if not (revisions := read_revisions(Path(path).parent)):
        return True  # its modules are unknown
    texts += (Path(name).read_bytes() for name in revisions[-1].files if os.path.isfile(name))
    return any(map(_SETUP.search, texts))


def mark_as_trial() -> None:
    """Mark this process and its children as a trial, in which `optimize` is refused.

    In the trial's script, the warm server would take this line for a library's setting.
    """
    os.environ[TRIAL_VARIABLE] = "1"


def register_definitions(job: Job) -> None:
    """Put the caller's own functions and classes where `pickle` looks them up by their names."""
    main = ModuleType("__main__")
    if job.script and os.path.isfile(job.script):
        main.__file__ = job.script  # which a process that multiprocessing spawns imports
    sys.modules["__main__"] = main
    for definition in job.definitions:
        module = sys.modules.setdefault(definition.__module__, ModuleType(definition.__module__))
        setattr(module, definition.__qualname__, definition)


class Variable(NamedTuple):
    """A variable of one of the user's modules or classes. Stored pickles name this class."""

    module: str
    owner: str  # the name of its class in the module, if it is a class's
    name: str
    value: Any


def variables_in(modules: Iterable[ModuleType], can_send: Callable[[Any], bool]) -> list[Variable]:
    """Return the modules' and their classes' variables. A lock or a connection is left out."""
    return [one for module in modules for one in _variables(module) if can_send(one.value)]


def _variables(module: ModuleType) -> Iterator[Variable]:
    for name, value in variables_of(module).items():
        if not _is_defined_as(value, module, name):
            yield Variable(module.__name__, "", name, value)
        elif isinstance(value, type):
            for member, held in variables_of(value).items():
                is_method = hasattr(type(held), "__get__") and not isinstance(held, FunctionType)
                if not is_method and not _is_defined_as(held, module, f"{name}.{member}"):
                    yield Variable(module.__name__, name, member, held)


def _is_defined_as(value: Any, module: ModuleType, name: str) -> bool:
    """Return whether importing the module makes the value, as far as its own name tells."""
    if isinstance(value, ModuleType):
        return True
    is_definition = isinstance(value, FunctionType | type)
    return is_definition and (value.__module__, value.__qualname__) == (module.__name__, name)


def restore(variables: Iterable[Variable]) -> None:
    """Set each variable that differs. An equal one stays, since its identity may matter."""
    for module, owner, name, value in variables:
        holder = importlib.import_module(module)
        holder = getattr(holder, owner, holder) if owner else holder
        fresh = vars(holder).get(name, restore)
        if fresh is not value and Fingerprint(fresh).digest != Fingerprint(value).digest:
            with contextlib.suppress(AttributeError, TypeError):  # as for an enum's members
                setattr(holder, name, value)

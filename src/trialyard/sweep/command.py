"""The command of a sweep: its tuned arguments, its checks, and its words for one trial."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trialyard.core.errors import InputError
from trialyard.core.process import activated_path
from trialyard.sweep import TRIAL_DIR
from trialyard.sweep.code import SCRIPTS, SourceFiles
from trialyard.sweep.distributions import (
    KINDS,
    Follower,
    Parameter,
    first_distribution,
    is_distribution,
    is_formula,
    parse,
    refuse_formula,
    without_escapes,
)
from trialyard.sweep.workspace import is_model

SEED, CONFIG_FILE = "{seed}", "{config}"
EXAMPLE = "python train.py --lr 'loguniform(1e-5,1e-1)'"

_ASSIGNMENT = re.compile(r"((?:\+*[\w.@/\[\]-]+=)*)(.*)", re.DOTALL)
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_OUTPUT = re.compile(
    r"(.*[._-])?(o|out|outdir|output|logdir|save|"
    r"(out|output|save|log|logging|ckpt|checkpoint|run|root|work|results?)s?[._-]?(dir|path|folder))"
)


class TunedArgument(NamedTuple):
    """An argument of the command that holds a distribution."""

    name: str
    prefix: str  # such as `--lr=`, within the same argument
    parameter: Parameter


class Command:
    """A command line with distributions in place of some of its values.

    The `KEY=VALUE` assignments for its settings file are treated as further words at its end.
    """

    def __init__(
        self,
        words: Sequence[str],
        config: str | None = None,
        assignments: Sequence[str] = (),
        environment: str | None = None,
    ) -> None:
        """Parse the words. `environment` is the folder of the user's own Python, if any."""
        if not words:
            raise InputError(f"there is no command; put it after --, as in: -- {EXAMPLE}")
        _check_assignments(config, assignments)
        self.config, self.environment, self._length = config, environment, len(words)
        self.words = words = [*words, *assignments]
        self.slots: dict[int, TunedArgument] = {}  # by the place of their word
        self._followers: dict[int, Follower] = {}
        self._plain = list(map(without_escapes, words))
        for place, word in enumerate(words):
            prefix, value = _split(word)
            text = value[1:] if value.startswith("\\") else ""
            if is_distribution(text) or Follower.read(text) or is_formula(text):
                self._plain[place] = prefix + text
            elif place and is_distribution(value) and not self._is_code(place):
                self.slots[place] = self._slot(place, prefix, value)
            elif place and (follower := Follower.read(value)) and not self._is_code(place):
                self._followers[place] = follower

    def _is_code(self, place: int) -> bool:
        """Return whether the word at this place is the program of `python -c`."""
        program, *flags = self.words[:place]
        is_python = os.path.basename(program).startswith("python")
        return is_python and flags[-1:] == ["-c"] and all(map(_FLAG.fullmatch, flags))

    def _slot(self, place: int, prefix: str, value: str) -> TunedArgument:
        flag = prefix or self._flag_before(place)
        try:
            parameter = parse(value)
        except InputError as error:
            where = self.words[place] if prefix else f"{flag} {value}".lstrip()
            is_known = value.partition("(")[0].strip() in KINDS
            hint = "" if is_known else " (a \\ before it makes it plain text)"
            raise InputError(f"{where}: {error}{hint}") from None
        if not prefix and (switches := _switches(parameter)):
            flag = switches[0]
        name = _name_of(flag) or f"arg{place}"
        if name in (slot.name for slot in self.slots.values()):
            name = f"{name}_{place}"
        return TunedArgument(name, prefix, parameter)

    def _flag_before(self, place: int) -> str:
        """Return the flag of a value, which may be one of several, as in `--sizes 64 32`."""
        word = self.words[self._first_of_values(place) - 1]
        return word if _FLAG.fullmatch(word) else ""

    def _first_of_values(self, place: int) -> int:
        """Return the place of the first of the varying values that stand in a row with this one."""
        while self._varies(place - 1) and not _split(self.words[place - 1])[0]:
            place -= 1
        return place

    def _varies(self, place: int) -> bool:
        return place in self.slots or place in self._followers

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The tuned parameters, by name."""
        return {slot.name: slot.parameter for slot in self.slots.values()}

    @classmethod
    def from_stored(cls, arguments: Sequence[str]) -> "Command":
        """Return the command among the arguments of a trial."""
        flags = [flag.partition("=") for flag in arguments[: arguments.index("--")]]
        given = {name: value for name, _, value in flags}
        assignments = [value for name, _, value in flags if name == "--set"]
        words = arguments[len(flags) + 1 :]
        return cls(words, given.get("--config"), assignments, given.get("--environment"))

    def stored(self) -> list[str]:
        """Return the last arguments of a trial, which `from_stored` reads back."""
        flags = [f"--environment={self.environment}"] if self.environment else []
        words = self.words[: self._length]
        if self.config:
            path = os.path.abspath(self.config)
            for place, named in self.paths().items():
                if named == path and place < self._length:
                    words[place] = _split(words[place])[0] + CONFIG_FILE
            is_inside = Path(path).is_relative_to(os.getcwd())  # a Ray node has that elsewhere
            flags += [f"--config={os.path.relpath(path) if is_inside else path}"]
            flags += [f"--set={assignment}" for assignment in self.words[self._length :]]
        return [*flags, "--", *words]

    @property
    def takes_config(self) -> bool:
        """Whether the command is given the path of its settings file."""
        return any(CONFIG_FILE in word for word in self.words[: self._length])

    @property
    def other_python(self) -> str | None:
        """The interpreter that runs the command, if that is a Python other than ours."""
        program = "python" if self.python_arguments == 0 else self.words[0]
        if self.python_arguments is None or program == "trialyard-exec":
            return None
        if re.fullmatch("python3?", program):
            return self.environment and os.path.join(self.environment, "bin/python")
        found = os.path.abspath(self._find(program) or program)
        # Two virtual environments link to one program, and one folder may hold several versions.
        is_beside = os.path.dirname(found) == os.path.dirname(sys.executable)
        is_ours = is_beside and os.path.realpath(found) == os.path.realpath(sys.executable)
        return None if is_ours else found

    def _find(self, program: str) -> str | None:
        return shutil.which(program, path=activated_path(self.environment))

    @property
    def python_arguments(self) -> int | None:
        """The place of Python's first argument, if Python runs the command."""
        program = self.words[0]
        if program == "trialyard-exec" or re.fullmatch(r"python[\d.]*", os.path.basename(program)):
            return 1
        is_program = os.sep in program and os.access(program, os.X_OK)
        return 0 if program.endswith(".py") and not is_program else None

    @property
    def script(self) -> str | None:
        """The script that Python runs, if there is one."""
        start = self.python_arguments
        words = [] if start is None else self.words[start : self._length]
        rest = [word for word in words if word != "-u"]
        return rest[0] if rest and not rest[0].startswith("-") else None

    @property
    def name(self) -> str:
        """The default name of the experiment: that of the module, the script or the program."""
        if self.words[1:2] == ["-m"] and self.python_arguments and self.words[2:]:
            return self.words[2]
        scripts = (word for word in self.words[:4] if word.endswith((".py", ".sh")))
        return Path(self.script or next(scripts, self.words[0])).stem

    def check(self) -> None:
        """Refuse what no trial could run, and what would run otherwise than it was meant."""
        if problem := self.why_it_cannot_run():
            raise InputError(problem)
        for place, word in enumerate(self.words):
            is_text = place not in self.slots and not (place and self._is_code(place))
            if is_text and (found := first_distribution(word)):
                raise InputError(
                    f"{found} in {word} is not tuned: a distribution is a whole argument, or "
                    f"follows its =. Give it an argument of its own, or write \\{found} for text"
                )
        if self.takes_config and not self.config:
            raise InputError(f"the command has {CONFIG_FILE}; name that file with --config")
        if not self.slots:
            raise InputError(f"the command has no distribution; write one in quotes: {EXAMPLE}")
        specs = {name: parameter.spec for name, parameter in self.parameters.items()}
        for place, word in enumerate(self.words):
            try:
                refuse_formula(_split(word)[1], specs)
                if follower := self._followers.get(place):
                    follower.check(specs)
            except InputError as error:
                hint = "(a \\ before it makes it plain text)"
                raise InputError(f"{word}: {error} {hint}") from None
        for place, path in self.paths().items():
            is_outside = not Path(path).is_relative_to(os.getcwd())
            if self._is_output(place) and is_outside and not path.startswith("/dev/"):
                raise InputError(
                    f"all trials would write to {path}, outside the working folder, and so "
                    f"overwrite or load each other's files. {self.remedy_for(path)}"
                )

    def why_it_cannot_run(self) -> str | None:
        """Return the reason if the script or the program is missing."""
        if self.script and not os.path.exists(self.script):
            return f"there is no script {self.script} in {os.getcwd()}"
        if self.config and not os.path.exists(self.config):
            return f"there is no settings file {self.config} in {os.getcwd()}"
        if self.environment and not os.path.exists(f"{self.environment}/bin/python"):
            return f"there is no environment {self.environment}"
        program = self.words[0] if self.python_arguments is None else self.other_python
        if program and not self._find(program):
            hint = "; write the command without quotes around it" * (" " in self.words[0])
            hint = hint or "; set a variable before `trialyard`" * ("=" in self.words[0])
            return f"there is no program {self.words[0]!r} that can be run{hint}"
        return None

    def _flag_of(self, place: int) -> str:
        return _split(self.words[place])[0] or self._flag_before(place)

    def _is_output(self, place: int) -> bool:
        return bool(_OUTPUT.fullmatch(_name_of(self._flag_of(place)).lower()))

    def source_files(self) -> SourceFiles:
        """Return the user's own files that the command runs, with its settings file."""
        return SourceFiles([*self.words, *filter(None, [self.config])])

    def own_paths(self) -> list[str]:
        """Return the paths of its scripts and its settings, and those that it may write to."""
        config = [os.path.abspath(self.config)] if self.config else []
        return config + [
            path
            for place, path in self.paths().items()
            if self._is_output(place)
            or is_model(path)
            or path.endswith(SCRIPTS)
            or not os.path.exists(path)
        ]

    def paths(self) -> dict[int, str]:
        """Return each value that is the same for all trials as a path, by its word's place."""
        return {
            place: os.path.abspath(os.path.expanduser(value))
            for place, word in enumerate(self.words[1:], 1)
            if not (self._varies(place) or any(map(word.count, (TRIAL_DIR, SEED, CONFIG_FILE))))
            if (value := _split(word)[1]) and not value.startswith("-")
        }

    def remedy_for(self, written: str | None) -> str:
        """Say which argument to change, so that trials no longer write to one path."""
        for place, path in self.paths().items():
            if written and Path(written).is_relative_to(path) and path != os.getcwd():
                own = f"{TRIAL_DIR}/{Path(path).name}" if Path(path).suffix else TRIAL_DIR
                flag = self._flag_of(place) or f"the argument {self.words[place]}"
                return f"Give {flag.removesuffix('=')} the value '{own}'."
        return f"Have the script write into the working folder itself, or pass it '{TRIAL_DIR}'."

    def filled(
        self,
        values: Mapping[str, Any],
        trial_dir: Path,
        seed: int,
        moved: Callable[[str], str] = str,
        config: Path | None = None,
    ) -> list[str]:
        """Return one trial's arguments. An empty option leaves its argument out.

        A parameter whose condition does not hold is left out with its flag, as are its followers.
        `moved` gives the place of a path in the trial's copy of the working folder, and `config`
        is the trial's settings file.
        """
        words = self._filled(range(self._length), values, trial_dir, seed, moved)
        return [word.replace(CONFIG_FILE, str(config)) for word in words] if config else words

    def settings(
        self,
        values: Mapping[str, Any],
        trial_dir: Path,
        seed: int,
        moved: Callable[[str], str] = str,
    ) -> dict[str, str]:
        """Return one trial's values for the keys of the settings file, as text."""
        words = self._filled(range(self._length, len(self.words)), values, trial_dir, seed, moved)
        return dict(word.split("=", 1) for word in words)

    def _filled(
        self,
        places: range,
        values: Mapping[str, Any],
        trial_dir: Path,
        seed: int,
        moved: Callable[[str], str],
    ) -> list[str]:
        words, texts = [], self._texts(values)
        absent = {place for place, text in texts.items() if text is None}
        absent |= {flag for place in absent if (flag := self._lone_flag(place, absent))}
        for place in places:
            word = self._plain[place]
            if place in texts and place not in absent:
                word = f"{_split(word)[0]}{texts[place]}"
            if place in absent or (place in texts and not word):
                continue
            if word != self.script and (place or word.endswith(SCRIPTS)):
                prefix, value = _split(word)
                word = prefix + moved(value)
            words.append(word.replace(SEED, str(seed)).replace(TRIAL_DIR, str(trial_dir)))
        return words

    def _texts(self, values: Mapping[str, Any]) -> dict[int, str | None]:
        """Return each varying value by its word's place, with None for one that is inactive."""
        parameters = self.parameters
        if missing := self.missing_in(values):
            raise InputError(f"the search space has no parameter {missing[0]!r}")
        followers = {place: Follower(slot.name, None, None) for place, slot in self.slots.items()}
        followers |= {at: one for at, one in self._followers.items() if one.name in parameters}
        texts: dict[int, str | None] = dict.fromkeys(followers)
        for place, follower in followers.items():
            if follower.name in values:
                parameter = Parameter({}) if follower.operation else parameters[follower.name]
                texts[place] = parameter.text_of(follower.value(values[follower.name]))
        return texts

    def missing_in(self, values: Mapping[str, Any]) -> list[str]:
        """Return the parameters that every trial needs, and that these values lack."""
        needed = (name for name, parameter in self.parameters.items() if not parameter.condition)
        return [name for name in needed if name not in values]

    def _lone_flag(self, place: int, absent: set[int]) -> int | None:
        """Return the place of the flag that has no value left once the `absent` ones are gone."""
        first = self._first_of_values(place)
        if _split(self.words[place])[0] or not _FLAG.fullmatch(self.words[first - 1]):
            return None
        if first in self.slots and _switches(self.slots[first].parameter):
            return None  # it is a flag itself, and no value of the one before it
        for later, word in enumerate(self.words[first:], first):
            if not self._varies(later) or _split(word)[0]:
                break
            if later in self.slots and _switches(self.slots[later].parameter):
                break
            if later not in absent:
                return None
        return first - 1


def _switches(parameter: Parameter) -> list[str]:
    """Return the options of a choice between flags, such as `choice(--amp,)`, or else nothing."""
    options = [text for text in parameter.texts.values() if text]
    return options if all(map(_FLAG.fullmatch, options)) else []


def _check_assignments(config: str | None, assignments: Sequence[str]) -> None:
    example = "--config train.yaml --set 'optim.lr=loguniform(1e-5,1e-1)'"
    if bool(config) != bool(assignments):
        raise InputError(f"--config and --set need each other, as in {example}")
    keys = [_split(assignment)[0].partition("=")[0] for assignment in assignments]
    for key, assignment in zip(keys, assignments, strict=True):
        if not key:
            raise InputError(f"--set {assignment}: write KEY=VALUE, as in {example}")
        if keys.count(key) > 1:
            raise InputError(f"--set {key}: it is given twice")


def _split(word: str) -> tuple[str, str]:
    """Split a word into a prefix such as `--lr=` and its value. The prefix may be empty."""
    found = _ASSIGNMENT.fullmatch(word)
    assert found
    return found[1], found[2]


def _name_of(flag: str) -> str:
    """Return the name of a parameter, as `lr` for `--lr`, `+lr=` and `--set=lr=`."""
    return flag.removesuffix("=").rpartition("=")[2].lstrip("-+")

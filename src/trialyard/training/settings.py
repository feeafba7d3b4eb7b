"""The settings of a training run, and `resolve`, which fills them from flags and the tuner."""

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError
from pydantic.fields import FieldInfo

from trialyard.core.errors import InputError, suggest
from trialyard.core.process import SEED_VARIABLE
from trialyard.data.catalog import NAMES, known_name
from trialyard.models.registry import allowed, read_value

NonNegative = Annotated[float, Field(ge=0, le=1e6)]

Params = TypeVar("Params", bound=BaseModel)


class Settings(BaseModel):
    """Train a network. The last line of output is the result, as JSON.

    Parameters
    ----------
    dataset : str, default "fashion-mnist"
        A named data set or an image folder, for the script to pass to `trialyard.data.load`.
    size : int, optional
        The side to fit images to, for `load` as well.
    augment : {"none", "shift", "shift_flip"}, default "none"
        Move each training image by up to an eighth of its side, and also mirror half of them.
    epochs : int, default 5
        The number of passes over the training split.
    max_steps : int, optional
        Stop after this many batches.
    batch_size : int, default 64
        The number of examples in a training batch.
    optimizer : {"sgd", "adam", "adamw"}, default "sgd"
        One of torch's optimisers.
    lr : float, default 0.001
        The learning rate.
    momentum : float, default 0
        The momentum of SGD, from 0 to 1.
    weight_decay : float, default 0
        The optimiser's weight decay.
    schedule : {"constant", "cosine"}, default "constant"
        How the learning rate changes from epoch to epoch.
    seed : int, default 0
        Seeds the order and the augmentation of the batches. The script seeds the weights.
    device : str, default "auto"
        ``"auto"``, ``"cpu"``, ``"cuda"``, ``"cuda:N"`` or ``"mps"``.
    precision : {"auto", "fp32", "bf16"}, default "auto"
        The arithmetic of training; weights and scores stay in float32. ``"auto"`` is bf16 for a
        classifier of images that gains by it on this device, and on a resume what it was before.
    compile : bool, default False
        Train through `torch.compile`.
    log_every : int, default 0
        Print a line of progress after so many steps, or with 0 only after each epoch.
    output : Path, optional
        Keep every epoch's checkpoint in this folder, and resume from it.

    Raises
    ------
    pydantic.ValidationError
        If a name is unknown or a value is out of range. It is a ValueError.

    Examples
    --------
    Settings are a frozen pydantic model. A script subclasses them to add parameters and to change
    defaults, and the subclass's docstring becomes its ``--help``.

    >>> from trialyard.training import Settings
    >>> class Params(Settings):
    ...     features: int = 512
    ...     epochs: int = 10
    >>> Params(lr=0.1).epochs
    10
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    dataset: str = Field(default="fashion-mnist", description="a name, or an image folder")
    size: PositiveInt | None = Field(default=None, description="fit images to this side")
    augment: Literal["none", "shift", "shift_flip"] = "none"
    epochs: PositiveInt = 5
    max_steps: PositiveInt | None = Field(default=None, description="stop after this many batches")
    batch_size: PositiveInt = 64
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    lr: float = Field(default=0.001, gt=0, le=1e6, description="learning rate")
    momentum: float = Field(default=0.0, ge=0, le=1, description="of SGD")
    weight_decay: NonNegative = 0.0
    schedule: Literal["constant", "cosine"] = Field(default="constant", description="by epoch")
    seed: int = Field(default=0, ge=0, lt=2**32)
    device: str = Field(default="auto", description="auto, cpu, cuda, cuda:N or mps")
    precision: Literal["auto", "fp32", "bf16"] = Field(default="auto", description="of training")
    compile: bool = Field(default=False, description="train through torch.compile")
    log_every: NonNegativeInt = Field(default=0, description="steps between lines of progress")
    output: Path | None = Field(default=None, description="keep checkpoints here, and resume")


def resolve(
    params: type[Params], tuned: Mapping[str, Any] | None = None, argv: Sequence[str] | None = None
) -> Params:
    """Fill a model of parameters from its defaults, the flags, and the tuner's choice.

    Flags override defaults, ``TRIALYARD_SEED`` overrides ``--seed``, and `tuned` overrides all.
    With ``--help``, it prints each parameter's range and default, and exits.

    Parameters
    ----------
    params : type
        `Settings`, a subclass of it, or any other pydantic model. Each field becomes a flag.
    tuned : mapping, optional
        The result of ``nni.get_next_parameter()``. It may not set a path or name a folder.
    argv : sequence of str, optional
        The flags. By default they are those of the command line.

    Returns
    -------
    params
        An instance of `params`.

    Raises
    ------
    InputError
        If a flag or parameter is unknown or has a wrong value, or if ``--output`` is given in a
        search. It is a ValueError.

    Examples
    --------
    >>> from trialyard.training import Settings, resolve
    >>> settings = resolve(Settings, {"lr": 0.1}, argv=["--lr", "0.5", "--batch-size", "32"])
    >>> settings.lr, settings.batch_size
    (0.1, 32)
    """
    fields = _first_declarations(params)
    given = _read_flags(params, fields, argv)
    if "seed" in fields and os.environ.get(SEED_VARIABLE):
        given["seed"] = os.environ[SEED_VARIABLE]
    if tuned:
        if not isinstance(tuned, Mapping):
            raise InputError(f"the tuner's parameters must be a JSON object, got {tuned!r}")
        if "output" in given:
            raise InputError("--output would make all trials share one folder; each has its own")
        given |= _read_tuned(fields, tuned)
    values, problems = {}, []
    for name, value in given.items():
        try:
            values[name] = read_value(name, value, _annotation(fields[name]))
        except InputError as error:
            problems.append(str(error))
    if not problems:
        try:
            return params(**values)
        except ValidationError as error:  # a missing value, or a rule that the script added
            problems = [": ".join([*map(str, e["loc"]), e["msg"]]) for e in error.errors()]
    raise InputError("; ".join(problems))


def _first_declarations(params: type[BaseModel]) -> dict[str, FieldInfo]:
    """Return each field as its base class has it, so a new default keeps its range."""
    fields: dict[str, FieldInfo] = {}
    for ancestor in params.__mro__:
        fields |= getattr(ancestor, "model_fields", {})
    return fields


def _annotation(field: FieldInfo) -> Any:
    return Annotated[(field.annotation, *field.metadata)] if field.metadata else field.annotation


def _read_tuned(fields: dict[str, FieldInfo], tuned: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for typed, value in tuned.items():
        name = str(typed).replace("-", "_")
        if name not in fields:
            raise InputError(f"unknown parameter {typed!r}; {suggest(name, fields)}")
        # Whoever can open the web UI can type parameters, so these may not reach the file system.
        annotation = fields[name].annotation
        if Path in (annotation, *get_args(annotation)):
            raise InputError(f"{name} is a path, so it can only be given as {_flag(name)}")
        if name == "dataset" and not known_name(str(value)):
            raise InputError(
                f"dataset must be one of {', '.join(NAMES)}, got {value!r}; "
                "a folder can only be given as --dataset"
            )
        values[name] = value
    return values


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def _read_flags(
    params: type[BaseModel], fields: dict[str, FieldInfo], argv: Sequence[str] | None
) -> dict[str, Any]:
    about = next(ancestor.__doc__ for ancestor in params.__mro__ if ancestor.__doc__)
    about = re.split(r"\n\s*Parameters\n", about)[0]  # the flags have their own help
    parser = _Parser(description=about, allow_abbrev=False, add_help=False)
    parser.add_argument("-h", "--help", action="store_true", help="show this help")
    actions = {}
    for name, field in fields.items():
        switch: dict[str, Any] = {"nargs": "?", "const": True} if field.annotation is bool else {}
        spellings = dict.fromkeys([_flag(name), f"--{name}"])
        actions[name] = parser.add_argument(
            *spellings, dest=name, metavar="X", default=argparse.SUPPRESS, **switch
        )
    namespace, unknown = parser.parse_known_args(argv)
    given = vars(namespace)
    if given.pop("help"):
        for name, action in actions.items():
            parts = (fields[name].description, allowed(_annotation(fields[name])))
            text = "; ".join(part for part in parts if part and part != "text")
            action.option_strings = [_flag(name)]
            action.help = f"{text} (default: {params.model_fields[name].default})".replace(
                "%", "%%"
            )
        parser.print_help()
        parser.exit()
    if unknown:
        typed = unknown[0].partition("=")[0]
        raise InputError(f"unknown flag {typed!r}; {suggest(typed, map(_flag, fields))}")
    return given


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")

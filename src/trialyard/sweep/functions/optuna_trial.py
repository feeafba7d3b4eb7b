"""The object that an Optuna objective is called with, when `optimize` is given no space.

The tuner proposes a point of the space that has been learnt so far. The objective gets each value
that fits what it asks for, and else a random one. The manager is told of every value as it is
handed out, and stores those in place of the proposal.

As in Optuna, only `should_prune` ends a trial early. So a report waits in the trial until that is
called, or until the next report or the objective's end shows that it will not be.
"""

import ast
import contextlib
import enum
import inspect
import json
import math
import os
import pickle
import random
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from trialyard.core.errors import InputError
from trialyard.core.objective import Direction, Goal
from trialyard.core.space import Choice, Distribution, Uniform, is_number, point_key, to_nni
from trialyard.engine.nni_fixes.reporting import ASKED, send_command
from trialyard.sweep import NoMetric
from trialyard.sweep.distributions import as_distribution
from trialyard.sweep.functions.space import labelled

OBJECTS = "options.pickle"  # in a trial's folder: its chosen options that JSON cannot hold
OBJECTS_VERSION = 1
SUPPORTED = (
    "suggest_float, suggest_int, suggest_categorical, report, should_prune, set_user_attr, "
    "user_attrs, params, number and study.direction"
)


class StudyDirection(enum.IntEnum):
    """Equal to Optuna's own, which its pruning callbacks compare with."""

    MINIMIZE = 1
    MAXIMIZE = 2


class Study:
    """The goals of the search. An objective cannot see other trials, or steer the search."""

    def __init__(self, goals: Sequence[Goal]) -> None:
        self.directions = [StudyDirection[goal.direction.name] for goal in goals]
        self.direction = self.directions[0]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_unsupported(f"trial.study.{name}"))


class _Range(NamedTuple):
    """The numbers that a call of `suggest_float` or `suggest_int` asks for."""

    low: Decimal
    high: Decimal
    step: Decimal | None
    log: bool
    plain: type[int] | type[float]

    def distribution(self) -> Distribution:
        kind = "log" * self.log + ("int" if self.plain is int else "uniform")
        try:
            return as_distribution(kind, self.low, self.high, self.step, self.plain)
        except InputError:  # too many steps to list, so `nearest` rounds what the tuner gives
            return Uniform(float(self.low), float(self.high), log=self.log)

    def at(self, share: float) -> float:
        """Return the value that lies this share of the way through the range."""
        margin = float(self.step or 0) / 2  # so that each step is as likely as any other
        low, high = float(self.low) - margin, float(self.high) + margin
        value = low * (high / low) ** share if self.log else low * (1 - share) + high * share
        return self.nearest(float(f"{value:.12g}"))

    def nearest(self, value: float) -> float:
        number = min(max(Decimal(repr(value)), self.low), self.high)
        if self.step:
            number = self.low + round((number - self.low) / self.step) * self.step
        return self.plain(number)


class Trial:
    """What an objective knows of its trial. It has the part of `optuna.Trial` that they use.

    Attributes
    ----------
    number : int
        The trial's number, counted from 0.
    params : dict
        The values that the objective has asked for so far, by name.
    user_attrs : dict
        What `set_user_attr` was given.
    study : Study
        Has only `direction` and `directions`.

    Examples
    --------
    >>> def objective(trial):
    ...     lr, weight = trial.suggest_float("lr", 1e-3, 1, log=True), 0.0
    ...     for epoch in range(20):
    ...         weight -= lr * (weight - 1)
    ...         trial.report((weight - 1) ** 2, epoch)
    ...         if trial.should_prune():
    ...             raise optuna.TrialPruned
    ...     return (weight - 1) ** 2
    >>> result = trialyard.optimize(objective, minimize="loss", trials=12)
    """

    def __init__(
        self,
        number: int,
        proposal: Mapping[str, Any],
        seed: int,
        goals: Sequence[Goal],
        send_report: Callable[[dict[str, Any], bool], bool],
    ) -> None:
        """Begin a trial that has asked for nothing yet.

        `send_report(metrics, may_stop)` stores a point, and returns whether the trial is to stop.
        """
        self.number, self.study = number, Study(goals)
        self._proposal, self._seed, self._goals = proposal, seed, goals
        self._send_report, self._is_stopped = send_report, False
        self._params: dict[str, Any] = {}  # as the objective got them
        self._stored: dict[str, Any] = {}  # the same, with a label for what JSON cannot hold
        self._specs: dict[str, Any] = {}
        self._pickles: dict[str, bytes] = {}  # of the objects behind those labels
        self._kinds: dict[str, str] = {}
        self._attrs: dict[str, Any] = {}
        self._steps: set[int] = set()
        self._last_step, self._is_curve = -math.inf, True  # which it is while its steps rise
        self._unsent: dict[str, Any] | None = None
        self._tell_manager()

    @property
    def params(self) -> dict[str, Any]:
        return dict(self._params)

    @property
    def user_attrs(self) -> dict[str, Any]:
        return dict(self._attrs)

    def suggest_float(
        self, name: str, low: float, high: float, *, step: float | None = None, log: bool = False
    ) -> float:
        """Return a number between two bounds.

        Parameters
        ----------
        name : str
            The parameter's name. Asking for it again gives the same value.
        low, high : float
            The bounds, which are both included.
        step : float, optional
            If given, the number is `low` plus a multiple of it.
        log : bool, default=False
            Whether the range is searched on a log scale. Not with `step`.

        Returns
        -------
        float

        Raises
        ------
        ValueError
            If the bounds are reversed or not finite, or do not suit `step` or `log`.
        """
        if log and step is not None:
            raise ValueError(f"{name}: step cannot be used with log=True")
        return float(self._suggest_number(name, low, high, step, log, float))

    def suggest_int(self, name: str, low: int, high: int, step: int = 1, log: bool = False) -> int:
        """Return a whole number between two bounds.

        Parameters
        ----------
        name : str
            The parameter's name. Asking for it again gives the same value.
        low, high : int
            The bounds, which are both included.
        step : int, default=1
            The number is `low` plus a multiple of it.
        log : bool, default=False
            Whether the range is searched on a log scale. `step` must then be 1.

        Returns
        -------
        int

        Raises
        ------
        ValueError
            If the bounds are reversed, or do not suit `step` or `log`.
        """
        if log and step != 1:
            raise ValueError(f"{name}: step must be 1 with log=True")
        return int(self._suggest_number(name, low, high, step, log, int))

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        """Return one of the choices.

        Parameters
        ----------
        name : str
            The parameter's name. Asking for it again gives the same value.
        choices : sequence
            Any objects. One that JSON cannot hold, such as a class, is stored by its name.

        Returns
        -------
        object
            The chosen object itself.

        Raises
        ------
        ValueError
            If there are no choices, or if the name was asked for with other choices.
        """
        if not (choices := list(choices)):
            raise ValueError(f"{name}: there are no choices")
        options, objects = labelled(choices)
        if self._is_new(name, "suggest_categorical"):
            places = {point_key(option): place for place, option in enumerate(options)}
            place = int(self._random(name).random() * len(options)) if self.number else 0
            if name in self._proposal:
                proposed = self._proposal[name]
                place = options.index(proposed) if proposed in options else place
                place = places.get(point_key(proposed), place)  # 1, 1.0 and True are equal
            self._hand_out(name, choices[place], options[place], Choice(options))
            if objects:
                self._save_object(name)
        elif point_key(options) != point_key(self._specs[name]["_value"]):
            raise ValueError(f"{name} was asked for with other choices earlier in this trial")
        return self._params[name]

    def suggest_uniform(self, name: str, low: float, high: float) -> float:
        """Return `suggest_float(name, low, high)`. This is Optuna's older name."""
        return self.suggest_float(name, low, high)

    def suggest_loguniform(self, name: str, low: float, high: float) -> float:
        """Return `suggest_float(name, low, high, log=True)`. This is Optuna's older name."""
        return self.suggest_float(name, low, high, log=True)

    def suggest_discrete_uniform(self, name: str, low: float, high: float, q: float) -> float:
        """Return `suggest_float(name, low, high, step=q)`. This is Optuna's older name."""
        return self.suggest_float(name, low, high, step=q)

    def report(self, value: float, step: int) -> None:
        """Add a point to the trial's curve.

        Parameters
        ----------
        value : float
            The score so far, which is better in the direction of the search.
        step : int
            Such as the epoch. A second value for the same step is ignored. If the steps do not
            rise, the values are no learning curve, and the trial is not pruned from then on.

        Raises
        ------
        NotImplementedError
            If the search has several goals, as in Optuna.
        """
        if len(self._goals) > 1:
            raise NotImplementedError("trial.report is not supported with several goals")
        if (step := int(step)) in self._steps:
            return
        self._send(may_stop=False)
        self._steps.add(step)
        self._last_step, self._is_curve = step, self._is_curve and step > self._last_step
        numbers = {str(key): x for key, one in self._attrs.items() if is_number(x := _scalar(one))}
        self._unsent = numbers | {self._goals[0].metric: float(value)}

    def should_prune(self) -> bool:
        """Let the search judge the last report. It may pause the trial here, or stop it.

        Returns
        -------
        bool
            If it is true, raise `optuna.TrialPruned` within two seconds, or be interrupted.
        """
        self._send(may_stop=self._is_curve)
        return self._is_stopped

    def set_user_attr(self, key: str, value: Any) -> None:
        """Store a value with the trial's result, as one of its metrics.

        Parameters
        ----------
        key : str
            The metric's name, which `require` may limit and `progress` may name.
        value : object
            What JSON cannot hold, such as a model, is stored as a short text.
        """
        self._attrs[key] = value

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_unsupported(f"trial.{name}"))

    def __deepcopy__(self, memo: object) -> "Trial":
        """Return the trial itself, since `sklearn.clone` copies a callback that holds it."""
        return self

    def __getitem__(self, name: object) -> NoReturn:
        raise TypeError(
            f"the function asks for [{name!r}], but optimize was given no space, and so calls it "
            "with an Optuna trial; give a space, or call trial.suggest_float and the like"
        )

    def _send(self, may_stop: bool) -> None:
        if metrics := self._unsent:
            self._unsent = None
            self._is_stopped = self._send_report(metrics, may_stop)

    def _suggest_number(
        self, name: str, low: Any, high: Any, step: Any, log: bool, plain: type[int] | type[float]
    ) -> float:
        asked = _checked_range(name, low, high, step, log, plain)
        if self._is_new(name, f"suggest_{plain.__name__}"):
            proposed = self._proposal.get(name, math.nan)
            if is_number(proposed) and plain(asked.low) <= proposed <= plain(asked.high):
                value = asked.nearest(proposed)
            else:  # the first trial takes the middle, as the tuner would
                value = asked.at(self._random(name).random() if self.number else 0.5)
            self._hand_out(name, value, value, asked.distribution())
        elif asked.nearest(first := self._params[name]) != first:  # Optuna warns too
            message = f"{name} keeps its value {first}, which the range asked for now lacks"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return self._params[name]

    def _is_new(self, name: str, kind: str) -> bool:
        if not isinstance(name, str) or name.startswith("_"):  # NNI's own keys do
            raise ValueError(f"a parameter's name must be text with no _ first, got {name!r}")
        if self._kinds.setdefault(name, kind) != kind:
            raise ValueError(f"{name} was asked for with {self._kinds[name]}, and now with {kind}")
        return name not in self._params

    def _random(self, name: str) -> random.Random:
        """Return numbers that are the same in a retry, and leave the objective's own alone."""
        return random.Random(f"{self._seed} {name}")

    def _hand_out(self, name: str, value: Any, stored: Any, asked: Distribution) -> None:
        self._params[name], self._stored[name], self._specs[name] = value, stored, to_nni(asked)
        self._tell_manager()

    def _tell_manager(self) -> None:
        send_command({"type": ASKED, "parameters": self._stored, "space": self._specs})

    def _save_object(self, name: str) -> None:
        """Keep a chosen option as it is now, before the objective fits or changes it."""
        with contextlib.suppress(Exception):  # as for a lambda, which keeps only its label
            self._pickles[name] = pickle.dumps(self._params[name])
        if folder := os.environ.get("NNI_OUTPUT_DIR"):
            Path(folder, OBJECTS).write_bytes(pickle.dumps((OBJECTS_VERSION, self._pickles)))


def call(objective: Callable[[Trial], Any], trial: Trial) -> dict[str, Any]:
    """Call an objective, and return its attributes and, by the goals' names, what it returned."""
    try:
        returned = objective(trial)
    finally:
        trial._send(may_stop=False)
    names = [goal.metric for goal in trial._goals]
    if set(names) <= set(getattr(returned, "_fields", ())):  # a named tuple
        returned = returned._asdict()
    if not isinstance(returned, Mapping):
        values = returned if isinstance(returned, tuple | list) else [returned]
        if len(values) != len(names):
            raise NoMetric(
                f"the objective must return a number for each of {', '.join(names)}; "
                f"it gave {returned!r:.200}"
            )
        returned = dict(zip(names, values, strict=True))
    return {str(name): _as_json(x) for name, x in {**trial._attrs, **returned}.items()}


def check_order(objective: Any, goals: Sequence[Goal]) -> None:
    """Raise `InputError` if the last `return` of the objective names the goals in another order."""
    function = objective if inspect.isroutine(objective) else type(objective).__call__
    try:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, TypeError, SyntaxError, ValueError):  # it has no source of its own
        return
    last = definition.body[-1] if isinstance(definition, ast.FunctionDef) else None
    if not (isinstance(last, ast.Return) and isinstance(last.value, ast.Tuple)):
        return
    metrics = [goal.metric for goal in goals]
    for element, metric in zip(last.value.elts, metrics, strict=False):
        name = element.id if isinstance(element, ast.Name) else ""
        named = [one for one in metrics if _is_same_quantity(name, one)]
        if named and metric not in ([name] if name in metrics else named):
            raise InputError(
                f"the objective returns {ast.unparse(last.value)}, which would be read as "
                f"({', '.join(metrics)}); give maximize= and minimize= in the order of its "
                "values, or have it return a dict"
            )


def _is_same_quantity(variable: str, metric: str) -> bool:
    """Return whether one name holds the other, as do `acc` and `accuracy`."""
    shorter, longer = sorted([variable.lower(), metric.lower()], key=len)
    return shorter in longer if len(shorter) > 2 else shorter == longer


def is_pruning(error: BaseException) -> bool:
    """Return whether the error is Optuna's `TrialPruned`, or a user's own class of that name."""
    return any(kind.__name__ == "TrialPruned" for kind in type(error).__mro__)


def chosen_objects(folder: Path) -> dict[str, Any]:
    """Return the options of a trial that its stored parameters have only a label for."""
    if not (folder / OBJECTS).exists():
        return {}
    version, pickles = pickle.loads((folder / OBJECTS).read_bytes())
    if version > OBJECTS_VERSION:
        raise InputError(f"{folder / OBJECTS} has version {version}; upgrade trialyard")
    return {name: pickle.loads(data) for name, data in pickles.items()}


def goal_flag(goal: Goal) -> str:
    """Return the flag by which a trial learns of one value that its objective returns."""
    return f"--returns={goal.direction}:{goal.metric}"


def read_goal(text: str) -> Goal:
    direction, _, metric = text.partition(":")
    return Goal(Direction(direction), metric)


def _checked_range(
    name: str, low: Any, high: Any, step: Any, log: bool, plain: type[int] | type[float]
) -> _Range:
    given = [low, high] if step is None else [low, high, step]
    if not all(map(math.isfinite, given)):
        raise ValueError(f"{name}: the bounds must be finite, got {low} and {high}")
    low, high, step, *_ = [*(Decimal(repr(plain(number))) for number in given), None]
    if low > high:
        raise ValueError(f"{name}: low={low} is above high={high}")
    if log and low <= 0:
        raise ValueError(f"{name}: log=True needs bounds above 0, got low={low}")
    if step is not None and step <= 0:
        raise ValueError(f"{name}: step must be above 0, got {step}")
    return _Range(low, low + (high - low) // step * step if step else high, step, log, plain)


def _scalar(value: Any) -> Any:
    """Return the number in an array or a tensor that holds just one, or else the value."""
    is_single = hasattr(value, "tolist") and math.prod(getattr(value, "shape", [0])) == 1
    return value.item() if is_single else value


def _as_json(value: Any) -> Any:
    """Return a value as plain JSON, with a short text for each object that it cannot hold."""

    def plain(one: Any) -> Any:
        return one.tolist() if hasattr(one, "tolist") else f"{one!r:.200}"

    try:
        return json.loads(json.dumps(_scalar(value), default=plain))
    except (TypeError, ValueError):  # for keys that are no text, or a circle
        return f"{value!r:.200}"


def _unsupported(name: str) -> str:
    return f"trialyard does not support Optuna's {name}. A trial has {SUPPORTED}"

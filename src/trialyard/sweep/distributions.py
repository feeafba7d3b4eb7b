"""Parses a distribution as people type it, such as `loguniform(1e-5, 1e-1, start=3e-4)`.

The second half ties the parameters of a space together: by a condition, as in
`uniform(0, 1) if optimizer=sgd`, by followers, and by starting points. No text is evaluated.
"""

import contextlib
import graphlib
import itertools
import json
import math
import operator
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, NamedTuple

from trialyard.core.errors import InputError, suggest
from trialyard.core.space import (
    CONDITION,
    Choice,
    Distribution,
    RandInt,
    Uniform,
    condition_of,
    is_number,
    point_key,
    to_nni,
    values_of,
    without_inactive,
)
from trialyard.core.space import parse as parse_spec

KINDS = ("uniform", "loguniform", "int", "logint", "choice")
MAX_LISTED_STEPS = 10_000
PLACEHOLDERS = ("seed", "trial_dir", "config")  # which are filled in, and follow no parameter
MOST_VALUES = 1000  # of a parameter that a condition names
NUMBER = r"[-+]?(?:\d[\d_]{0,40}\.?\d{0,40}|\.\d{1,40})(?:[eE][-+]?\d{1,2})?"

_CALL = re.compile(r"\s*([A-Za-z_][\w-]*)\s*\((.*)\)\s*", re.DOTALL)
_OPENING = re.compile(rf"\s*({'|'.join(KINDS)})\s*\(")
_INNER = re.compile(rf"(?<![\w.\\])({'|'.join(KINDS)})\(")
_ESCAPED = re.compile(rf"\\(?=({'|'.join(KINDS)})\()")
_TOKEN = re.compile(r"""(?<!\w)(?:"[^"]*"|'[^']*')|.""", re.DOTALL)
_KEYWORD = re.compile(r"(start|step)\s*=(.*)", re.DOTALL)
_NUMBER = re.compile(NUMBER, re.ASCII)
_CONDITIONAL = re.compile(r"(.*\))\s*if\s+(.*)", re.DOTALL)
_COMPARISON = re.compile(r"([\w.@/-]+)\s*(==|!=|<=|>=|=|<|>)\s*(.*)", re.DOTALL)
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_FOLLOWER = re.compile(rf"\{{([A-Za-z_][\w.@/-]*)\}}(?: *(\*|//|/) *({NUMBER}))?", re.ASCII)
_REFERENCE = re.compile(r"\{([\w.@/-]+)\}")
_FORMULA = re.compile(r"[-+*/%^()\d.e ]*(?:if .*)?")  # what is left of one without its references
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_ARITHMETIC = {"*": operator.mul, "/": operator.truediv, "//": operator.floordiv}


class Condition(NamedTuple):
    """What follows the `if` of a distribution, as it was typed."""

    name: str
    comparison: str
    values: list[str]

    def __str__(self) -> str:
        return f"{self.name}{self.comparison}{','.join(self.values)}"


@dataclass(frozen=True)
class Parameter:
    """A parsed distribution."""

    spec: dict[str, Any]  # in NNI's form
    start: list[Any] = field(default_factory=list)  # the values to try first
    texts: dict[str, str] = field(default_factory=dict)  # options as they were typed, by their JSON
    condition: Condition | None = None

    def text_of(self, value: Any) -> str:
        """Return a value as an argument of a command. An option such as `3.10` stays as typed."""
        key = json.dumps(value)
        if key not in self.texts and isinstance(value, float) and value < 0:
            return f"{Decimal(key):f}"  # argparse takes `-1e-05` for a flag
        return self.texts.get(key, value if isinstance(value, str) else key)


def is_distribution(text: str) -> bool:
    """Return whether the text is meant as one, even if misspelt. `ResNet (small)` is not."""
    call = _CALL.fullmatch(text)
    return bool((call and text[call.end(1)] == "(") or _OPENING.match(text))


def first_distribution(text: str) -> str | None:
    """Return a valid distribution that stands anywhere in the text, unless a backslash leads it."""
    for opening in _INNER.finditer(text):
        ends = (closing.end() for closing in re.compile(r"\)").finditer(text, opening.end()))
        for end in itertools.islice(ends, 20):
            with contextlib.suppress(InputError):
                if "," in (found := text[opening.start() : end]) and _parse(found):
                    return found
    return None


def without_escapes(text: str) -> str:
    """Return the text without the backslashes that keep its distributions from being refused."""
    return _ESCAPED.sub("", text)


def parse(text: str) -> Parameter:
    """Return the parameter that a text describes, or raise `InputError`."""
    if (conditional := _CONDITIONAL.fullmatch(text)) and _is_one_call(conditional[1]):
        if not (found := _COMPARISON.fullmatch(conditional[2].strip())):
            raise InputError("write its condition as in `if optimizer=sgd,rmsprop` or `if depth>2`")
        if (parameter := parse(conditional[1])).condition:
            raise InputError("it takes one condition, whose parameter may have one of its own")
        return replace(parameter, condition=Condition(found[1], found[2], _split(found[3])))
    parameter = _parse(text)
    for option in parameter.texts.values():
        if (inner := first_distribution(option)) and f"'{option}'" not in text.replace('"', "'"):
            raise InputError(
                f"{inner} would not be searched within a choice; give it an argument of its own, "
                "or put the option in quotes if it is text"
            )
    return parameter


def _is_one_call(text: str) -> bool:
    """Return whether the text's brackets and quotes are closed, so that an `if` is outside them."""
    with contextlib.suppress(InputError):
        return len(_split(text)) == 1
    return False


def _parse(text: str) -> Parameter:
    if not (call := _CALL.fullmatch(text)):
        raise InputError("it must end with its closing parenthesis")
    if (kind := call[1]) not in KINDS:
        raise InputError(f"unknown distribution {kind!r}; {suggest(kind, KINDS)}")
    arguments, keywords = [], {}
    for argument in _split(call[2]):
        if not (keyword := _KEYWORD.fullmatch(argument)):
            arguments.append(argument)
        elif keyword[1] in keywords:
            raise InputError(f"{keyword[1]}= is given twice")
        else:
            keywords[keyword[1]] = keyword[2].strip()
    return _choice(arguments, keywords) if kind == "choice" else _range(kind, arguments, keywords)


def _split(text: str) -> list[str]:
    """Split the text at the commas outside quotes and brackets."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if depth < 0:
            break
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    if depth:
        raise InputError("its brackets do not match")
    return [part.strip() for part in parts]


def _choice(arguments: list[str], keywords: dict[str, str]) -> Parameter:
    if "step" in keywords:
        raise InputError("a choice takes no step=")
    if not any(arguments):
        raise InputError("a choice needs options, as in choice(adam,sgd)")
    texts: dict[str, str] = {}
    for value, text in map(read_option, arguments):
        is_taken = texts.get(json.dumps(value), text) != text  # as 3.1 is, for 3.10
        texts[json.dumps(text if is_taken else value)] = text
    start, typed = [], keywords.get("start")
    for value, text in map(read_option, _starts(typed, options=texts.values())):
        matches = [key for key in texts if texts[key] == text] or [json.dumps(value)]
        if matches[0] not in texts:
            raise InputError(f"start={text} is none of its options")
        start.append(json.loads(matches[0]))
    return Parameter(to_nni(Choice(list(map(json.loads, texts)))), start, texts)


def _starts(typed: str | None, options: Collection[str] = ()) -> list[str]:
    """Split `start=[A,B]` into its values, unless that text is itself one of the options."""
    if typed is None:
        return []
    is_list = typed[:1] + typed[-1:] == "[]" and typed not in options
    return _split(typed[1:-1]) if is_list else [typed]


def read_option(text: str) -> tuple[Any, str]:
    """Return the value of an option, and its text without quotes."""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        return text[1:-1], text[1:-1]
    if _NUMBER.fullmatch(text):
        number = Decimal(text.replace("_", ""))
        return float(number) if set(text) & set(".eE") else int(number), text
    return _WORDS.get(text.lower(), text), text


def _range(kind: str, arguments: list[str], keywords: dict[str, str]) -> Parameter:
    if len(arguments) != 2:
        raise InputError(f"{kind} takes two bounds, and then step= or start= if you wish")
    is_whole = kind.endswith("int")
    low, high = (_number(text, is_whole) for text in arguments)
    step = Decimal(1) if is_whole else None
    step = _number(keywords["step"], is_whole) if "step" in keywords else step
    starts = [(_number(text, is_whole), text) for text in _starts(keywords.get("start"))]
    if low > high:
        raise InputError(f"the bounds are reversed; write {kind}({arguments[1]},{arguments[0]})")
    if kind.startswith("log") and low <= 0:
        raise InputError(f"a logarithmic range needs bounds above 0, got {arguments[0]}")
    if step is not None and step <= 0:
        raise InputError(f"step= must be above 0, got {keywords['step']}")
    if step and not 1 <= (high - low) / step < 10**15 and low != high:
        raise InputError(f"step={step} does not suit a range of {high - low}")
    for start, text in starts:
        if not low <= start <= high:
            raise InputError(f"start={text} is outside the bounds")
        if step and (start - low) % step:
            raise InputError(f"start={text} is not {low} plus a multiple of {step}")
    plain = int if is_whole else float
    spec = to_nni(as_distribution(kind, low, high, step, plain))
    return Parameter(spec, [plain(start) for start, _ in starts])


def as_distribution(
    kind: str, low: Decimal, high: Decimal, step: Decimal | None, plain: type[float] | type[int]
) -> Distribution:
    """Return a range in NNI's terms.

    Our bounds are both included, and our steps count from the lower bound. NNI's count from 0.
    """
    log = kind.startswith("log")
    if low == high:
        return Choice([plain(low)])
    if not step:
        return Uniform(plain(low), plain(high), log=log)
    if kind == "int" and step == 1:
        return RandInt(int(low), int(high) + 1)
    steps = int((high - low) // step)
    if (low / step) == (low / step).to_integral_value():
        return Uniform(plain(low), plain(low + steps * step), step=plain(step), log=log)
    if log or steps >= MAX_LISTED_STEPS:
        raise InputError(f"its lower bound must be a multiple of step={step}")
    return Choice([plain(low + count * step) for count in range(steps + 1)])


def _number(text: str, is_whole: bool) -> Decimal:
    if not _NUMBER.fullmatch(text):
        raise InputError(f"{text!r} is no number; the only keywords are step= and start=")
    number = Decimal(text.replace("_", ""))
    if is_whole and not (abs(number) < 2**53 and number == int(number)):
        raise InputError(f"{text} is no whole number below 2^53; use uniform or loguniform")
    return number


class Follower(NamedTuple):
    """A value that follows a parameter, as in `{lr}`, `{lr}/10` or `{max-iters}//20`."""

    name: str
    operation: str | None
    operand: str | None

    @classmethod
    def read(cls, text: object) -> "Follower | None":
        """Return the follower that a whole text is, if it is one."""
        found = _FOLLOWER.fullmatch(text) if isinstance(text, str) else None
        return cls(found[1], found[2], found[3]) if found and found[1] not in PLACEHOLDERS else None

    def check(self, specs: Mapping[str, Any]) -> None:
        """Raise InputError unless every trial of this space can compute the value."""
        if self.name not in specs:
            raise _unknown(self.name, specs)
        if not self.operation:
            return
        followed = parse_spec(specs[self.name])
        if isinstance(followed, Choice) and not all(map(is_number, followed.options)):
            raise InputError(f"{self.name} is not always a number")
        if self.operation != "*" and not Decimal(self.operand or 0):
            raise InputError("it divides by zero")

    def value(self, followed: Any) -> Any:
        """Compute the value. Its type is as in Python, except that `//` always gives an int."""
        if not self.operation:
            return followed
        operand = read_option(self.operand or "")[0]
        # In decimals, so that 0.3 / 3 is 0.1.
        one, other = Decimal(repr(followed)), Decimal(repr(operand))
        if self.operation == "//":
            return math.floor(one / other)
        is_whole = self.operation == "*" and type(followed) is type(operand) is int
        return (int if is_whole else float)(_ARITHMETIC[self.operation](one, other))


def is_formula(text: object) -> bool:
    """Return whether a text looks like a follower that we cannot compute, such as `{n}+1`."""
    if not isinstance(text, str) or Follower.read(text) or not _REFERENCE.search(text):
        return False
    rest = _REFERENCE.sub("", text)  # `{lr}-{batch}` is a name, which a script may fill in
    return bool(_FORMULA.fullmatch(rest) and rest.strip("-/.e"))


def refuse_formula(text: object, names: Collection[str]) -> None:
    """Raise `InputError` for such a formula of a parameter, which would be passed on as text."""
    if is_formula(text) and any(name in names for name in _REFERENCE.findall(str(text))):
        raise InputError("a follower is {NAME}, alone or with *, / or // and a number, and no `if`")


def _unknown(name: str, known: Iterable[str]) -> InputError:
    return InputError(f"no tuned parameter is named {name}; {suggest(name, known)}")


def space_of(parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    """Return the space in NNI's form, with each parameter after the one that it depends on."""
    space = {name: dict(parameter.spec) for name, parameter in parameters.items()}
    parents: dict[str, list[str]] = {}
    for name, parameter in parameters.items():
        if condition := parameter.condition:
            try:
                space[name][CONDITION] = {condition.name: _values_meeting(condition, parameters)}
            except InputError as error:
                raise InputError(f"{name}, `if {condition}`: {error}") from None
            parents[name] = [condition.name]
    try:
        dependent = list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as error:
        raise InputError(f"the conditions form a circle: {' needs '.join(error.args[1])}") from None
    return {name: space[name] for name in [*(n for n in space if n not in parents), *dependent]}


def _values_meeting(condition: Condition, parameters: Mapping[str, Parameter]) -> list[Any]:
    """Return the values of the condition's parameter for which it holds."""
    if not (parent := parameters.get(condition.name)):
        raise _unknown(condition.name, parameters)
    values = _all_values(condition.name, parent)
    if compare := _ORDERS.get(condition.comparison):
        bound = read_option(",".join(condition.values))[0]
        if not all(map(is_number, [bound, *values])):
            raise InputError(f"{condition.comparison} compares only numbers")
        meeting = [value for value in values if compare(value, bound)]
    else:
        named = {point_key(_value_named(text, condition.name, parent)) for text in condition.values}
        is_wanted = condition.comparison != "!="
        meeting = [value for value in values if (point_key(value) in named) == is_wanted]
    if not meeting:
        raise InputError(f"no value of {condition.name} meets that")
    return meeting


def _all_values(name: str, parameter: Parameter) -> list[Any]:
    if values := values_of(parse_spec(parameter.spec), MOST_VALUES):
        return values
    raise InputError(f"{name} must be a plain choice, or up to {MOST_VALUES:,} whole numbers")


def _value_named(text: str, name: str, parameter: Parameter) -> Any:
    """Return the value of a parameter that a text names, as it was typed or else by its value."""
    value, bare = read_option(text)
    values = _all_values(name, parameter)
    typed = [one for one in values if parameter.text_of(one) == bare]
    if found := typed or [one for one in values if one == value]:
        return next((one for one in found if type(one) is type(value)), found[0])  # 1 or "1"
    raise InputError(f"{name} is never {bare}; {suggest(bare, map(parameter.text_of, values))}")


def starting_points(
    parameters: Mapping[str, Parameter], space: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Return the points to try first. Lists of `start=` go together, and one value joins all."""
    starts = {name: parameter.start for name, parameter in parameters.items() if parameter.start}
    counts = {name: len(values) for name, values in starts.items() if len(values) > 1}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} for {name}" for name, count in counts.items())
        raise InputError(f"the lists of start= must be equally long, and there are {listed}")
    points = [
        in_context({name: values[place % len(values)] for name, values in starts.items()}, space)
        for place in range(max(map(len, starts.values()), default=0))
    ]
    if unused := [name for name in starts if not any(name in point for point in points)]:
        raise InputError(f"start= of {unused[0]} would never run, as no start meets its condition")
    return points


def in_context(point: Mapping[str, Any], space: Mapping[str, Any]) -> dict[str, Any]:
    """Return a partial point with the options that its values need, and without inactive values."""
    whole = dict(point)
    for name in reversed(list(space)):
        if name in whole and (condition := condition_of(space[name])):
            whole.setdefault(condition[0], condition[1][0])
    return without_inactive(space, whole)

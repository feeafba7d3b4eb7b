"""Parses a distribution as people type it, such as `loguniform(1e-5, 1e-1, start=3e-4)`.

A condition may follow it, as in `uniform(0, 1) if optimizer=sgd`. The text is never evaluated.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, NamedTuple

from trialyard.core.errors import InputError, suggest
from trialyard.core.space import Choice, Distribution, RandInt, Uniform, to_nni

KINDS = ("uniform", "loguniform", "int", "logint", "choice")
MAX_LISTED_STEPS = 10_000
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

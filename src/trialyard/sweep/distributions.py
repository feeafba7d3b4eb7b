"""Parses a distribution as people type it, such as `loguniform(1e-5, 1e-1, start=3e-4)`.

The text is never evaluated.
"""

import contextlib
import itertools
import json
import re
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from trialyard.core.errors import InputError, suggest
from trialyard.core.space import Choice, Distribution, RandInt, Uniform, to_nni

KINDS = ("uniform", "loguniform", "int", "logint", "choice")
MAX_LISTED_STEPS = 10_000

_CALL = re.compile(r"\s*([A-Za-z_][\w-]*)\s*\((.*)\)\s*", re.DOTALL)
_OPENING = re.compile(rf"\s*({'|'.join(KINDS)})\s*\(")
_INNER = re.compile(rf"(?<![\w.\\])({'|'.join(KINDS)})\(")
_ESCAPED = re.compile(rf"\\(?=({'|'.join(KINDS)})\()")
_TOKEN = re.compile(r"""(?<!\w)(?:"[^"]*"|'[^']*')|.""", re.DOTALL)
_KEYWORD = re.compile(r"(start|step)\s*=(.*)", re.DOTALL)
_NUMBER = re.compile(r"[-+]?(\d[\d_]{0,40}\.?\d{0,40}|\.\d{1,40})([eE][-+]?\d{1,2})?", re.ASCII)
_WORDS = {"true": True, "false": False, "null": None, "none": None}


@dataclass(frozen=True)
class Parameter:
    """A parsed distribution."""

    spec: dict[str, Any]  # in NNI's form
    start: list[Any] = field(default_factory=list)  # the value to try first, if there is one
    texts: dict[str, str] = field(default_factory=dict)  # options as they were typed, by their JSON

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
    parameter = _parse(text)
    for option in parameter.texts.values():
        if (inner := first_distribution(option)) and f"'{option}'" not in text.replace('"', "'"):
            raise InputError(
                f"{inner} would not be searched within a choice; give it an argument of its own, "
                "or put the option in quotes if it is text"
            )
    return parameter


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
    for value, text in map(_option, arguments):
        is_taken = texts.get(json.dumps(value), text) != text  # as 3.1 is, for 3.10
        texts[json.dumps(text if is_taken else value)] = text
    start = []
    if "start" in keywords:
        value, text = _option(keywords["start"])
        matches = [key for key in texts if texts[key] == text] or [json.dumps(value)]
        if matches[0] not in texts:
            raise InputError(f"start={text} is none of its options")
        start = [json.loads(matches[0])]
    return Parameter(to_nni(Choice(list(map(json.loads, texts)))), start, texts)


def _option(text: str) -> tuple[Any, str]:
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
    given = {name: _number(text, is_whole) for name, text in keywords.items()}
    step, start = given.get("step", Decimal(1) if is_whole else None), given.get("start")
    if low > high:
        raise InputError(f"the bounds are reversed; write {kind}({arguments[1]},{arguments[0]})")
    if kind.startswith("log") and low <= 0:
        raise InputError(f"a logarithmic range needs bounds above 0, got {arguments[0]}")
    if step is not None and step <= 0:
        raise InputError(f"step= must be above 0, got {keywords['step']}")
    if step and not 1 <= (high - low) / step < 10**15 and low != high:
        raise InputError(f"step={step} does not suit a range of {high - low}")
    if start is not None and not low <= start <= high:
        raise InputError(f"start={keywords['start']} is outside the bounds")
    if start is not None and step and (start - low) % step:
        raise InputError(f"start={keywords['start']} is not {low} plus a multiple of {step}")
    plain = int if is_whole else float
    spec = to_nni(_as_distribution(kind, low, high, step, plain))
    return Parameter(spec, [] if start is None else [plain(start)])


def _as_distribution(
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

"""Reads a number as programs print it, with its unit: `0.91`, `91%`, `0,91`, `11M` or `850ms`."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

# Each unit's dimension, and its size in the dimension's base unit. A count has no dimension.
UNITS: dict[str, tuple[str, Decimal]] = {
    name: (dimension, Decimal(size))
    for dimension, sizes in {
        "": {"%": "1e-2", "k K": "1e3", "M": "1e6", "B G": "1e9", "T": "1e12"},
        "seconds": {"ns": "1e-9", "us µs μs": "1e-6", "ms": "1e-3", "s sec secs second seconds": 1}
        | {"min mins minute minutes": 60, "h hr hour hours": 3600},
        "bytes": {"bytes": 1, "kB KB": "1e3", "MB": "1e6", "GB": "1e9", "TB": "1e12"}
        | {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40},
    }.items()
    for names, size in sizes.items()  # type: ignore[attr-defined]
    for name in names.split()
}

_EXPONENT = r"(?:e[-+]?\d{1,3})?"
_DIGITS = (
    rf"[-+]?(?:[1-9]\d{{0,2}}(?:,\d{{3}})+(?!\d)(?:\.\d*)?|\d+,\d+(?![\d.]|,\d)|\d+(?:\.\d*)?|\.\d+)"
    rf"{_EXPONENT}|[-+]?(?:nan|inf(?:inity)?)\b"
)
_KNOWN_UNIT = "|".join(sorted(map(re.escape, UNITS), key=len, reverse=True))
# As in `tensor(0.91)`, `'0.91'`, `91%` and `91/100`, but no time of day, version or file name.
# After a space, a unit might be the name of the next number.
QUANTITY = (
    rf"""(?:[\w.]{{1,20}}\(\[?|["'])?(?P<number>(?>{_DIGITS}))(?![.:-]\d)"""
    r"(?![\w=.-]{0,80}\.(?:ckpt|pth?|h5|hdf5|keras|safetensors)\b)"
    r"(?:(?P<clock>(?-i:h ?\d+m(?:in)?(?: ?[\d.]+s)?|m(?:in)? ?[\d.]+s))\b"
    r"|/(?P<total>\d+)\b(?!\.\d)|\s?(?P<percent>%)|(?P<attached>[^\W\d_]{1,12})\b"
    rf"| (?P<spaced>(?-i:{_KNOWN_UNIT}))\b(?![\w.@-]*\s*[=:]| [-+.]?\d))?"
)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


class Quantity(NamedTuple):
    value: float  # in the base unit
    dimension: str  # or the unit as it was printed, if it is not known
    resolution: float  # the value of its last printed digit
    decimal_mark: str  # "." or ",", or "?" for `1,234`, whose value has it as thousands
    is_whole: bool


class Notation:
    """What a program's other numbers tell of `1,234`: it is a fraction beside decimal commas."""

    def __init__(self) -> None:
        self._marks: set[str] = set()

    def learn(self, quantities: Iterable[Quantity]) -> None:
        self._marks.update(quantity.decimal_mark for quantity in quantities)

    def is_unclear(self, quantity: Quantity) -> bool:
        return quantity.decimal_mark == "?" and len(self._marks & {".", ","}) != 1

    def value(self, quantity: Quantity) -> float:
        is_fraction = quantity.decimal_mark == "?" and "," in self._marks
        return quantity.value / 1000 if is_fraction else quantity.value


def quantity_of(found: re.Match[str], name: str = "") -> Quantity:
    """Convert a match of QUANTITY. A `name` that ends in a unit, as `latency_ms`, is in that."""
    text = found["number"]
    if _THOUSANDS.fullmatch(text):
        mark = "." if "." in text or text.count(",") > 1 else "?"
        text = text.replace(",", "")
    else:
        mark = "," if "," in text else "." * ("." in text.rstrip("."))
        text = text.replace(",", ".")
    number = Decimal(text)
    unit = found["percent"] or found["attached"] or found["spaced"] or ""
    dimension, size = UNITS.get(unit, (unit, Decimal(1)))
    if found["clock"]:
        parts = re.findall(r"(\d+\.?\d*)([hms])", text + found["clock"])
        number = sum((Decimal(x) * 60 ** "smh".index(one) for x, one in parts), Decimal(0))
        dimension = "seconds"
    elif found["total"]:
        size = 1 / Decimal(found["total"]) if int(found["total"]) else Decimal("nan")
    if dimension and (own := _size_in_name(name, dimension)):
        dimension, size = "", size / own
    if not number.is_finite():
        return Quantity(float(number), dimension, 0, mark, is_whole=False)
    resolution = Decimal(1).scaleb(int(number.as_tuple().exponent)) * size
    is_whole = text.lstrip("+-").isdigit() and found.end() == found.end("number")
    return Quantity(float(number * size), dimension, float(resolution), mark, is_whole)


def _size_in_name(name: str, dimension: str) -> Decimal | None:
    last_word = re.split(r"[\W_]+", name.strip("()[]"))[-1].lower()
    sizes = (
        size for unit, (one, size) in UNITS.items() if (one, unit.lower()) == (dimension, last_word)
    )
    return next(sizes, None)

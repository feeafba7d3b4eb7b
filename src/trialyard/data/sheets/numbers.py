"""Numbers as people write them: 1.234,5 or $1,234.50 or (12) or 12 kg or 900K.

Each cell is taken apart on its own. `notation` says what the parts mean in a column.
"""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trialyard.data.sheets.arrays import replaced, threaded

EXACT = 2**53  # from here on, floats cannot tell whole numbers apart
PLAIN = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?"
EITHER = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"  # 1,234 is a thousand in London and one in Berlin
_WRITTEN_WITH = {
    "point": rf"{PLAIN}|[+-]?[1-9][0-9]{{0,2}}(,[0-9]{{2,3}})*,[0-9]{{3}}(\.[0-9]*)?",
    "comma": r"[+-]?(([0-9]+,?[0-9]*|,[0-9]+)(e[+-]?[0-9]+)?"
    r"|[1-9][0-9]{0,2}(\.[0-9]{3})+(,[0-9]*)?)",
}
_CURRENCY = "[$\u20ac\u00a3\u00a5\u20b9]"
_THOUSANDS_OF_MONEY = "[(-]?[$\u00a3\u00a5\u20b9] ?[0-9]+,[0-9]{3}\\)?"  # unlike the euro
_WITH_SUFFIX = "^([+-]?[.,]?[0-9][0-9.,]*) ?([a-z\u00b0\u03bc/]{1,8}[23]?)\\.?$"
MULTIPLES = {
    **dict.fromkeys(("k", "thousand", "tsd"), 1e3),
    **dict.fromkeys(("m", "mn", "mio", "mln", "million"), 1e6),
    **dict.fromkeys(("b", "bn", "mrd", "billion"), 1e9),
}


def plain_floats(cells: pd.Series, blanks: set[str]) -> np.ndarray | None:
    """The fast way: the numbers, if all are written as a program would."""

    def as_floats(texts: pa.ChunkedArray) -> pa.ChunkedArray:
        try:
            pc.cast(texts[:200], pa.float64())  # fails early
            return pc.cast(texts, pa.float64())
        except pa.ArrowInvalid:
            return pc.cast(replaced(texts, blanks, None), pa.float64())

    texts = pa.array(cells)
    try:
        as_floats(texts[:50])
        return threaded(as_floats, texts).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def may_group_thousands(cells: pd.Series) -> bool:
    """Whether the first cells that have a point are all like 1.234."""
    texts = pa.array(cells)
    for some in (texts[:1000], texts):
        if len(pointed := pc.filter(some, pc.match_substring(some, "."))[:200]) == 200:
            break
    return bool(len(pointed) and pc.all(pc.match_substring_regex(pointed, f"^{EITHER}$")).as_py())


def unambiguous(number: str) -> str:
    """A float's text, with a zero added if its point could be taken for a thousands mark."""
    return number + "0" if re.fullmatch(EITHER, number) else number


class Numbers:
    """A column of folded texts, each as its digits and what stands around them.

    `valid` flags the cells that are numbers, and `ambiguous` those whose value depends on the
    decimal mark. `proofs` flags, for each mark, the cells that can only have that one. A cell's
    suffix is a unit, or a multiple such as the k of 5k.
    """

    def __init__(self, texts: pd.Series) -> None:
        def flags(pattern: str) -> np.ndarray:
            return digits.str.fullmatch(pattern).to_numpy()

        digits = texts
        self.suffixes = self.currencies = np.full(len(texts), "", object)
        if not (flags(PLAIN) | (texts == "").to_numpy()).all():
            self.currencies = _part(texts, f"^.*({_CURRENCY}).*$", r"\1")
            digits = _stripped(texts)
            has_suffix = flags(_WITH_SUFFIX) & ~flags("|".join(_WRITTEN_WITH.values()))  # not 1e3
            self.suffixes = np.where(has_suffix, _part(digits, _WITH_SUFFIX, r"\2"), "")
            if has_suffix.any():
                digits = digits.mask(
                    has_suffix, digits.str.replace(_WITH_SUFFIX, r"\1", regex=True)
                )
        point, comma = map(flags, _WRITTEN_WITH.values())
        self._digits, self.valid, self.ambiguous = digits, point | comma, flags(EITHER)
        self.percent = texts.str.endswith("%").to_numpy()
        self.has_point = digits.str.contains(".", regex=False).to_numpy()
        self.proofs = {"point": point & ~comma, "comma": comma & ~point}
        self.is_money = np.zeros(len(texts), bool)  # like $1,234, whose comma is for thousands
        if self.ambiguous.any():
            self.is_money = self.ambiguous & texts.str.fullmatch(_THOUSANDS_OF_MONEY).to_numpy()

    @property
    def marks(self) -> set[str]:
        """The decimal marks that some cell proves."""
        proved = {mark for mark, cells in self.proofs.items() if cells.any()}
        return proved | {"point"} if self.is_money.any() else proved

    def values(self, mark: str) -> np.ndarray:
        """The digits as floats, with NaN for what is no number. `mark` settles ambiguous cells."""
        texts = self._digits.where(self.valid)
        with_comma = self.proofs["comma"] | (self.ambiguous & (mark == "comma"))
        if with_comma.any():
            swapped = texts.str.replace(".", "", regex=False).str.replace(",", ".", regex=False)
            texts = texts.mask(with_comma, swapped)
        floats = pc.cast(pa.array(texts.str.replace(",", "", regex=False)), pa.float64())
        return floats.to_numpy(zero_copy_only=False)


def _part(texts: pd.Series, pattern: str, group: str) -> np.ndarray:
    """A group of each text that matches, and "" for the others."""
    parts = np.full(len(texts), "", object)
    if (has := texts.str.fullmatch(pattern).to_numpy()).any():
        parts[has] = texts[has].str.replace(pattern, group, regex=True).to_numpy(object)
    return parts


def _stripped(texts: pd.Series) -> pd.Series:
    """Take off currency signs and group marks, and bring each minus to the front."""
    for pattern, plain in (
        ("[\u2212\u2013]", "-"),
        (f" ?({_CURRENCY}|%) ?", ""),
        (r"^\((.*)\)$", r"-\1"),
        (r"^(.*[0-9])-$", r"-\1"),
        (r"([0-9])[ ']([0-9]{3})\b", r"\1\2"),
        (r"([0-9])[ ']([0-9]{3})\b", r"\1\2"),  # matches cannot overlap, so this takes the rest
    ):
        texts = texts.str.replace(pattern, plain, regex=True)
    return texts

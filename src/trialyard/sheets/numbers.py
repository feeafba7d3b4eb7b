"""Numbers as people write them: 1.234,5 or $1,234.50 or (12) or 12 kg or 900K."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trialyard.sheets.arrays import replaced, threaded

PLAIN = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?"
_EITHER = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"  # 1,234 is a thousand in London and one in Berlin
_WRITTEN_WITH = {
    "point": rf"{PLAIN}|[+-]?[1-9][0-9]{{0,2}}(,[0-9]{{2,3}})*,[0-9]{{3}}(\.[0-9]*)?",
    "comma": r"[+-]?(([0-9]+,?[0-9]*|,[0-9]+)(e[+-]?[0-9]+)?"
    r"|[1-9][0-9]{0,2}(\.[0-9]{3})+(,[0-9]*)?)",
}
_CURRENCY = "[$\u20ac\u00a3\u00a5\u20b9]"
_THOUSANDS_OF_MONEY = "[(-]?[$\u00a3\u00a5\u20b9] ?[0-9]+,[0-9]{3}\\)?"  # unlike the euro
_UNIT = " ?[a-z\u00b0\u03bc/]{1,8}[23]?$"
_MULTIPLES = {
    **dict.fromkeys(("k", "thousand", "tsd"), 1e3),
    **dict.fromkeys(("m", "mn", "mio", "mln", "million"), 1e6),
    **dict.fromkeys(("b", "bn", "mrd", "billion"), 1e9),
}
_MULTIPLE = rf"^(.*[0-9]) ?({'|'.join(_MULTIPLES)})\.?( ?{_CURRENCY}|\)|)$"
_SPELT_OUT = "|".join(name for name in _MULTIPLES if len(name) > 1)
# In a cell as it was written. 5m may be metres, and 300 K kelvins.
SURELY_A_MULTIPLE = f"[0-9](?:[kKMB]|\\s?(?i:{_SPELT_OUT}))\\b|{_CURRENCY}"


def plain_floats(cells: pd.Series, blanks: set[str]) -> np.ndarray | None:
    """The fast way: the numbers, if all are written as a program would, and none is ambiguous."""

    def as_floats(texts: pa.ChunkedArray) -> pa.ChunkedArray:
        try:
            pc.cast(texts[:200], pa.float64())  # fails early
            return pc.cast(texts, pa.float64())
        except pa.ArrowInvalid:
            return pc.cast(replaced(texts, blanks, None), pa.float64())

    texts = pa.array(cells)
    try:
        as_floats(texts[:50])
        floats = threaded(as_floats, texts)
    except pa.ArrowInvalid:
        return None
    for some in (texts[:1000], texts):
        if len(pointed := pc.filter(some, pc.match_substring(some, "."))[:200]) == 200:
            break
    if len(pointed) and pc.all(pc.match_substring_regex(pointed, f"^{_EITHER}$")).as_py():
        return None
    return floats.to_numpy(zero_copy_only=False)


class Numbers:
    """A column of folded texts, read as numbers.

    `marks` has the decimal marks that some cell proves. `ambiguous` flags the cells whose value
    depends on the mark, and `valid` all that are numbers. With `multiples`, 5k is 5,000 and 5m is
    5,000,000, and `multiplied` flags such cells. `unit` is what was taken off all the cells.
    """

    def __init__(self, texts: pd.Series, multiples: bool = True) -> None:
        self.percent = texts.str.endswith("%").to_numpy()
        self.unit, self._factors = "", np.ones(len(texts))
        empty = texts == ""
        plain = texts.str.fullmatch(PLAIN)
        if (plain | empty).all():
            self._texts, point, comma = texts, plain, plain & ~texts.str.contains(".", regex=False)
        else:
            bare = texts
            if multiples and (has := texts.str.fullmatch(_MULTIPLE).to_numpy()).any():
                names = texts[has].str.replace(_MULTIPLE, r"\2", regex=True)
                self._factors[has] = names.map(_MULTIPLES)
                bare = texts.str.replace(_MULTIPLE, r"\1\3", regex=True)
            self._texts, self.unit = _without_unit(_stripped(bare))
            point, comma = (self._texts.str.fullmatch(form) for form in _WRITTEN_WITH.values())
        self.ambiguous = self._texts.str.fullmatch(_EITHER)
        self.valid = point | comma
        self.multiplied = self.valid.to_numpy() & (self._factors > 1)
        self._only_comma = comma & ~point & ~self.ambiguous
        only_point = point & ~comma & ~self.ambiguous
        if self.ambiguous.any():
            only_point |= texts.str.fullmatch(_THOUSANDS_OF_MONEY)
        proofs = {"point": only_point, "comma": self._only_comma}
        self.marks = {mark for mark, cells in proofs.items() if cells.any()}

    def values(self, mark: str) -> np.ndarray:
        """Floats, with NaN for what is no number. `mark` settles the ambiguous cells."""
        texts = self._texts.where(self.valid)
        with_comma = self._only_comma | self.ambiguous if mark == "comma" else self._only_comma
        if with_comma.any():
            swapped = texts.str.replace(".", "", regex=False).str.replace(",", ".", regex=False)
            texts = texts.mask(with_comma, swapped)
        floats = pc.cast(pa.array(texts.str.replace(",", "", regex=False)), pa.float64())
        values = floats.to_numpy(zero_copy_only=False) / np.where(self.percent, 100, 1)
        # Rounded, or 1.1k would be 1100.0000000000002.
        values[self.multiplied] = (values * self._factors)[self.multiplied].round(3)
        return values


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


def _without_unit(texts: pd.Series) -> tuple[pd.Series, str]:
    """Only a unit that all share can go: 5 kg is not 5 g."""
    if (texts.str.fullmatch("|".join(_WRITTEN_WITH.values())) & (texts != "0")).any():
        return texts, ""
    with_unit = texts[texts.str.fullmatch(f"[+-]?[0-9][0-9.,]*{_UNIT}")]
    units = with_unit.str.replace(r"^[+-]?[0-9.,]+ ?", "", regex=True).unique()
    if len(units) != 1:
        return texts, ""
    bare = texts.str.replace(_UNIT, "", regex=True)
    return texts.mask(texts.isin(with_unit.unique()), bare), units[0]

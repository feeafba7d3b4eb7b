"""Numbers as people write them: 1.234,5 or $1,234.50 or (12) or 12 kg."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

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


def plain_floats(cells: pd.Series, blanks: list[str]) -> np.ndarray | None:
    """The fast way: the numbers, if all are written as a program would, and none is ambiguous."""
    texts = pa.array(cells)
    texts = pc.if_else(pc.is_in(texts, pa.array(blanks, texts.type)), None, texts)
    try:
        pc.cast(texts[:50], pa.float64())  # fails early
        floats = pc.cast(texts, pa.float64())
    except pa.ArrowInvalid:
        return None
    pointed = pc.filter(texts, pc.match_substring(texts, "."))
    if len(pointed) and pc.all(pc.match_substring_regex(pointed[:200], f"^{_EITHER}$")).as_py():
        return None
    return floats.to_numpy(zero_copy_only=False)


class Numbers:
    """A column of folded texts, read as numbers.

    `marks` has the decimal marks that some cell proves. `ambiguous` flags the cells whose value
    depends on the mark, and `valid` all that are numbers.
    """

    def __init__(self, texts: pd.Series) -> None:
        self.percent = texts.str.endswith("%").to_numpy()
        empty = texts == ""
        plain = texts.str.fullmatch(PLAIN)
        if (plain | empty).all():
            self._texts, point, comma = texts, plain, plain & ~texts.str.contains(".", regex=False)
        else:
            self._texts = _stripped(texts)
            point, comma = (self._texts.str.fullmatch(form) for form in _WRITTEN_WITH.values())
        self.ambiguous = self._texts.str.fullmatch(_EITHER)
        self.valid = point | comma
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
        return floats.to_numpy(zero_copy_only=False) / np.where(self.percent, 100, 1)


def _stripped(texts: pd.Series) -> pd.Series:
    """Take off currency signs, units and group marks, and bring each minus to the front."""
    for pattern, plain in (
        ("[\u2212\u2013]", "-"),
        (f" ?({_CURRENCY}|%) ?", ""),
        (r"^\((.*)\)$", r"-\1"),
        (r"^(.*[0-9])-$", r"-\1"),
        (r"([0-9])[ ']([0-9]{3})\b", r"\1\2"),
        (r"([0-9])[ ']([0-9]{3})\b", r"\1\2"),  # matches cannot overlap, so this takes the rest
    ):
        texts = texts.str.replace(pattern, plain, regex=True)
    # Only a unit that all share can go: 5 kg is not 5 g, and 5k is not 5.
    if (texts.str.fullmatch("|".join(_WRITTEN_WITH.values())) & (texts != "0")).any():
        return texts
    with_unit = texts[texts.str.fullmatch(f"[+-]?[0-9][0-9.,]*{_UNIT}")]
    if with_unit.str.replace(r"^[+-]?[0-9.,]+ ?", "", regex=True).nunique() == 1:
        texts = texts.mask(texts.isin(with_unit.unique()), texts.str.replace(_UNIT, "", regex=True))
    return texts

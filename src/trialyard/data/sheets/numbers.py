"""Parse numbers as people write them, such as 1.234,5 or $1,234.50 or (12) or 12 kg or 900K.

`NumberParts` takes each cell apart. `infer_notation` decides once, from the training column, what
the parts mean: the decimal mark, the scale and the unit. `parse_new` then gives each cell a value
that depends on that cell and the stored notation alone. Other cells can get it refused, but never
changed.
"""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trialyard.data.sheets.arrays import fullmatch, map_in_threads, replace_texts
from trialyard.data.sheets.cell_text import ANSWERS, LETTERS, listed, quoted
from trialyard.data.sheets.column import Notation
from trialyard.data.sheets.dates import are_times, hours_of

MAX_EXACT = 2**53  # from here on, floats cannot tell whole numbers apart
PLAIN = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?"
AMBIGUOUS = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"  # 1,234 is a thousand in London and one in Berlin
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
    """Return the numbers if all are written as a program would write them, and else None."""

    def as_floats(texts: pa.ChunkedArray) -> pa.ChunkedArray:
        try:
            pc.cast(texts[:200], pa.float64())  # fails early
            return pc.cast(texts, pa.float64())
        except pa.ArrowInvalid:
            return pc.cast(replace_texts(texts, blanks, None), pa.float64())

    texts = pa.array(cells)
    try:
        as_floats(texts[:50])
        return map_in_threads(as_floats, texts).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def may_group_thousands(cells: pd.Series) -> bool:
    """Tell whether the first cells that have a point are all like 1.234."""
    texts = pa.array(cells)
    for some in (texts[:1000], texts):
        if len(pointed := pc.filter(some, pc.match_substring(some, "."))[:200]) == 200:
            break
    return bool(
        len(pointed) and pc.all(pc.match_substring_regex(pointed, f"^{AMBIGUOUS}$")).as_py()
    )


def unambiguous(number: str) -> str:
    """Add a zero to a float's text if its point could be taken for a thousands mark."""
    return number + "0" if re.fullmatch(AMBIGUOUS, number) else number


class NumberParts:
    """A column of folded texts, each as its digits and what stands around them.

    `valid` flags the cells that are numbers, and `ambiguous` those whose value depends on the
    decimal mark. `proofs` flags, for each mark, the cells that can only have that one. A cell's
    suffix is a unit, or a multiple such as the k of 5k.
    """

    def __init__(self, texts: pd.Series) -> None:
        def flags(pattern: str) -> np.ndarray:
            return fullmatch(digits, pattern)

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
        self._digits, self.valid, self.ambiguous = digits, point | comma, flags(AMBIGUOUS)
        self.percent = texts.str.endswith("%").to_numpy()
        self.has_point = digits.str.contains(".", regex=False).to_numpy()
        self.proofs = {"point": point & ~comma, "comma": comma & ~point}
        self.is_money = np.zeros(len(texts), bool)  # like $1,234, whose comma is for thousands
        if self.ambiguous.any():
            self.is_money = self.ambiguous & fullmatch(texts, _THOUSANDS_OF_MONEY)

    @property
    def marks(self) -> set[str]:
        """The decimal marks that some cell proves."""
        proved = {mark for mark, cells in self.proofs.items() if cells.any()}
        return proved | {"point"} if self.is_money.any() else proved

    def values(self, mark: str) -> np.ndarray:
        """Return the digits as floats, with NaN for what is no number.

        `mark` settles ambiguous cells.
        """
        texts = self._digits.where(self.valid)
        with_comma = self.proofs["comma"] | (self.ambiguous & (mark == "comma"))
        if with_comma.any():
            swapped = texts.str.replace(".", "", regex=False).str.replace(",", ".", regex=False)
            texts = texts.mask(with_comma, swapped)
        floats = pc.cast(pa.array(texts.str.replace(",", "", regex=False)), pa.float64())
        return floats.to_numpy(zero_copy_only=False)


def _part(texts: pd.Series, pattern: str, group: str) -> np.ndarray:
    """Extract a group from each text that matches, with "" for the others."""
    parts = np.full(len(texts), "", object)
    if (has := fullmatch(texts, pattern)).any():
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


# What the parts mean in a column: its decimal mark, scale and unit.

NEAR = 3  # times beyond the sizes of training, a value is still likely
FAR, TINY = 30, 300  # times above or below them, it is hardly possible
MAX_FRACTION = 2  # a column of a larger mean size counts percentage points, if it gets a 12%
SETTLE_MARK = "settle it with --decimal point or --decimal comma"
EITHER_MARK = f"may have a decimal mark or a thousands mark; {SETTLE_MARK}"
_MULTIPLIED = "In {column}, cells like {cell} count thousands, millions or billions."
_CONVERT = "convert the column"
_MARK_OF_SEPARATOR = {",": "point", ";": "comma"}


@dataclass
class ParsedNumbers:
    """Some cells as numbers.

    Refusals and notes have flags for the cells that they are about. A refusal's text follows the
    first such cell, and a note's may name it and its column as {cell} and {column}.
    """

    values: np.ndarray  # NaN for a blank or invalid cell
    invalid: np.ndarray  # flags the cells that are neither numbers nor blank
    notation: Notation
    refusals: list[tuple[np.ndarray, str]] = field(default_factory=list)
    notes: list[tuple[np.ndarray, str]] = field(default_factory=list)

    def taken(self, places: np.ndarray) -> "ParsedNumbers":
        refusals, notes = (
            [(flags[places], text) for flags, text in remarks if flags.any()]
            for remarks in (self.refusals, self.notes)
        )
        return ParsedNumbers(
            self.values[places], self.invalid[places], self.notation, refusals, notes
        )


class NumberCells:
    """Folded texts, with "" for a blank. `written` has the same cells as the file has them."""

    def __init__(self, texts: pd.Series, written: pd.Series) -> None:
        self.texts, self.numbers = texts, NumberParts(texts)
        self.filled = (texts != "").to_numpy()
        suffixes = self.numbers.suffixes
        self.has_suffix = self.numbers.valid & (suffixes != "")
        self.factors, self.is_multiple = np.ones(len(texts)), np.zeros(len(texts), bool)
        if self.has_suffix.any():
            self.factors = np.array([MULTIPLES.get(one, 1) for one in suffixes], float)
            # 5m may be metres, and 300 K kelvins.
            is_clear = written.str.contains(r"[0-9](?:[kKMB]|\s?[a-zA-Z]{2})", na=False).to_numpy()
            self.is_multiple = (self.factors > 1) & (is_clear | (self.numbers.currencies != ""))


def infer_notation(cells: NumberCells, mark: str) -> Notation:
    """Return the notation of a column that is seen for the first time, without its sizes."""
    numbers = cells.numbers
    sizes = abs(numbers.values(mark))
    counts = sizes > 0  # a zero often goes without its unit
    notation = Notation(decimal=mark, unit="", clock=are_times(cells.texts))
    notation.currencies = "".join(sorted(set(numbers.currencies[numbers.valid])))
    notation.percent = bool(2 * numbers.percent[counts].sum() > counts.sum())
    notation.multiples = _are_multiples(cells, sizes)
    if cells.has_suffix.any() and not notation.multiples:
        [(unit, _)] = Counter(numbers.suffixes[cells.has_suffix]).most_common(1)
        is_shared = _is_unit(cells, unit).sum() >= 0.9 * counts.sum()
        is_letter = unit == "b" and cells.is_multiple.any()  # as of the seat 12B
        notation.unit = unit if is_shared and not is_letter else ""
    return notation


def with_sizes(notation: Notation, values: np.ndarray) -> Notation:
    sizes = abs(values[np.isfinite(values)]).clip(max=1e100)
    if not len(sizes):
        return notation
    found = {"typical": sizes.mean(), "smallest": sizes.min(), "largest": sizes.max()}
    is_whole = bool((np.floor(sizes) == sizes).all())
    return notation.model_copy(update={k: float(v) for k, v in found.items()} | {"whole": is_whole})


def parse_training(cells: NumberCells, notation: Notation) -> ParsedNumbers:
    """Read the column that `notation` was settled from, and add its sizes to that."""
    numbers = cells.numbers
    values = numbers.values(notation.decimal or "point")
    is_unit = _is_unit(cells, notation.unit)
    is_multiplied = (cells.factors > 1) & notation.multiples
    values = np.where(cells.has_suffix & ~is_unit & ~is_multiplied, np.nan, values)
    values = _multiplied(values, cells.factors, is_multiplied)
    if notation.clock:
        values = _fill_nan(values, hours_of(cells.texts, dotted=True))
    if cells.texts.isin(["", *ANSWERS, *LETTERS]).all():
        values = _fill_nan(values, _answers(cells))
    usual = values[numbers.percent] / 100 if notation.percent else values[~numbers.percent]
    reading = ParsedNumbers(values, cells.filled & np.isnan(values), with_sizes(notation, usual))
    _scale_percentages(reading, numbers.percent)
    reading.notation = with_sizes(notation, reading.values)
    reading.notes.append((is_unit, _unit_note(notation.unit)))
    reading.notes.append((is_multiplied, _MULTIPLIED))
    _refuse_mixed_currencies(reading, numbers)
    return reading


def parse_new(
    cells: NumberCells, notation: Notation, mark: str | None, separator: str | None
) -> ParsedNumbers:
    """Read new cells. `mark` is the decimal mark that the user gave."""
    numbers = cells.numbers
    reading = ParsedNumbers(numbers.values(mark or "point"), cells.filled, notation)
    is_multiplied = _take_off_suffixes(reading, cells)
    if mark is None and numbers.ambiguous.any():
        scales = np.where(is_multiplied, cells.factors, 1)
        scales /= np.where(numbers.percent, _percent_divisor(notation), 1)
        _choose_marks(reading, numbers, scales, _MARK_OF_SEPARATOR.get(separator or ""))
    reading.values = _multiplied(reading.values, cells.factors, is_multiplied)
    if notation.clock is not False:
        reading.values = _fill_nan(reading.values, hours_of(cells.texts, bool(notation.clock)))
    if notation.largest <= 1:
        reading.values = _fill_nan(reading.values, _answers(cells))
    reading.invalid = cells.filled & np.isnan(reading.values)
    _scale_percentages(reading, numbers.percent)
    if notation.currencies:
        is_other = ~np.isin(numbers.currencies, ["", *notation.currencies])
        had = f"is in another currency than training's {listed(notation.currencies)}; {_CONVERT}"
        reading.refusals.append((is_other, had))
    elif notation.decimal:  # an older bundle does not say which currencies training had
        _refuse_mixed_currencies(reading, numbers)
    return reading


def parse_new_floats(values: np.ndarray, notation: Notation) -> ParsedNumbers:
    """Read new numbers that have nothing around their digits."""
    reading = ParsedNumbers(values, np.zeros(len(values), bool), notation)
    if notation.percent:
        _scale_percentages(reading, np.zeros(len(values), bool))
    return reading


def _refuse_mixed_currencies(reading: ParsedNumbers, numbers: NumberParts) -> None:
    signs = np.where(numbers.valid, numbers.currencies, "")
    if len(counts := Counter(signs[signs != ""])) > 1:
        [(usual, _)] = counts.most_common(1)
        mixed = f"is not in {quoted(usual)}, as other rows are; {_CONVERT} to one currency"
        reading.refusals.append((~np.isin(signs, ["", usual]), mixed))


def _are_multiples(cells: NumberCells, sizes: np.ndarray) -> bool:
    """Tell whether the letters of 900K, 1.2M and 2B count thousands, and are no codes like 12B."""
    if not (is_multiple := cells.is_multiple).any():
        return False
    is_spelt = np.array([len(one) > 1 for one in cells.numbers.suffixes[is_multiple]])
    is_money = cells.numbers.currencies[is_multiple] != ""
    if (is_spelt | is_money | (sizes[is_multiple] % 1 > 0)).any():
        return True
    # Amounts pass through the thousands on their way to the millions, and start below billions.
    steps = np.unique(np.log10((sizes * cells.factors)[sizes > 0].clip(1, 1e11)) // 3)
    return bool(len(steps) and steps[0] < 3 and (np.diff(steps) == 1).all())


def _unit_note(unit: str | None) -> str:
    return f"The numbers in {{column}} are read without their unit, {quoted(unit)}."


def _is_unit(cells: NumberCells, unit: str | None) -> np.ndarray:
    """Flag the cells that have this unit. `lbs` is `lb`, but `ms` is not `m`."""
    unit = unit or ""
    stem = unit.removesuffix("s") if len(unit) > 2 else unit
    spellings = [unit, stem, f"{stem}s"] if len(stem) > 1 else [unit]
    return cells.has_suffix & np.isin(cells.numbers.suffixes, spellings)


def _take_off_suffixes(reading: ParsedNumbers, cells: NumberCells) -> np.ndarray:
    """Check each suffix against training, and flag the cells in which it is a multiple."""
    notation, suffixes = reading.notation, cells.numbers.suffixes
    is_new = cells.has_suffix & ~_is_unit(cells, notation.unit)
    if not is_new.any():
        return is_new
    if notation.unit:
        had = f"is in {quoted(suffixes[is_new][0])}, and training had {quoted(notation.unit)}"
        reading.refusals.append((is_new, f"{had}; {_CONVERT}"))
        return np.zeros_like(is_new)
    is_multiplied = is_new & (cells.factors > 1)
    if not notation.multiples:
        # Bundles that record no unit were trained with 900K as 900, which their sizes show.
        is_sure = cells.is_multiple & (notation.unit is not None)
        is_nearer = _is_nearer(reading.values * cells.factors, reading.values, notation)
        is_multiplied &= is_sure | is_nearer
        reading.notes.append((is_multiplied, _MULTIPLIED))
    if (has_unit := is_new & ~is_multiplied).any():
        unit = suffixes[has_unit][0]
        is_same = _is_unit(cells, unit)
        reading.notes.append((is_same, _unit_note(unit)))
        mixed = f"is not in {quoted(unit)}, as an earlier row is; {_CONVERT}"
        reading.refusals.append((has_unit & ~is_same, mixed))
    return is_multiplied


def _choose_marks(
    reading: ParsedNumbers, numbers: NumberParts, scales: np.ndarray, hint: str | None
) -> None:
    """Read each cell like 1,234. `hint` is the mark that goes with the file's separator."""
    point, comma = numbers.values("point"), numbers.values("comma")
    choose = _marks_of_training if reading.notation.decimal else _marks_by_size
    has_comma = choose(reading, numbers, scales * point, scales * comma, hint)
    if len(marks := numbers.marks) == 1:
        [mark] = marks
        other = f"is not read with the decimal {mark} that other rows have; {SETTLE_MARK}"
        reading.refusals.append((numbers.ambiguous & (has_comma != (mark == "comma")), other))
    reading.values = np.where(has_comma, comma, point)


def _marks_of_training(
    reading: ParsedNumbers,
    numbers: NumberParts,
    point: np.ndarray,
    comma: np.ndarray,
    hint: str | None,
) -> np.ndarray:
    """Flag the cells that have a decimal comma, from their values with either mark."""
    notation = reading.notation
    usual = np.full(len(point), notation.decimal == "comma")
    # Any program writes a float with a point.
    is_sure = ~usual & (numbers.is_money | (numbers.has_point & (hint != "comma")))
    is_open = numbers.ambiguous & ~is_sure
    if notation.whole:  # a mark that would make a fraction is for thousands
        usual ^= is_open & (np.where(usual, comma, point).round(6) % 1 > 0)
    values, others = np.where(usual, comma, point), np.where(usual, point, comma)
    is_unlikely = is_open & ~_fits(values, notation, NEAR) & _fits(others, notation, NEAR)
    is_hinted = np.where(usual, numbers.has_point & (hint == "point"), hint == "comma")
    has_comma = usual ^ (is_unlikely & is_hinted)
    is_absurd = (abs(values) > FAR * notation.largest) | (abs(values) * TINY < notation.smallest)
    absurd = f"is far outside the range of training with its decimal mark; {SETTLE_MARK}"
    reading.refusals.append((is_unlikely & is_absurd & ~is_hinted, absurd))
    is_doubtful = is_unlikely | (is_open & is_hinted & _fits(others, notation, NEAR))
    for mark, flags in (("point", ~has_comma), ("comma", has_comma)):
        note = f"In {{column}}, {{cell}} is read with a decimal {mark}."
        reading.notes.append((is_doubtful & flags, note))
    return has_comma


def _marks_by_size(
    reading: ParsedNumbers,
    numbers: NumberParts,
    point: np.ndarray,
    comma: np.ndarray,
    hint: str | None,
) -> np.ndarray:
    """Flag the cells that have a decimal comma, for a bundle that records no mark."""
    has_comma = _is_nearer(comma, point, reading.notation)
    if hint:
        fits = _fits(comma if hint == "comma" else point, reading.notation, NEAR)
        has_comma = np.where(fits, hint == "comma", has_comma)
    is_float = numbers.has_point & (hint != "comma") & _fits(point, reading.notation, FAR)
    return has_comma & ~is_float & ~numbers.is_money


def _scale_percentages(reading: ParsedNumbers, has_sign: np.ndarray) -> None:
    """Read 12% as 0.12, or as 12 if training counted in points. Refuse what fits only the other."""
    notation, written = reading.notation, reading.values
    divisor = _percent_divisor(notation)
    reading.values = np.where(has_sign, written / divisor, written)
    is_unlike = (has_sign != notation.percent) & (abs(written) > 0)
    if not is_unlike.any():
        return
    other = np.where(has_sign & (divisor == 100), written, written / 100)
    is_absurd = is_unlike & ~_fits(reading.values, notation, NEAR) & _fits(other, notation, 1)
    if notation.percent:
        absurd = "has no percent sign, as the numbers of training do; write 12% or 0.12"
        note = "In {column}, cells like {cell} have no percent sign, so 0.12 is read as 12%."
    else:
        absurd = "has a percent sign, which the numbers of training lack; write it as they are"
        note = f"In {{column}}, {{cell}} has a percent sign; 12% is read as {12 / divisor:g}."
    reading.refusals.append((is_absurd, absurd))
    if notation.decimal or divisor == 1:  # or else training may well have had the sign too
        reading.notes.append((is_unlike, note))


def _percent_divisor(notation: Notation) -> int:
    return 100 if notation.percent or notation.typical <= MAX_FRACTION else 1


def _fits(values: np.ndarray, notation: Notation, slack: float) -> np.ndarray:
    return (abs(values) * slack >= notation.smallest) & (abs(values) <= notation.largest * slack)


def _is_nearer(values: np.ndarray, others: np.ndarray, notation: Notation) -> np.ndarray:
    """Flag the values whose ratio to the typical size is nearer to 1 than the other's is."""
    with np.errstate(all="ignore"):
        distances = abs(np.log(abs(np.array([values, others])) / notation.typical))
    return distances[0] < distances[1]


def _multiplied(values: np.ndarray, factors: np.ndarray, flags: np.ndarray) -> np.ndarray:
    values = values.copy()
    values[flags] = (values * factors)[flags].round(3)  # or 1.1k would be 1100.0000000000002
    return values


def _answers(cells: NumberCells) -> np.ndarray:
    yes, no = (
        cells.texts.isin([word for word, meant in (ANSWERS | LETTERS).items() if meant == answer])
        for answer in "10"
    )
    return np.select([yes, no], [1, 0], np.nan)


def _fill_nan(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), others, values)

"""What a column's numbers mean: their decimal mark, scale and unit.

`settle` decides these once, from the training column. `read` then gives each cell a value that
depends on that cell and the stored notation alone. Other cells can get it refused, never changed.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from trialyard.data.sheets.cell_text import ANSWERS, LETTERS, listed, quoted
from trialyard.data.sheets.clocks import are_times, hours_of
from trialyard.data.sheets.column import Notation
from trialyard.data.sheets.numbers import MULTIPLES, Numbers

NEAR = 3  # times beyond the sizes of training, a value is still likely
FAR, TINY = 30, 300  # times above or below them, it is hardly possible
MOST_FRACTION = 2  # a column of a larger mean size counts percentage points, if it gets a 12%
SETTLE_MARK = "settle it with --decimal point or --decimal comma"
EITHER_MARK = f"may have a decimal mark or a thousands mark; {SETTLE_MARK}"
_MULTIPLIED = "In {column}, cells like {cell} count thousands, millions or billions."
_CONVERT = "convert the column"
_MARK_OF_SEPARATOR = {",": "point", ";": "comma"}


@dataclass
class Reading:
    """Some cells as numbers.

    Refusals and notes have flags for the cells that they are about. A refusal's text follows the
    first such cell, and a note's may name it and its column as {cell} and {column}.
    """

    values: np.ndarray  # NaN for a blank or invalid cell
    invalid: np.ndarray  # flags the cells that are neither numbers nor blank
    notation: Notation
    refusals: list[tuple[np.ndarray, str]] = field(default_factory=list)
    notes: list[tuple[np.ndarray, str]] = field(default_factory=list)

    def taken(self, places: np.ndarray) -> "Reading":
        refusals, notes = (
            [(flags[places], text) for flags, text in remarks if flags.any()]
            for remarks in (self.refusals, self.notes)
        )
        return Reading(self.values[places], self.invalid[places], self.notation, refusals, notes)


class Cells:
    """Folded texts, with "" for a blank. `written` has the same cells as the file has them."""

    def __init__(self, texts: pd.Series, written: pd.Series) -> None:
        self.texts, self.numbers = texts, Numbers(texts)
        self.filled = (texts != "").to_numpy()
        suffixes = self.numbers.suffixes
        self.has_suffix = self.numbers.valid & (suffixes != "")
        self.factors, self.is_multiple = np.ones(len(texts)), np.zeros(len(texts), bool)
        if self.has_suffix.any():
            self.factors = np.array([MULTIPLES.get(one, 1) for one in suffixes], float)
            # 5m may be metres, and 300 K kelvins.
            is_clear = written.str.contains(r"[0-9](?:[kKMB]|\s?[a-zA-Z]{2})", na=False).to_numpy()
            self.is_multiple = (self.factors > 1) & (is_clear | (self.numbers.currencies != ""))


def settle(cells: Cells, mark: str) -> Notation:
    """The notation of a column that is seen for the first time, without its sizes."""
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


def read_first(cells: Cells, notation: Notation) -> Reading:
    """Read the column that `notation` was settled from, and add its sizes to that."""
    numbers = cells.numbers
    values = numbers.values(notation.decimal or "point")
    is_unit = _is_unit(cells, notation.unit)
    is_multiplied = (cells.factors > 1) & notation.multiples
    values = np.where(cells.has_suffix & ~is_unit & ~is_multiplied, np.nan, values)
    values = _multiplied(values, cells.factors, is_multiplied)
    if notation.clock:
        values = _or_else(values, hours_of(cells.texts, dotted=True))
    if cells.texts.isin(["", *ANSWERS, *LETTERS]).all():
        values = _or_else(values, _answers(cells))
    usual = values[numbers.percent] / 100 if notation.percent else values[~numbers.percent]
    reading = Reading(values, cells.filled & np.isnan(values), with_sizes(notation, usual))
    _scale_percentages(reading, numbers.percent)
    reading.notation = with_sizes(notation, reading.values)
    reading.notes.append((is_unit, _without(notation.unit)))
    reading.notes.append((is_multiplied, _MULTIPLIED))
    _refuse_mixed_currencies(reading, numbers)
    return reading


def read(cells: Cells, notation: Notation, mark: str | None, separator: str | None) -> Reading:
    """Read new cells. `mark` is the decimal mark that the user gave."""
    numbers = cells.numbers
    reading = Reading(numbers.values(mark or "point"), cells.filled, notation)
    is_multiplied = _take_off_suffixes(reading, cells)
    if mark is None and numbers.ambiguous.any():
        scales = np.where(is_multiplied, cells.factors, 1)
        scales /= np.where(numbers.percent, _percent_divisor(notation), 1)
        _choose_marks(reading, numbers, scales, _MARK_OF_SEPARATOR.get(separator or ""))
    reading.values = _multiplied(reading.values, cells.factors, is_multiplied)
    if notation.clock is not False:
        reading.values = _or_else(reading.values, hours_of(cells.texts, bool(notation.clock)))
    if notation.largest <= 1:
        reading.values = _or_else(reading.values, _answers(cells))
    reading.invalid = cells.filled & np.isnan(reading.values)
    _scale_percentages(reading, numbers.percent)
    if notation.currencies:
        is_other = ~np.isin(numbers.currencies, ["", *notation.currencies])
        had = f"is in another currency than training's {listed(notation.currencies)}; {_CONVERT}"
        reading.refusals.append((is_other, had))
    elif notation.decimal:  # an older bundle does not say which currencies training had
        _refuse_mixed_currencies(reading, numbers)
    return reading


def read_floats(values: np.ndarray, notation: Notation) -> Reading:
    """Read new numbers that have nothing around their digits."""
    reading = Reading(values, np.zeros(len(values), bool), notation)
    if notation.percent:
        _scale_percentages(reading, np.zeros(len(values), bool))
    return reading


def _refuse_mixed_currencies(reading: Reading, numbers: Numbers) -> None:
    signs = np.where(numbers.valid, numbers.currencies, "")
    if len(counts := Counter(signs[signs != ""])) > 1:
        [(usual, _)] = counts.most_common(1)
        mixed = f"is not in {quoted(usual)}, as other rows are; {_CONVERT} to one currency"
        reading.refusals.append((~np.isin(signs, ["", usual]), mixed))


def _are_multiples(cells: Cells, sizes: np.ndarray) -> bool:
    """Whether the letters of 900K, 1.2M and 2B count thousands, and are no codes like 12B."""
    if not (is_multiple := cells.is_multiple).any():
        return False
    is_spelt = np.array([len(one) > 1 for one in cells.numbers.suffixes[is_multiple]])
    is_money = cells.numbers.currencies[is_multiple] != ""
    if (is_spelt | is_money | (sizes[is_multiple] % 1 > 0)).any():
        return True
    # Amounts pass through the thousands on their way to the millions, and start below billions.
    steps = np.unique(np.log10((sizes * cells.factors)[sizes > 0].clip(1, 1e11)) // 3)
    return bool(len(steps) and steps[0] < 3 and (np.diff(steps) == 1).all())


def _without(unit: str | None) -> str:
    return f"The numbers in {{column}} are read without their unit, {quoted(unit)}."


def _is_unit(cells: Cells, unit: str | None) -> np.ndarray:
    """Flags the cells that have this unit. `lbs` is `lb`, but `ms` is not `m`."""
    unit = unit or ""
    stem = unit.removesuffix("s") if len(unit) > 2 else unit
    spellings = [unit, stem, f"{stem}s"] if len(stem) > 1 else [unit]
    return cells.has_suffix & np.isin(cells.numbers.suffixes, spellings)


def _take_off_suffixes(reading: Reading, cells: Cells) -> np.ndarray:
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
        reading.notes.append((is_same, _without(unit)))
        mixed = f"is not in {quoted(unit)}, as an earlier row is; {_CONVERT}"
        reading.refusals.append((has_unit & ~is_same, mixed))
    return is_multiplied


def _choose_marks(reading: Reading, numbers: Numbers, scales: np.ndarray, hint: str | None) -> None:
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
    reading: Reading, numbers: Numbers, point: np.ndarray, comma: np.ndarray, hint: str | None
) -> np.ndarray:
    """Flags the cells that have a decimal comma, from their values with either mark."""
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
    reading: Reading, numbers: Numbers, point: np.ndarray, comma: np.ndarray, hint: str | None
) -> np.ndarray:
    """As `_marks_of_training`, for a bundle that records no mark."""
    has_comma = _is_nearer(comma, point, reading.notation)
    if hint:
        fits = _fits(comma if hint == "comma" else point, reading.notation, NEAR)
        has_comma = np.where(fits, hint == "comma", has_comma)
    is_float = numbers.has_point & (hint != "comma") & _fits(point, reading.notation, FAR)
    return has_comma & ~is_float & ~numbers.is_money


def _scale_percentages(reading: Reading, has_sign: np.ndarray) -> None:
    """12% is 0.12, or 12 where training counted in points. Refuses what only the other fits."""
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
    return 100 if notation.percent or notation.typical <= MOST_FRACTION else 1


def _fits(values: np.ndarray, notation: Notation, slack: float) -> np.ndarray:
    return (abs(values) * slack >= notation.smallest) & (abs(values) <= notation.largest * slack)


def _is_nearer(values: np.ndarray, others: np.ndarray, notation: Notation) -> np.ndarray:
    """Flags the values whose ratio to the typical size is nearer to 1 than the other's is."""
    with np.errstate(all="ignore"):
        distances = abs(np.log(abs(np.array([values, others])) / notation.typical))
    return distances[0] < distances[1]


def _multiplied(values: np.ndarray, factors: np.ndarray, flags: np.ndarray) -> np.ndarray:
    values = values.copy()
    values[flags] = (values * factors)[flags].round(3)  # or 1.1k would be 1100.0000000000002
    return values


def _answers(cells: Cells) -> np.ndarray:
    yes, no = (
        cells.texts.isin([word for word, meant in (ANSWERS | LETTERS).items() if meant == answer])
        for answer in "10"
    )
    return np.select([yes, no], [1, 0], np.nan)


def _or_else(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), others, values)

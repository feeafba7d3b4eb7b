"""Find what would make a validation score too high: a leaking column, groups, or a time."""

import math
import re
import shlex
from dataclasses import dataclass
from itertools import dropwhile, takewhile

import numpy as np
import pandas as pd
from sklearn.tree import ExtraTreeRegressor

from trialyard.core.text import printable
from trialyard.data.sheets.cell_text import listed, normalize_name, quoted
from trialyard.data.sheets.column import Column
from trialyard.tables.prepare.columns import FEW_VALUES, ID_NAME, YEARS, blank_mask
from trialyard.tables.prepare.splits import subsample
from trialyard.tables.prepare.target import Target

LEAK_ROWS = 3_000
MAX_NAMED = 5
# The share of a blind guess's squared error that a column may leave. Honest measurements often come
# close to a class, and closer to an amount; a column of a few values seldom does.
LEFT_BY_FEW_VALUES, LEFT_OF_CLASSES, LEFT_OF_AMOUNTS = 0.27, 0.15, 0.05


def find_leaks(
    columns: list[Column], values: list[pd.Series], target: Target, name: str, seed: int
) -> dict[str, str]:
    """Say for each such column how it gives away the target, whose name is `name`."""
    samples, labels = _samples(target, seed), _labels(target)
    y_true = [target.values[rows] for rows in samples]
    if not target.classes:
        y_true = [pd.Series(y_true[0]).rank().to_numpy()]  # so that no outlier decides
    found = {}
    for column, cells in zip(columns, values, strict=True):
        some = [_sortable(cells, rows) for rows in samples]
        if how := _blanks_determine_target(blank_mask(cells), labels, target):
            found[column.name] = f"is {how}"
        elif not target.classes and _is_copy(some[0], target.values[samples[0]]):
            found[column.name] = f"is nearly a copy of {quoted(name)}"
        elif any(
            _determines_target(x, y, bool(target.classes))
            for x, y in zip(some, y_true, strict=True)
        ):
            found[column.name] = f"alone all but gives {quoted(name)} away"
    return found


def follows_time(cells: pd.Series | np.ndarray, times: np.ndarray) -> bool:
    """Tell whether a column is the time in another form, which predicts a trend and is no leak."""
    if cells.dtype.kind != "f":
        return False
    numbers = np.asarray(cells)
    steps = np.diff(numbers[np.lexsort((numbers, times))])
    return not ((steps > 0).any() and (steps < 0).any())


def leak_warnings(found: dict[str, str]) -> list[str]:
    warnings = [
        f"The column {quoted(column)} {found[column]}, which suggests a leak. If it is not known "
        f"at the time of a prediction, add --drop {as_argument(column)}."
        for column in list(found)[:MAX_NAMED]
    ]
    if more := list(found)[MAX_NAMED:]:
        warnings.append(f"These columns suggest a leak too: {listed(more)}.")
    return warnings


def as_argument(name: str) -> str:
    """Quote a column's name as a shell takes it."""
    return printable(shlex.quote(name) if "'" in name else f"'{name}'")


def _samples(target: Target, seed: int) -> list[np.ndarray]:
    """Draw shuffled rows, and if a class is rare also rows with as many of each class."""
    rng = np.random.default_rng(seed)
    rows = len(target.values)
    samples = [rng.choice(rows, min(rows, LEAK_ROWS), replace=False)]
    if target.classes and (counts := np.bincount(target.values)).max() > 3 * counts.min():
        each = min(max(counts.min(), 50), LEAK_ROWS // len(counts))
        even = subsample(target, counts.clip(max=each).sum(), each, seed)
        samples.append(rng.permutation(even))
    return samples


def _sortable(cells: pd.Series, rows: np.ndarray) -> np.ndarray:
    """Return floats for numbers and dates, and whole numbers for texts."""
    if cells.dtype.kind == "f":
        return cells.to_numpy()[rows]
    return pd.factorize(cells.iloc[rows], sort=True)[0]


def _labels(target: Target) -> np.ndarray:
    """Return the classes, or for amounts whether each is the smallest, such as no claim."""
    return target.values if target.classes else (target.values == target.values.min()).astype(int)


def _blanks_determine_target(is_blank: np.ndarray, labels: np.ndarray, target: Target) -> str:
    """Say how, if most rows of one class are filled in, or blank, and hardly any others are."""
    if not is_blank.any():
        return ""
    counts = np.bincount(labels)
    others = len(labels) - counts
    for state, flags in (("filled in", ~is_blank), ("blank", is_blank)):
        inside = np.bincount(labels[flags], minlength=len(counts))
        outside = flags.sum() - inside
        is_mark = (inside >= (counts / 2).clip(10)) & (others >= 20)
        is_mark &= outside <= 0.03 * np.minimum(inside, others)
        if is_mark.any():
            at = int(is_mark.argmax())
            least = f"{'' if at else 'above '}{target.values.min():g}"
            label = quoted(target.classes[at]) if target.classes else least
            return f"{state} {'almost ' * bool(outside[at])}only where the target is {label}"
    return ""


def _is_copy(values: np.ndarray, amounts: np.ndarray) -> bool:
    is_known = ~np.isnan(values)
    if values.dtype.kind != "f" or is_known.mean() < 0.5:
        return False
    values, amounts = values[is_known], amounts[is_known]
    return bool(abs(values - amounts).mean() < 0.35 * abs(amounts - np.median(amounts)).mean())


def _determines_target(values: np.ndarray, y_true: np.ndarray, is_class: bool) -> bool:
    """Tell whether rows that are neighbours in this column nearly always agree on the target."""
    order = np.argsort(values, kind="stable")
    codes, y_true = pd.factorize(values[order], use_na_sentinel=False)[0], y_true[order]
    # Two values that are both common are no neighbours, since categories have no order.
    differs, is_common = np.diff(codes) != 0, np.bincount(codes)[codes] >= 5
    pairs = ~(differs & is_common[1:] & is_common[:-1])
    steps = np.diff(y_true)[pairs]
    if not is_class:
        return bool(np.mean(steps**2) < LEFT_OF_AMOUNTS * 2 * y_true.var())
    shares = np.bincount(y_true) / len(y_true)
    by_chance = (1 - (shares**2).sum()) * pairs.sum()
    borders = min(int(np.count_nonzero(shares)) - 1, int((differs & pairs).sum()))
    changes = max(int(np.count_nonzero(steps)) - borders, 0)
    has_few = codes.max() < max(FEW_VALUES, len(shares) + 1)
    left = LEFT_BY_FEW_VALUES if has_few else LEFT_OF_CLASSES
    # A stray row makes two changes, and a small table may have few of them by luck.
    return bool(by_chance >= 4 and changes + 2 * math.sqrt(2 * changes) < left * by_chance)


# Finds a repeating id or a time, by which a random split would give too high a score.
#
# Names and counts only find the candidates. Each is then measured on a sample: is a small f
# clearly better on some rows if it has seen others of their group, or of their period?

MIN_ROWS, PROBE_ROWS = 100, 1_500
MIN_GROUPS = 8  # in a column that is no id by its name
RUNS, RUN = 200, 15  # a sample over time has so many runs of so many successive rows
UNSORTED_FROM = 500  # rows; with fewer, a date by which they are not sorted proves little
MAX_FEATURES, MAX_OUTPUTS, TREES = 24, 12, 10
MAX_SCREENED, MAX_MEASURED = 12, 2  # candidates of each kind
REPEATS = 2  # a gain must show each time, since so small a forest is sometimes unlucky
# How many times larger the error must be without such rows: for a column that is an id or a time
# by its name or order, and for any other.
CLEAR_GAIN, LARGE_GAIN = 1.12, 1.35
_SUBJECT_NAME = re.compile(
    r"(?i)(^|[\W_])(customer|cust|client|user|account|patient|subject|participant|person|speaker"
    r"|member|student|employee|household|device|machine|session|player|driver|author|e?mail)"
    r"[\W_]?(name|no|nr|num|number|code|ref)?$"
)
_CALENDAR = (
    "year|yr",
    "quarter|month|mon|mo|week",
    "day|dayofmonth|dayofyear",
    "hour|hr",
    "minute",
)
_CLOCK_NAME = re.compile(r"t|ts|time|(unix|event)?time(stamp|step|index|idx)|step|period|day|week")
_BIRTH_NAME = re.compile(r"(?i)birth|born|dob")


def find_dependence(
    columns: list[Column],
    values: list[pd.Series],
    ids: dict[str, pd.Series],
    target: Target,
    groups: np.ndarray | None,
    seed: int,
) -> tuple[str | None, tuple[str, ...]]:
    """Name the column of groups, and the columns of the time, that splits must go by.

    `ids` are the columns dropped as such, and `groups` those that the splits already keep.
    """
    if len(target.values) < MIN_ROWS:
        return None, ()
    kept = {column.name: cells for column, cells in zip(columns, values, strict=True)}
    dates = [column.name for column in columns if column.kind == "date"]
    texts = {column.name for column in columns if column.kind == "text"}
    features = {name: kept[name] for name in kept if name not in texts}
    probe = _Probe(features, target, np.random.default_rng(seed))
    others = {name: cells for name, cells in (ids | kept).items() if name not in dates}
    group = None
    if groups is None and (found := _find_group(others, probe)):
        group, groups = found
    for parts, times in _time_candidates(others, {name: kept[name] for name in dates})[
        :MAX_MEASURED
    ]:
        if all(_random_split_is_optimistic(times, groups, probe) for _ in range(REPEATS)):
            return group, parts
    return group, ()


def is_named_as_id(name: str) -> bool:
    return bool(ID_NAME.search(name) or _SUBJECT_NAME.search(name))


@dataclass
class _Probe:
    """Fits small forests on samples, to measure what a random split gains."""

    features: dict[str, pd.Series]
    target: Target
    rng: np.random.Generator

    def outputs(self, rows: np.ndarray) -> np.ndarray:
        values = self.target.values[rows]
        if not self.target.classes:
            return pd.Series(values).rank(pct=True).to_numpy()[:, None]
        common = np.argsort(-np.bincount(values))[:MAX_OUTPUTS]
        return (values[:, None] == common).astype(float)

    def inputs(self, rows: np.ndarray, without: str = "") -> np.ndarray:
        """Return the ranks of columns from all over the table."""
        names = [name for name in self.features if name != without]
        names = names[:: 1 + (len(names) - 1) // MAX_FEATURES or 1]
        ranks = [pd.factorize(self.features[name].iloc[rows], sort=True)[0] for name in names]
        return np.array(ranks or [0 * rows], np.float32).T

    def gain(
        self,
        inputs: np.ndarray,
        outputs: np.ndarray,
        *parts: np.ndarray,
        units: np.ndarray | None = None,
    ) -> float:
        """Return how many times larger the error is without the `near` rows in training.

        `parts` flag the far, the near and the scored rows. The result is 1 where chance may explain
        the difference. Rows that share one of the `units` count as one piece of evidence.
        """
        far, near, scored = map(np.flatnonzero, parts)
        if min(len(far), len(near), len(scored)) < 10:
            return 1
        mixed = np.r_[near, self.rng.permutation(far)][: len(far)]
        errors, seeds = [], self.rng.integers(2**31, size=TREES)
        for rows in (far, mixed):
            x, y, predicted = inputs[rows], outputs[rows], np.zeros_like(outputs[scored])
            for seed in seeds:
                tree = ExtraTreeRegressor(max_features=0.7, min_samples_split=4, random_state=seed)
                tree.fit(x, y, check_input=False)
                predicted += tree.predict(inputs[scored], check_input=False).reshape(-1, y.shape[1])
            errors.append(((predicted / TREES - outputs[scored]) ** 2).sum(1))
        saved = errors[0] - errors[1]
        spread = np.bincount(scored if units is None else units[scored], saved - saved.mean())
        is_sure = saved.sum() > 3 * np.linalg.norm(spread)
        is_sizeable = saved.mean() > 0.01 * outputs.var(0).sum()
        return errors[0].mean() / max(errors[1].mean(), 1e-9) if is_sure and is_sizeable else 1


def _find_group(columns: dict[str, pd.Series], probe: _Probe) -> tuple[str, np.ndarray] | None:
    """Return the column, and each row's group."""
    named = {name for name in columns if is_named_as_id(name)}
    names = [name for name in columns if name in named or _may_be_code(name, columns[name])]
    names.sort(key=lambda name: (name not in named, columns[name].dtype.kind == "f"))
    suspects = []
    for name in names[:MAX_SCREENED]:
        cells = columns[name]
        groups = pd.factorize(cells)[0]
        groups = np.where(blank_mask(cells), len(groups) + np.arange(len(groups)), groups)
        sizes = np.bincount(groups)
        repeating, usual_size = (sizes > 1).sum(), np.median(sizes[groups])
        if name in named:
            if repeating < 5 or (sizes[groups] > 1).mean() < 0.2:
                continue
        elif repeating < MIN_GROUPS or usual_size < 2:
            continue
        rows = _sample_groups(groups, sizes, probe.rng)
        outputs, inputs = probe.outputs(rows), probe.inputs(rows, without=name)
        is_pair = np.diff(groups[rows]) == 0
        # A category of very many small values is an id, whatever its name.
        is_id = name in named or (cells.dtype.kind != "f" and repeating >= 50 and usual_size <= 30)
        if is_id and _intraclass_correlation(outputs, is_pair) > max(
            0.1, 4 / np.sqrt(is_pair.sum())
        ):
            return name, groups
        correlation = _intraclass_correlation(inputs / (inputs.std(0) + 1e-9), is_pair)
        if correlation > 0.1:  # or no model could know a group again
            suspects.append((is_id, correlation, name, groups, rows, inputs, outputs))
    suspects.sort(key=lambda suspect: suspect[:2], reverse=True)
    for is_id, _, name, groups, rows, inputs, outputs in suspects[:MAX_MEASURED]:
        third, is_near = pd.factorize(groups[rows])[0] % 3, np.arange(len(rows)) % 2 == 0
        gains = (
            probe.gain(inputs, outputs, ~is_held, is_held & is_near, is_held & ~is_near)
            for is_held in (third == turn for turn in range(REPEATS))
        )
        if all(gain > (CLEAR_GAIN if is_id else LARGE_GAIN) for gain in gains):
            return name, groups
    return None


def _may_be_code(name: str, cells: pd.Series) -> bool:
    """Tell whether a column may hold ids.

    Texts may. An id's whole numbers come in runs or are about equally common, and a measure's are
    not.
    """
    if any(re.fullmatch(part, normalize_name(name)) for part in _CALENDAR):
        return False
    if cells.dtype.kind != "f":
        return cells.iloc[:: 1 + len(cells) // PROBE_ROWS].nunique() >= MIN_GROUPS
    numbers = cells.to_numpy()[:: 1 + len(cells) // (4 * PROBE_ROWS)]
    if (numbers[:50] % 1).any() or (numbers % 1).any():
        return False
    distinct, counts = np.unique(numbers, return_counts=True)
    if len(distinct) < MIN_GROUPS:
        return False
    comes_in_runs = np.count_nonzero(np.diff(numbers)) < min(2 * len(distinct), len(numbers) / 2)
    if comes_in_runs or 2 < counts.max() < 2 * counts.min():
        return True
    quarters = [part.mean() for part in np.array_split(counts, 4)]
    is_spread = np.diff(np.quantile(distinct, [0, 0.25, 0.5, 0.75, 1]))
    return min(quarters) > 0.6 * max(quarters) and is_spread.min() > 0.5 * is_spread.max()


def _sample_groups(groups: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw rows of random groups that have several, a group at a time, each in a random order."""
    chosen = rng.permutation(np.flatnonzero(sizes > 1))
    each = max(PROBE_ROWS // len(chosen), 12)
    chosen = chosen[np.cumsum(sizes[chosen].clip(max=each)) <= PROBE_ROWS]
    place = np.full(len(sizes), -1)
    place[chosen] = np.arange(len(chosen))
    rows = rng.permutation(np.flatnonzero(place[groups] >= 0))
    rows = rows[np.argsort(place[groups[rows]], kind="stable")]
    order = place[groups[rows]]
    return rows[np.arange(len(rows)) - np.searchsorted(order, order) < each]


def _intraclass_correlation(values: np.ndarray, is_pair: np.ndarray) -> float:
    """Correlate successive rows of one group: 0 is chance, and 1 means equal."""
    by_chance = 2 * values.var(0).sum()
    return 1 - (np.diff(values, axis=0)[is_pair] ** 2).sum(1).mean() / by_chance if by_chance else 0


def _time_candidates(
    columns: dict[str, pd.Series], dates: dict[str, pd.Series]
) -> list[tuple[tuple[str, ...], np.ndarray]]:
    """List what --time could be, first those by which the file is sorted."""
    numbers = {name: cells for name, cells in columns.items() if cells.dtype.kind == "f"}
    found: dict[tuple[str, ...], np.ndarray] = {
        (name,): cells.to_numpy() for name, cells in dates.items() if not _BIRTH_NAME.search(name)
    }
    levels = (
        [name for name in numbers if re.fullmatch(one, normalize_name(name))] for one in _CALENDAR
    )
    # The year of one year's rows is constant, and so no column here.
    parts = [names[0] for names in takewhile(bool, dropwhile(lambda names: not names, levels))]
    years = [name for name in parts[:1] if re.fullmatch(_CALENDAR[0], normalize_name(name))]
    if len(parts) > 1:
        scales = 1000.0 ** np.arange(len(parts))[::-1]
        joined = np.column_stack([numbers[name] for name in parts]) @ scales
        if numbers[parts[0]].max() <= YEARS[1] if years else _is_sorted(joined):
            found[tuple(parts)] = joined
    for name, cells in numbers.items():
        is_clock = name in years or (
            _CLOCK_NAME.fullmatch(normalize_name(name)) and name not in parts[1:]
        )
        if is_clock and (_is_sorted(cells.to_numpy()) or "timestamp" in normalize_name(name)):
            found[name,] = cells.to_numpy()
    known = [(name, times) for name, times in found.items() if np.isnan(times).mean() < 0.1]
    return sorted(known, key=lambda pair: not _is_sorted(pair[1]))


def _is_sorted(times: np.ndarray) -> bool:
    """Tell whether times are sorted either way, or nearly, or within each of several series."""
    steps = np.diff(times)
    rises, falls = (steps > 0).sum(), (steps < 0).sum()
    return bool(min(rises, falls) <= 0.15 * (rises + falls))


def _random_split_is_optimistic(
    times: np.ndarray, groups: np.ndarray | None, probe: _Probe
) -> bool:
    """Tell whether a model is clearly better on late rows if it has seen others of their period."""
    if len(times) < UNSORTED_FROM and not _is_sorted(times):
        return False
    rows = probe.rng.permutation(np.flatnonzero(~np.isnan(times)))
    rows = rows[np.argsort(times[rows], kind="stable")]
    if len(rows) > RUNS * RUN:  # runs keep both slow drift and the likeness of neighbours
        starts = np.linspace(0, len(rows) - RUN, RUNS).astype(int)
        rows = rows[(starts[:, None] + np.arange(RUN)).ravel()]
    is_late = times[rows] >= times[rows[len(rows) * 2 // 3]]
    units = pd.factorize(rows if groups is None else groups[rows])[0]
    is_scored = is_late & (probe.rng.random(len(rows)) < 0.5)[units]
    is_free = ~np.isin(units, units[is_scored])
    parts = is_free & ~is_late, is_free & is_late, is_scored
    inputs = np.column_stack([probe.inputs(rows), pd.factorize(times[rows])[0].astype(np.float32)])
    gain = probe.gain(inputs, probe.outputs(rows), *parts, units=units)
    return gain > (CLEAR_GAIN if _is_sorted(times) else LARGE_GAIN)

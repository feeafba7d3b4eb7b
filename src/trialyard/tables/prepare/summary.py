"""The sentences that tell a user what was understood of a table."""

import numpy as np

from trialyard.core import metrics
from trialyard.core.objective import Objective
from trialyard.core.text import counted
from trialyard.data.sheets.cell_text import listed, quoted
from trialyard.data.sheets.table import Table
from trialyard.tables.measures import describe_costs
from trialyard.tables.options import KINDS
from trialyard.tables.prepare.columns import Roles
from trialyard.tables.prepare.leakage import as_argument
from trialyard.tables.prepare.splits import Splits
from trialyard.tables.prepare.target import Target
from trialyard.tables.schema import Schema

_HEADINGS = {"number": "Numbers", "category": "Categories", "date": "Dates", "text": "Text"}
_MAX_SHOWN = 10


def describe(table: Table, target: Target, schema: Schema) -> list[str]:
    size = f"{counted(len(target.values), 'row')}, {counted(len(schema.header), 'column')}"
    lines = [f"{table.name}: {size}.", *table.notes]
    lines.append(target_line(schema.target, target))
    for kind in KINDS:
        if names := [column.name for column in schema.columns if column.kind == kind]:
            lines.append(f"{_HEADINGS[kind]}: {listed(names, 30)}.")
    if schema.dropped:
        lines.append(f"Dropped: {describe_dropped(schema.dropped)}.")
    finds = len(target.classes) == 2 and schema.metric in ("f1", "average-precision")
    of = f" of the class {quoted(target.classes[target.positive])}" if finds else ""
    if schema.costs:
        lines.append(describe_costs(schema.costs, target.classes))
    better = Objective.to(metrics.direction_of(schema.metric)).better
    return [*lines, f"Metric: {schema.metric}{of}; {better} is better.", schema.measured]


def target_line(name: str, target: Target) -> str:
    return f"Target {quoted(name)}: {_task(target)}. {target.note}".strip()


def _task(target: Target) -> str:
    if not target.classes:
        return f"regression, from {target.values.min():g} to {target.values.max():g}"
    pairs = zip(target.classes, np.bincount(target.values), strict=True)
    shown = [f"{quoted(label)} ({count:,})" for label, count in pairs]
    more = f" and {len(shown) - _MAX_SHOWN} more" * (len(shown) > _MAX_SHOWN)
    return f"classification into {len(shown)} classes: {', '.join(shown[:_MAX_SHOWN])}{more}"


def describe_dropped(dropped: dict[str, str]) -> str:
    return "; ".join(
        f"{listed((name for name in dropped if dropped[name] == reason), 100)} ({reason})"
        for reason in dict.fromkeys(dropped.values())
    )


def detected_split_warnings(roles: Roles) -> list[str]:
    """Say which split the table called for, and how to ask for another."""
    lines = []
    group, time = quoted(roles.group), quoted(roles.time_name)
    if roles.found_group:
        other = f"--time {as_argument(roles.time_name)}" if roles.time else "--split random"
        lines.append(
            f"Rows with the same {group} are alike, so the split keeps them together, and the "
            f"scores are for a new {group}. If new rows will come from the same ones, add {other}."
        )
    if roles.found_time:
        lines.append(
            f"Rows near in {time} are alike, so the split goes forward in it, and the scores are "
            "for later rows. If new rows will come from the same period, add --split random."
        )
    return lines


def unsplittable_warning(found: Roles) -> str:
    """Return the warning for groups or a time that were found, but leave nothing to validate on."""
    names = [found.group] * found.found_group + [found.time_name] * found.found_time
    return (
        f"Rows that agree in {listed(names)} are alike, but a split by that leaves nothing to "
        "validate on. So the scores hold only for rows that agree with training rows in this way."
    )


def describe_validation(splits: Splits, roles: Roles, copies: int, test_file: str | None) -> str:
    folds, validated = len(splits.folds), len(splits.validation)
    if splits.final is not None:
        how = (
            f"Validation goes forward in {quoted(roles.time_name)}: {validated:,} rows in "
            f"{counted(folds, 'period')} are scored by models of earlier rows. A model of "
            f"all {len(splits.final):,} rows then predicts."
        )
    elif folds == 1:
        train = len(splits.folds[0][0])
        how = f"Models train on up to {train:,} rows, and validate on {validated:,} others."
    elif validated < 0.6 * sum(map(len, splits.folds[0])):
        how = (
            f"Validation is on {validated:,} rows in {folds} parts: each is scored by a model of "
            "all other rows, and predictions average these models."
        )
    else:
        how = (
            f"Validation is {folds}-fold cross-validation on {validated:,} rows: each is scored by "
            "the fold's model that never saw it, and predictions average the folds' models."
        )
    if splits.refit is not None:
        how += f" A model of all {len(splits.refit):,} rows then makes half of each prediction."
    if roles.group:
        how += f" No model validates on a {quoted(roles.group)} that it trained on."
    if copies:
        how += f" No split divides a row from its copies, of which there are {copies:,}."
    if roles.weight:
        how += f" Rows count by {quoted(roles.weight)}, in training and in scores."
    if not len(splits.test):
        return (
            f"{how} There are no test rows (see --test-share), so the best score is a little high."
        )
    which = f"rows of {test_file}" if test_file else "later rows" if roles.time else "rows"
    scorer = "" if splits.earlier is None else ", by a model of the rows before them"
    if splits.refit is not None and not test_file:
        scorer = ", by the models that never saw them"
    return f"{how} The test score is of {len(splits.test):,} {which} that steer nothing{scorer}."


def pinned_class_warnings(splits: Splits, target: Target, roles: Roles) -> list[str]:
    """Warn of classes that always train. Without groups or times, those have another warning."""
    if not splits.pinned or not (roles.group or roles.time):
        return []
    labels = listed(target.classes[at] for at in splits.pinned)
    if roles.time:
        why, what = "is missing from the earliest training rows", "its first row"
    else:
        why, what = f"occurs with too few values of {quoted(roles.group)}", "one of them"
    return [f"The label {labels} {why}, so all models train on {what}, which is never scored."]


def unscorable_error(splits: Splits, target: Target, roles: Roles) -> str:
    """Say why these splits cannot tell models apart."""
    flags = [f"--group {quoted(roles.group)}"] if roles.group else []
    flags += [f"--time {quoted(roles.time_name)}"] if roles.time else []
    left = "too few rows"
    if target.classes and len(splits.validation):
        left = f"only the label {quoted(target.classes[target.values[splits.validation[0]]])}"
    if not flags:
        return f"the split leaves {left} to validate on; lower --test-share, or add distinct rows"
    needs = " and ".join(["groups"] * bool(roles.group) + ["times"] * bool(roles.time))
    each = " for each class" * bool(target.classes)
    return f"{' with '.join(flags)} leaves {left} to validate on; it needs more {needs}{each}"


def imbalance_warnings(target: Target, metric: str) -> list[str]:
    if metric != "accuracy":
        return []
    share = np.bincount(target.values).max() / len(target.values)
    advice = "--metric balanced-accuracy, f1 or roc-auc may serve better than accuracy"
    return [f"One class has {share:.0%} of the rows; {advice}."] if share >= 0.8 else []


def weight_warnings(target: Target, roles: Roles, weights: np.ndarray) -> list[str]:
    """Warn of weights that go with the class, since they change what a probability means."""
    if not roles.weight or not target.classes:
        return []
    plain = np.bincount(target.values) / len(weights)
    weighted = np.bincount(target.values, weights) / weights.sum()
    at = int(np.argmax(weighted / plain))
    if weighted[at] < min(1.5 * plain[at], plain[at] + 0.1) or weighted[at] < plain[at] + 0.02:
        return []
    return [
        f"The class {quoted(target.classes[at])} has {plain[at]:.0%} of the rows and "
        f"{weighted[at]:.0%} of {quoted(roles.weight)}, and the probabilities follow the latter. "
        "If that column holds the cost of a mistake, --drop it and give --cost instead."
    ]

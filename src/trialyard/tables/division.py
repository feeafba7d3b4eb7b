"""Settles what a table's splits go by: its copies, and the groups and time that it has."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from trialyard.data.sheets.column import Column
from trialyard.data.sheets.table import Table
from trialyard.tables import effort, features, summary
from trialyard.tables.copies import copy_numbers, tied
from trialyard.tables.dependence import find_dependence
from trialyard.tables.leaks import find_leaks, follows_time
from trialyard.tables.options import Options
from trialyard.tables.roles import Roles, group_numbers, read_facts, time_numbers, with_found
from trialyard.tables.splits import FORWARD_FOLDS, Splits, Splitter, time_blocks
from trialyard.tables.target import Target

MOST_TIED = 10  # groups, by the copies of one row


@dataclass
class Divider:
    """Of the rows that are no test file's. `budget` is in seconds."""

    columns: list[Column]
    values: list[pd.Series]
    target: Target
    options: Options
    budget: float

    @cached_property
    def copies(self) -> np.ndarray:
        return copy_numbers(self.columns, self.values, self.target.values)

    @cached_property
    def originals(self) -> np.ndarray:
        """The rows that are examined, since copies would make any column look telling."""
        return np.unique(self.copies, return_index=True)[1]

    def find_roles(
        self,
        table: Table,
        roles: Roles,
        facts: pd.DataFrame,
        ids: dict[str, pd.Series],
        warnings: list[str],
    ) -> tuple[Roles, pd.DataFrame]:
        """Add the group and the time that the table has, as far as they leave rows to score."""
        if roles.time or self.options.split:
            return roles, facts
        ids = {name: cells.iloc[self.originals] for name, cells in ids.items()}
        groups = group_numbers(facts)[self.originals] if roles.group else None
        values, target = self._sample()
        group, time = find_dependence(self.columns, values, ids, target, groups, self.options.seed)
        for some in dict.fromkeys([(group, time), (group, ()), (None, time)]):
            if any(some):
                found = with_found(table, roles, *some)
                found_facts = read_facts(table, found, [])
                if self.split(found, found_facts)[1]:
                    return found, found_facts
                warnings.append(summary.unsplittable(found))
        return roles, facts

    def split(self, roles: Roles, facts: pd.DataFrame) -> tuple[Splits, bool]:
        """Split the rows, and say whether the validation rows can tell models apart."""
        times = time_numbers(facts) if roles.time else None
        # Copies have one time, so a split in time needs to know only of groups.
        units = None if roles.time and not roles.group else self._units(roles, facts)
        splitter = Splitter(self.target, self.options.seed, units, times)
        tested = 0 if self.options.test else splitter.test_size(self.options.test_share)
        width = features.widest(self.columns, len(self.target.classes))
        count, used = effort.fold_count(len(facts) - tested, width, self.budget)
        if roles.time:  # one period alone hardly shows how scores vary from period to period
            count = used = FORWARD_FOLDS if len(facts) * FORWARD_FOLDS <= effort.MOST_ROWS else 1
        splits = splitter.split(count, tested)
        if splitter.can_score(fewer := replace(splits, folds=splits.folds[:used])) and count > used:
            splits = fewer
        return splits, splitter.can_score(splits)

    def clusters(self, roles: Roles, facts: pd.DataFrame, splits: Splits) -> np.ndarray:
        """Number the rows that are not independent. `facts` may end with a test file's rows."""
        if roles.time and not roles.group:
            return time_blocks(time_numbers(facts), splits)
        return self._units(roles, facts)

    def leaks(self, roles: Roles, facts: pd.DataFrame) -> dict[str, str]:
        """Find the leaks. The split takes care of what the group and the time give away."""
        found = find_leaks(self.columns, *self._sample(), roles.target, self.options.seed)
        honest = {roles.group, *(part.name for part in roles.time)}
        if found and roles.time:
            times, pairs = time_numbers(facts), zip(self.columns, self.values, strict=True)
            honest |= {one.name for one, x in pairs if one.name in found and follows_time(x, times)}
        return {name: how for name, how in found.items() if name not in honest}

    def _sample(self) -> tuple[list[pd.Series], Target]:
        target = replace(self.target, values=self.target.values[self.originals])
        return [cells.iloc[self.originals] for cells in self.values], target

    def _units(self, roles: Roles, facts: pd.DataFrame) -> np.ndarray:
        """Number the sets of rows that no split divides."""
        copies = np.r_[self.copies, len(self.originals) + np.arange(len(facts) - len(self.copies))]
        if not roles.group:
            return copies
        groups = group_numbers(facts)
        # A row that many groups have is just a common one, and would tie them all together.
        is_common = pd.Series(groups).groupby(copies).transform("nunique").to_numpy() > MOST_TIED
        own = np.where(is_common, len(copies) + np.arange(len(copies)), copies)
        return tied(groups, pd.factorize(own)[0])

"""Chooses the next point, from a model of how good a point is and how sure that is."""

import numpy as np
from scipy.spatial.distance import cdist

from trialyard.search.candidates import Candidates
from trialyard.search.constraints import Rule
from trialyard.search.cube import Cube, Point
from trialyard.search.evidence import Evidence, cost_of_a_miss, gather
from trialyard.search.gaussian_process import GaussianProcess
from trialyard.search.journal import Entry
from trialyard.search.pace import slowness_weights

Array = np.ndarray

SPREAD_OUT = 5  # scored trials before the model is asked
OPTIMISM = 1.5  # in standard deviations; up to twice this where a bad guess is stopped early
BOLD_TRIALS = 2  # for each parameter; optimism then fades
HASTE = 0.2  # the hope that a point must add to be worth e times as long an epoch
EARLIER_BEST = 2  # points of a warm start that run again
MARGIN = 2  # after a range is narrowed, trials up to this many widths beyond it still count
NEIGHBOURS, ROUNDS = 80, 2
ROOM = 0.5  # that a point keeps from tried ones, over the root of their number


class Planner:
    def __init__(self, cube: Cube, rules: list[Rule], earlier: list[Entry]) -> None:
        self._cube, self._rules = cube, rules
        self._rows: dict[Entry, Array | None] = {}
        self._partial: set[Entry] = set()
        self._earlier = self._inside(earlier, margin=0)
        # Two more features: how far the training had come, and whether in an earlier experiment.
        groups = cube.feature_groups
        self._model = GaussianProcess(np.append(groups, groups[-1] + np.array([1, 2])))
        self._fitted = 0  # trials at the last fit

    def earlier_best(self) -> list[Point]:
        best = [entry for entry in self._earlier[:EARLIER_BEST] if np.isfinite(entry.final)]
        return self._cube.points(self._stack(best))

    def complete(
        self, given: Point, entries: list[Entry], rng: np.random.Generator
    ) -> Point | None:
        """A new point with the given values, if there is one."""
        rows = self._candidates(entries, rng).completing(given)
        return self._cube.points(rows[:1])[0] if len(rows) else None

    def suggest(self, entries: list[Entry], rng: np.random.Generator) -> Point | None:
        """None if the space is exhausted."""
        entries = self._inside(entries)
        candidates = self._candidates(entries, rng)
        if not len(rows := candidates.anywhere()):
            return None
        scored = sum(entry.has_score for entry in entries + self._earlier)
        if not entries and not self._earlier:
            row = [*candidates.completing({}), *rows][0]
        elif scored < SPREAD_OUT:
            tried = self._cube.features(self._stack(entries + self._earlier))
            row = rows[self._distances(rows[:16], tried).argmax()]
        else:
            row = self._most_promising(rows, candidates, entries, rng)
        return self._cube.points(row[None])[0]

    def _distances(self, rows: Array, tried: Array) -> Array:
        """From each row to the nearest of `tried`, the features of the points that ran."""
        return cdist(self._cube.features(rows), tried).min(1)

    def _most_promising(
        self, rows: Array, candidates: Candidates, entries: list[Entry], rng: np.random.Generator
    ) -> Array:
        known = self._fit(entries, rng)
        best = known[np.argsort(-self._model.predict(self._features(known))[0])[:4]]
        optimism = OPTIMISM * (2 - cost_of_a_miss(entries))
        optimism *= min(1, BOLD_TRIALS * rows.shape[1] / max(len(entries), 1)) ** 0.5
        tried = self._cube.features(self._stack(entries))
        slowness = slowness_weights(entries, tried)

        def worth(rows: Array) -> Array:
            return self._hope(rows, optimism) - HASTE * self._cube.features(rows) @ slowness

        hopes = worth(rows)
        for _ in range(ROUNDS):
            near = candidates.near(best, NEIGHBOURS)
            rows, hopes = np.vstack([rows, near]), np.append(hopes, worth(near))
            best = rows[np.argsort(-hopes)[:4]]
        if len(entries) % 3 == 0:
            return best[0]
        # A model that is too sure would only polish its best point, so most points must keep away.
        is_apart = self._distances(rows, tried) >= ROOM / len(entries) ** 0.5
        return rows[np.lexsort((hopes, is_apart))[-1]]

    def _hope(self, rows: Array, optimism: float) -> Array:
        mean, deviation = self._model.predict(self._features(rows))
        # Doubt that only a whole training could settle would draw trials that are always stopped.
        _, early_deviation = self._model.predict(self._features(rows, progress=0))
        return mean + optimism * np.minimum(deviation, early_deviation)

    def _fit(self, entries: list[Entry], rng: np.random.Generator) -> Array:
        """Returns the rows that the model has learnt from."""
        parts: list[tuple[Evidence, int]] = [(gather(entries, rng), 0)]
        if self._earlier:
            parts.append((gather(self._earlier, rng, share=0.4), 1))
        rows = self._stack([entry for part, _ in parts for entry in part.entries])
        progress = np.concatenate([part.progress for part, _ in parts])
        is_earlier = np.concatenate([np.full(len(part.merits), flag) for part, flag in parts])
        features = self._features(rows, progress, is_earlier)
        merits = np.concatenate([part.merits for part, _ in parts])
        steps = min(
            max(len(entries) - self._fitted, 1) + (len(merits) < 60), 1 + 1000 // len(merits), 12
        )
        self._model.fit(features, merits, steps)
        self._fitted = len(entries)
        if running := [entry for entry in entries if entry.state == "running"]:
            # Expect a little less than the model does of each, so that the next goes elsewhere.
            pending = self._features(self._stack(running[-32:]))
            mean, deviation = self._model.predict(pending)
            features, merits = (
                np.vstack([features, pending]),
                np.append(merits, mean - deviation / 2),
            )
            self._model.fit(features, merits, steps=0)
        return np.unique(rows, axis=0)

    def _features(
        self, rows: Array, progress: Array | int = 1, is_earlier: Array | int = 0
    ) -> Array:
        ones = np.ones(len(rows))
        return np.column_stack([self._cube.features(rows), ones * progress, ones * is_earlier])

    def _candidates(self, entries: list[Entry], rng: np.random.Generator) -> Candidates:
        tried = [entry for entry in self._inside(entries) if entry not in self._partial]
        return Candidates(self._cube, self._rules, self._stack(tried), rng)

    def _inside(self, entries: list[Entry], margin: float = MARGIN) -> list[Entry]:
        for entry in entries:
            if entry not in self._rows:
                self._rows[entry] = self._locate(entry, margin)
        return [entry for entry in entries if self._rows[entry] is not None]

    def _locate(self, entry: Entry, margin: float) -> Array | None:
        """A trial from before a parameter was added is taken to have had its middle value."""
        if (row := self._cube.row(entry.point)) is not None:
            return row
        names = {column.path[0] for column in self._cube.columns}
        if not isinstance(entry.point, dict) or names.isdisjoint(entry.point):
            return None
        self._partial.add(entry)
        return self._cube.row(entry.point, self._cube.middle, margin)

    def _stack(self, entries: list[Entry]) -> Array:
        return np.array([self._rows[entry] for entry in entries]).reshape(
            -1, len(self._cube.columns)
        )

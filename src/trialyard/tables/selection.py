"""After a table's search: select an ensemble of its trials, export it, and compare it."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from trialyard.core.errors import TrialyardError
from trialyard.core.text import counted
from trialyard.models.bundles.manifest import CONSTANT, Manifest
from trialyard.results.experiment import Experiment
from trialyard.tables import candidates
from trialyard.tables.bundling import Choice, write_bundle
from trialyard.tables.candidates import Candidate
from trialyard.tables.ensemble import alone, cross_fitted, fit_ensemble
from trialyard.tables.families import FAMILIES, family_name, family_of
from trialyard.tables.fitting import cross_validate
from trialyard.tables.prepared import PreparedTable
from trialyard.tables.schema import Plan
from trialyard.tables.scoring import shown_score
from trialyard.tables.space import starting_points

QUICK = ("linear", "words", "boosted", "kernel", "forest")  # these need no further library
FLATTERED = (
    "A single model leads on validation, but it was picked by that score. The ensemble's is "
    "from rows that did not pick it."
)


def export_best(
    table: PreparedTable, spare: float, experiment: Experiment, folder: Path
) -> list[str]:
    """Write the bundle to `folder`, and return the lines that compare it with its members.

    `spare` seconds go to measuring how the columns act, or if few trials have finished, to fits.
    """
    plan, sample, end = table.plan, table.sample("validation"), time.monotonic() + spare
    found = candidates.saved_by(experiment.trials)
    with tempfile.TemporaryDirectory() as temporary, threadpool_limits(1):
        if len(found) < 2:
            _add_quick_fits(found, table, Path(temporary), time.monotonic() + spare * 0.7)
        if not found:
            raise TrialyardError("no model gives finite predictions for this table")
        best = _best_of_families(table, found)
        outputs, favoured = np.stack([one.outputs["validation"] for one in found]), [*best.values()]
        ensemble = fit_ensemble(plan, sample, outputs, favoured)
        choice = Choice(found, ensemble, cross_fitted(table, outputs, favoured))
        score = choice.validation.score()
        warnings = _unbeaten(plan, score)
        seconds = max(end - time.monotonic(), spare / 4)
        manifest = write_bundle(folder, table, choice, experiment, warnings, seconds)
    singles = [_alone(table, found[at]) for at in favoured]
    lines = _comparison(table, singles, choice, manifest)
    if any(_is_visibly_better(plan, one.validation.score(), score) for one in singles):
        lines.append(FLATTERED)
    return lines + _decision(plan, choice) + [f"warning: {one}" for one in warnings]


def _unbeaten(plan: Plan, score: float) -> tuple[str, ...]:
    """Warn of the first baseline that does as well as the model."""
    for name, scores in plan.rules.items():
        if plan.objective.losses(score) >= plan.objective.losses(scores["validation"][plan.metric]):
            return (f"No model beats {'a' if name == CONSTANT else 'the'} {name}.",)
    return ()


def _add_quick_fits(found: list[Candidate], table: PreparedTable, folder: Path, end: float) -> None:
    """Train families here until `end`, but at least until there is a model."""
    for point in starting_points(table.plan):
        name, left = family_name(point["model"]), end - time.monotonic()
        if found and left <= 0:
            return
        if name in QUICK and name not in {one.family for one in found}:
            fitted = cross_validate(family_of(point["model"]), table, 0.6 * left)
            if np.isfinite(fitted.outputs).all():
                found.append(candidates.save(folder / name, table, point, fitted))


def _best_of_families(table: PreparedTable, found: list[Candidate]) -> dict[str, int]:
    def losses(at: int) -> tuple[float, ...]:
        trial = found[at].trial
        report = trial.metrics if trial else _alone(table, found[at]).validation.report()
        return table.plan.objective.losses(report)

    worst_first = sorted(range(len(found)), key=losses)[::-1]
    best = {found[at].family: at for at in worst_first}
    return {family: best[family] for family in FAMILIES if family in best}


def _alone(table: PreparedTable, candidate: Candidate) -> Choice:
    return Choice([candidate], *alone(table, candidate.outputs["validation"]))


def _is_visibly_better(plan: Plan, score: float, other: float) -> bool:
    is_better = plan.objective.losses(score) < plan.objective.losses(other)
    return is_better and shown_score(plan.metric, score) != shown_score(plan.metric, other)


def _comparison(
    table: PreparedTable, singles: list[Choice], choice: Choice, manifest: Manifest
) -> list[str]:
    metric, splits = table.plan.metric, list(table.plan.constant)
    shown = partial(shown_score, metric)
    rows = [[f"Model, by {metric}", *splits, ""]]
    for name, rule in table.plan.rules.items():
        rows.append([name, *(shown(rule[split][metric]) for split in splits), ""])
    for single in singles:
        [one] = single.members
        scores = (shown(some.score()) for some in single.scored(table).values())
        source = f"trial {one.trial.number}" if one.trial else "a quick fit, for lack of trials"
        rows.append([one.family, *scores, source])
    families = dict.fromkeys(one.family for one in choice.members)
    mix = f"{counted(len(choice.members), 'model')}: {', '.join(families)}  <- exported"
    rows.append(["ensemble", *(shown(manifest.scores[s][metric]) for s in splits), mix])
    ranges = (" to ".join(map(shown, manifest.intervals[s].get(metric, ()))) for s in splits)
    rows.append(["  its 95% interval", *(one or "-" for one in ranges), ""])
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "   ".join([name.ljust(first), *map(str.rjust, scores, widths), note]).rstrip()
        for name, *scores, note in rows
    ]


def _decision(plan: Plan, choice: Choice) -> list[str]:
    if (threshold := choice.ensemble.decision.threshold) in (None, 0.5):
        return []
    return [
        f"For {plan.metric}, it predicts {plan.classes[plan.positive]!r} from a probability of "
        f"{threshold} on; predict --threshold sets another."
    ]

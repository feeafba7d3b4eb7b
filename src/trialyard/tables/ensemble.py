"""Candidates with their blend and their decision: all that is fitted after the models are."""

from dataclasses import dataclass

import numpy as np

from trialyard.models.bundles.model import Decision
from trialyard.tables.blend import blended, fit_blend, weights_of
from trialyard.tables.prepared import PreparedTable
from trialyard.tables.schema import Blend, Plan
from trialyard.tables.scoring import Sample, Scored
from trialyard.tables.thresholds import tune_decision

PARTS = 4  # of the validation rows, when the ensemble itself is cross-validated
MOST_CELLS = 100_000  # rows times classes, that a blend is fitted on


@dataclass
class Ensemble:
    members: list[int]  # places among the outputs that it was fitted on
    blend: Blend
    decision: Decision

    def scored(self, plan: Plan, sample: Sample, outputs: np.ndarray) -> Scored:
        result = blended(self.blend, outputs[self.members])
        return Scored(plan, sample, result, self.decision(result) if plan.classes else None)


def fit_ensemble(plan: Plan, sample: Sample, outputs: np.ndarray, favoured: list[int]) -> Ensemble:
    """`outputs` has each model's for the sample's rows."""
    if not np.isfinite(outputs).all() or (plan.version == 1 and len(outputs) == 1):
        # A trial on a table of version 1 is scored like those that ran before it: uncalibrated.
        return Ensemble([0], Blend(shares=[1]), Decision(plan.table.class_weights))
    most = max(MOST_CELLS // max(outputs.shape[2], 4), 2000)
    rows = np.random.default_rng(plan.seed).permutation(len(sample.actual))[:most]
    actual, weights, _ = sample.part(rows)
    # An amount that is rescaled to suit some periods is wrong in the next.
    blend = fit_blend(
        outputs[:, rows], actual, weights, favoured, plan.metric == "mae", plan.has_final
    )
    members = np.flatnonzero(weights_of(blend) + blend.shares).tolist()
    blend.shares = [blend.shares[at] for at in members]
    blend.extras = [blend.extras[at] for at in members] if blend.extras else []
    decision = Decision()
    if plan.classes:
        result = blended(blend, outputs[members])
        decision = tune_decision(plan.metric, result, sample.actual, sample.weights, plan.positive)
    return Ensemble(members, blend, decision)


def alone(table: PreparedTable, outputs: np.ndarray) -> tuple[Ensemble, Scored]:
    """One model, calibrated, and its validation score."""
    sample = table.sample("validation")
    ensemble = fit_ensemble(table.plan, sample, outputs[None], [])
    return ensemble, ensemble.scored(table.plan, sample, outputs[None])


def cross_fitted(table: PreparedTable, outputs: np.ndarray, favoured: list[int]) -> Scored:
    """Each row by an ensemble that was chosen without it, so that choosing does not flatter."""
    plan, sample = table.plan, table.sample("validation")
    # In time, an ensemble must not be chosen on the neighbours of a row either.
    parts = table.periods() if plan.has_final and plan.folds > 1 else _parts(sample)
    result, chosen = np.zeros(outputs.shape[1:]), np.zeros(len(parts), int)
    for is_held in (parts == part for part in np.unique(parts)):
        ensemble = fit_ensemble(plan, sample.part(~is_held), outputs[:, ~is_held], favoured)
        scored = ensemble.scored(plan, sample.part(is_held), outputs[:, is_held])
        result[is_held] = scored.outputs
        chosen[is_held] = 0 if scored.chosen is None else scored.chosen
    return Scored(plan, sample, result, chosen if plan.classes else None)


def _parts(sample: Sample) -> np.ndarray:
    distinct, places = np.unique(sample.clusters, return_inverse=True)
    if len(distinct) < 2:
        places = np.arange(len(places))
    # The parts take turns in the order of the target, or each one's bias would be its opposite.
    means = np.bincount(places, sample.actual) / np.bincount(places)
    order = np.lexsort((np.random.default_rng(0).random(len(means)), means))
    return order.argsort()[places] % PARTS

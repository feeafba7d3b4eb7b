"""Model selection after a table's search: compare the families, and export the best."""

import tempfile
import time
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from trialyard.bundles.manifest import Origin
from trialyard.errors import TrialyardError
from trialyard.results.experiment import Experiment
from trialyard.tables import candidates
from trialyard.tables.candidates import Candidate
from trialyard.tables.ensemble import AVERAGE, Ensemble, blend, ensembles_of, write_bundle
from trialyard.tables.families import FAMILIES, family_of
from trialyard.tables.fitting import cross_validate
from trialyard.tables.prepared import PreparedTable
from trialyard.tables.space import starting_points


def export_best(
    table: PreparedTable, spare: float, experiment: Experiment, folder: Path
) -> list[str]:
    """Write the best bundle to `folder`, and return the lines that compare it with its rivals.

    Families that have no finished trial share `spare` seconds for a quick fit.
    """

    def losses(ensemble: Ensemble) -> tuple[float, ...]:
        return table.plan.objective.losses(table.report(blend(ensemble)["validation"]))

    found = candidates.saved_by(experiment.trials)
    with tempfile.TemporaryDirectory() as temporary:
        _add_quick_fits(found, table, Path(temporary), spare)
        if not found:
            raise TrialyardError("no model gives finite predictions for this table")
        models: dict[str, Ensemble] = {}  # each family's best, the best first
        for single in sorted(([(one, 1.0)] for one in found), key=losses):
            models.setdefault(single[0][0].family, single)
        winner = next(iter(models))
        if ensembles := ensembles_of(table, [single[0][0] for single in models.values()]):
            models[AVERAGE] = min(ensembles, key=losses)
            # An ensemble wins a tie of the score, since it depends less on the luck of the folds.
            winner = min(AVERAGE, winner, key=lambda name: losses(models[name])[0])
        origin = None
        if winner != AVERAGE and (trial := models[winner][0][0].trial):
            origin = Origin(
                experiment=experiment.id, id=trial.id, number=trial.number, score=trial.score
            )
        write_bundle(folder, table, models[winner], origin)
    return _comparison(table, models, winner)


def _add_quick_fits(
    found: list[Candidate], table: PreparedTable, folder: Path, seconds: float
) -> None:
    """Train each missing family here. A fit that outlasts `seconds` ends, if there is a model."""
    missing = [name for name in FAMILIES if name not in {one.family for one in found}]
    end = time.monotonic() + seconds
    for place, name in enumerate(missing):
        point = next(one for one in starting_points(table.plan) if one["model"]["_name"] == name)
        share = (end - time.monotonic()) / (len(missing) - place)
        folds = cross_validate(family_of(point["model"]), table, share)
        with threadpool_limits(1):
            for _ in range(table.plan.folds):
                if found and time.monotonic() > end:
                    return
                fitted = next(folds)
            if np.isfinite(fitted.outputs).all():
                found.append(candidates.save(folder / name, table, point, fitted))


def _comparison(table: PreparedTable, models: dict[str, Ensemble], winner: str) -> list[str]:
    plan = table.plan
    guess = {split: scores[plan.metric] for split, scores in plan.constant.items()}
    rows = [[f"Model, by {plan.metric}", *guess, ""]]
    rows.append(["constant guess", *map(_shown, guess.values()), ""])
    for name in [*FAMILIES, AVERAGE]:
        if ensemble := models.get(name):
            scores = [_shown(table.score(some, split)) for split, some in blend(ensemble).items()]
            mix = ", ".join(f"{weight:.0%} {one.family}" for one, weight in ensemble)
            trial = ensemble[0][0].trial
            alone = f"trial {trial.number}" if trial else "a quick fit, as no trial finished"
            source = mix if name == AVERAGE else alone
            rows.append([name, *scores, source + "  <- exported" * (name == winner)])
        elif name != AVERAGE:
            rows.append([name, *("-" for _ in guess), "needs a larger budget"])
    width = len(rows[0][0])
    lines = [
        f"{name:<{width}}{''.join(f'{score:>12}' for score in scores)}  {note}".rstrip()
        for name, *scores, note in rows
    ]
    best = table.score(blend(models[winner])["validation"])
    if plan.objective.losses(best) >= plan.objective.losses(guess["validation"]):
        lines.append("Warning: no model beats the constant guess.")
    return lines


def _shown(score: float) -> str:
    if np.isnan(score):
        return "-"
    return f"{score:.4f}" if 0.01 <= abs(score) < 1000 else f"{score:.6g}"

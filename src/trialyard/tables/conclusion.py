"""`conclude`: after a table's search, compare the families and export the best on validation."""

import tempfile
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from trialyard import metrics
from trialyard.bundles.manifest import Origin
from trialyard.errors import TrialyardError
from trialyard.results.experiment import Experiment
from trialyard.tables import contenders
from trialyard.tables.contenders import Contender, blend
from trialyard.tables.families import FAMILIES, family_of
from trialyard.tables.stand_ins import stand_ins
from trialyard.tables.work import Work

Team = list[tuple[Contender, float]]  # each with its weight

LEAST_WEIGHT = 0.05  # a smaller share is not worth its time in every prediction


def conclude(work_folder: Path, spare: float, experiment: Experiment, folder: Path) -> list[str]:
    """Write the best bundle to `folder`, and return the lines that compare it with its rivals.

    Families that have no finished trial share `spare` seconds for a quick fit.
    """
    work, found = Work(work_folder), _kept(experiment)
    with tempfile.TemporaryDirectory() as temporary:
        found += stand_ins(work, {one.family for one in found}, Path(temporary), spare)
        if not found:
            raise TrialyardError("no model gives finite predictions for this table")
        return _export_best(work, _leaders(work, found), experiment, folder)


def _export_best(
    work: Work, leaders: list[Contender], experiment: Experiment, folder: Path
) -> list[str]:
    def standing(team: Team) -> tuple[float, float]:
        return work.standing(blend(team)["validation"])

    teams: dict[str, Team] = {one.family: [(one, 1.0)] for one in leaders}
    if averages := _averages(work, leaders):
        teams["average"] = min(averages, key=standing)
    # On a tie of the score the average wins, since it depends less on the luck of the folds.
    winner = min(teams, key=lambda n: (standing(teams[n])[0], n != "average", standing(teams[n])))
    origin = None
    if winner != "average" and leaders[0].number is not None:
        [trial] = [one for one in experiment.trials if one.number == leaders[0].number]
        origin = Origin(
            experiment=experiment.id, id=trial.id, number=trial.number, score=trial.score
        )
    contenders.write_bundle(folder, work, teams[winner], origin)
    return _comparison(work, teams, winner)


def _kept(experiment: Experiment) -> list[Contender]:
    found = []
    for trial in experiment.trials:
        if trial.succeeded and (outputs := contenders.read_outputs(trial.folder)):
            family = family_of(trial.parameters["model"]).name
            folder = trial.folder / contenders.FOLDER
            found.append(Contender(folder, family, trial.parameters, outputs, trial.number))
    return found


def _leaders(work: Work, found: list[Contender]) -> list[Contender]:
    """Each family's best, the best first."""
    leaders: dict[str, Contender] = {}
    for one in sorted(found, key=lambda one: work.standing(one.outputs["validation"])):
        leaders.setdefault(one.family, one)
    return list(leaders.values())


def _averages(work: Work, leaders: list[Contender]) -> list[Team]:
    """Few candidates, weighted by a smooth loss: the best of many would be the luckiest."""
    outputs = np.stack([one.outputs["validation"] for one in leaders], axis=-1)
    perfect = metrics.as_outputs(work.actual("validation"), outputs.shape[1])
    errors = (outputs - perfect[..., None]).reshape(-1, len(leaders))
    errors /= np.linalg.norm(errors, axis=0).min() or 1
    # Rescaled to sum to one, this is the mix with the least squared error.
    fitted, _ = nnls(np.vstack([errors, np.ones(len(leaders))]), np.r_[np.zeros(len(errors)), 1])
    fitted /= fitted.sum()
    places = np.arange(len(leaders))
    teams = []
    for weights in (fitted, (fitted + (places == 0)) / 2, (places < 2) / 2, (places < 3) / 3):
        weights = np.where(weights < LEAST_WEIGHT, 0, weights)
        pairs = zip(leaders, (weights / weights.sum()).tolist(), strict=True)
        teams.append([(one, weight) for one, weight in pairs if weight])
    return [team for team in teams if len(team) > 1]


def _comparison(work: Work, teams: dict[str, Team], winner: str) -> list[str]:
    plan = work.plan
    splits = list(plan.constant)
    rows = [[f"Model, by {plan.metric}", *splits, ""]]
    rows.append(["constant guess", *(_shown(plan.constant[s][plan.metric]) for s in splits), ""])
    for name in [*FAMILIES, "average"]:
        if team := teams.get(name):
            scores = [_shown(work.score(some, split)) for split, some in blend(team).items()]
            mix = ", ".join(f"{weight:.0%} {one.family}" for one, weight in team)
            number = team[0][0].number
            alone = "a quick fit, as no trial finished" if number is None else f"trial {number}"
            source = mix if name == "average" else alone
            rows.append([name, *scores, source + "  <- exported" * (name == winner)])
        elif name != "average":
            rows.append([name, *("-" for _ in splits), "needs a larger budget"])
    width = len(rows[0][0])
    lines = [
        f"{name:<{width}}{''.join(f'{score:>12}' for score in scores)}  {note}".rstrip()
        for name, *scores, note in rows
    ]
    best, guess = work.score(blend(teams[winner])["validation"]), plan.constant["validation"]
    if (best - guess[plan.metric]) * (1 if plan.direction == "maximize" else -1) <= 0:
        lines.append("Warning: no model beats the constant guess.")
    return lines


def _shown(score: float) -> str:
    if np.isnan(score):
        return "-"
    return f"{score:.4f}" if 0.01 <= abs(score) < 1000 else f"{score:.6g}"

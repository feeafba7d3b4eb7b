"""The numbers behind each chart. `assets/charts.js` draws them."""

import math
from typing import Any, TypeVar

from trialyard.core.distributions import Numeric
from trialyard.core.objective import Direction
from trialyard.core.space import distributions_of
from trialyard.report.axes import Axis, axis_of, is_measurable, spans_magnitudes
from trialyard.report.importance import Importance
from trialyard.results.experiment import Experiment
from trialyard.results.formats import spread
from trialyard.results.records import TrialRecord, dotted_names, leaves

# More would make the page slow, and no clearer.
MOST_DOTS = 2000  # of each kind
MOST_LINES = 300
MOST_POINTS_IN_A_LINE = 200
MOST_AXES = 10
PAUSE_SECONDS = 60
Item = TypeVar("Item")


def thinned(items: list[Item], most: int) -> list[Item]:
    """Evenly spaced, with the first and the last."""
    if len(items) <= most:
        return items
    return [items[round(index * (len(items) - 1) / (most - 1))] for index in range(most)]


def needs_log_scale(experiment: Experiment) -> bool:
    """It spreads the low scores and squeezes the high ones, so it suits only a loss."""
    scores = [trial.score for trial in experiment.trials if trial.score is not None]
    return experiment.objective.direction is Direction.MINIMIZE and spans_magnitudes(scores)


def search_clock(experiment: Experiment) -> dict[str, float]:
    """For each trial, the seconds of search until it ended. Time spent stopped does not count."""
    ends = sorted((t.ended, t.seconds or 0, t.id) for t in experiment.trials if t.ended is not None)
    earliest_start, next_starts = math.inf, []
    for end, seconds, _ in reversed(ends):
        next_starts.append(earliest_start := min(earliest_start, end - seconds))
    clock, elapsed, before = {}, 0.0, experiment.started or earliest_start
    for (end, _, id_), next_start in zip(ends, reversed(next_starts), strict=True):
        idle = next_start - before
        elapsed += max(0, end - before - (idle if idle > PAUSE_SECONDS else 0))
        clock[id_], before = elapsed, end
    return clock


def progress_chart(experiment: Experiment, clock: dict[str, float]) -> dict[str, Any] | None:
    scored = [trial for trial in experiment.trials if trial.score is not None]
    if not scored:
        return None
    longest = max(clock.values(), default=0)
    size, unit = (3600, "hours") if longest > 10800 else (60, "minutes")
    size, unit = (1, "seconds") if longest < 180 else (size, unit)
    is_timed = all(trial.id in clock for trial in scored)
    points: dict[str, list[Any]] = {"finished": [], "unfinished": [], "best": []}
    best, objective = None, experiment.objective
    for trial in sorted(scored, key=lambda trial: clock[trial.id] if is_timed else 0):
        x = round(clock[trial.id] / size, 4) if is_timed else trial.number
        points["finished" if objective.admits(trial) else "unfinished"].append(
            (x, trial.score, trial.number)
        )
        if objective.admits(trial):
            standing = objective.standing(trial)
            if not best or standing < best:
                best = standing
                points["best"].append((x, trial.score, trial.number))
    dots = {kind: thinned(points[kind], MOST_DOTS) for kind in ("finished", "unfinished")}
    return {
        **points,
        **dots,
        "shown": sum(map(len, dots.values())),
        "of": len(scored),
        "end": x,
        "others": "unfinished" + ", or breaks a limit" * bool(objective.requirements),
        "unit": f"{unit} of search" if is_timed else "trial",
        "log": needs_log_scale(experiment),
    }


def front_chart(experiment: Experiment) -> dict[str, Any] | None:
    """The score against the next metric that the objective names."""
    objective = experiment.objective
    if len(objective.metrics) < 2:
        return None
    score, other = objective.metrics[:2]
    front = {trial.id for trial in experiment.front()}
    points: dict[str, list[Any]] = {"front": [], "finished": [], "beyond": []}
    for trial in experiment.trials:
        if trial.succeeded and is_measurable(x := trial.metrics.get(other)):
            kind = "finished" if objective.admits(trial) else "beyond"
            points["front" if trial.id in front else kind].append((x, trial.score, trial.number))
    if not (every := [x for some in points.values() for x, *_ in some]):
        return None
    limits = [limit.bound for limit in objective.requirements if limit.metric == other]
    return {kind: thinned(sorted(some), MOST_DOTS) for kind, some in points.items()} | {
        "x": other,
        "y": score,
        "log": spans_magnitudes(every + limits),
        "limits": limits,
        "isLine": len(objective.goals) == 2,
    }


def curves_chart(
    ranked: list[TrialRecord], best: TrialRecord | None, is_log: bool
) -> dict[str, Any] | None:
    having = [trial for trial in ranked if any(map(math.isfinite, trial.curve))]
    if not having:
        return None
    lines: dict[str, list[Any]] = {"finished": [], "unfinished": [], "best": []}
    scores = []
    for trial in thinned(having, MOST_LINES):
        kind = "unfinished" if not trial.succeeded else "best" if trial is best else "finished"
        points = thinned(list(enumerate(trial.curve, 1)), MOST_POINTS_IN_A_LINE)
        lines[kind].append([(step, score, trial.number) for step, score in points])
        scores += [score for _, score in points if math.isfinite(score)]
    shown = min(len(having), MOST_LINES)
    return {
        **lines,
        "log": is_log and min(scores, default=0) > 0,
        "shown": shown,
        "of": len(having),
    }


def parameter_axes(space: dict[str, Any], trials: list[TrialRecord]) -> list[Axis]:
    """An axis for each parameter that varied."""
    found = (distributions_of(space, trial.parameters) for trial in thinned(trials, MOST_LINES))
    names = dotted_names({keys for trial in trials for keys in leaves(trial.parameters)})
    ranges = ((names.get(keys), one) for some in found for keys, one in some)
    logs = {name: one.log for name, one in ranges if isinstance(one, Numeric)}
    columns = spread([trial.parameters for trial in trials])
    axes = (axis_of(name, values, logs.get(name)) for name, values in columns.items())
    return [axis for axis in axes if len(set(axis.positions)) > 1]


def parallel_chart(
    trials: list[TrialRecord], axes: list[Axis], importance: Importance | None, is_log: bool
) -> dict[str, Any] | None:
    """`trials` are ranked. The parameters that matter most stand next to the score."""
    if not axes:
        return None
    shares = importance.shares if importance else {}
    shown = sorted(axes, key=lambda axis: shares.get(axis.name, 0))[-MOST_AXES:]
    shown.append(axis_of("score", [trial.score for trial in trials], is_log))
    rows = thinned(list(range(len(trials))), MOST_LINES)
    return {
        "axes": [{"name": axis.name, "ticks": axis.ticks} for axis in shown],
        "lines": [[round(axis.positions[row], 4) for axis in shown] for row in rows],
        "numbers": [trials[row].number for row in rows],
        "shown": len(rows),
        "of": len(trials),
    }

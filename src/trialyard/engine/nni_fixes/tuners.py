"""Repairs of single built-in tuners and assessors."""

import os
from types import ModuleType
from typing import Any

from trialyard.core.objective import is_diverged, score_of
from trialyard.engine.nni_fixes.tools import Function, wrap


def restart_grid(grid: ModuleType) -> None:
    """After a change of space GridSearch keeps its old position, and so skips points or dies."""

    @wrap(grid.GridSearchTuner)
    def update_search_space(original: Function, self: Any, space: Any) -> None:
        self.vector = None  # its history keeps it from repeating points
        original(self, space)


def end_at_a_bound(grid: ModuleType) -> None:
    """Where a bound of a `quniform` rounds to another value than all its neighbours, GridSearch
    halves the interval beside it for ever. TPE and Random fall back on GridSearch."""
    margin = 1e-12

    @wrap(grid)
    def _less(original: Function, x: float, y: float, spec: Any) -> Any:
        if spec.q is not None and not spec.normal_distributed:
            x, y = max(x, margin), min(y, 1 - margin)
        return original(x, y, spec)


def restart_batch(batch: ModuleType) -> None:
    """Batch counts refused requests too, and so skips the first points added to its list. The
    dispatcher keeps it from repeating the old ones."""

    @wrap(batch.BatchTuner)
    def update_search_space(original: Function, self: Any, space: Any) -> None:
        self._count = -1
        original(self, space)


def forget_old_space(tpe: ModuleType) -> None:
    """TPE remembers a choice by its position, which means another option once the space changes.
    The dispatcher tells it the results again."""

    @wrap(tpe.TpeTuner)
    def update_search_space(original: Function, self: Any, space: Any) -> None:
        self._history.clear()
        self._running_params.clear()
        original(self, space)


def import_past_a_zero(tpe: ModuleType) -> None:
    """TPE issues 0 for a `qlognormal`, and dies of its logarithm when that result is imported."""

    @wrap(tpe)
    def format_parameters(original: Function, point: Any, space: Any) -> Any:
        try:
            return original(point, space)
        except ValueError:
            return {}  # so nothing is learnt from it


def refill_population(evolution: ModuleType) -> None:
    """Evolution dies when its whole population is running."""

    @wrap(evolution.EvolutionTuner)
    def generate_parameters(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.population:
            self._random_generate_individual()
        return original(self, *args, **kwargs)


def resume_from_whole_generation(pbt: ModuleType) -> None:
    """PBT dies on resume if its last generations lack the score of a failed trial."""

    @wrap(pbt.PBTTuner)
    def import_data(original: Function, self: Any, data: list[dict[str, Any]]) -> Any:
        generations: dict[int, dict[str, Any]] = {}
        for result in data:
            member, number = os.path.split(result["parameter"].get("save_checkpoint_dir", ""))
            if number.isdigit():
                generations.setdefault(int(number), {})[member] = result
        whole = [n for n, members in generations.items() if len(members) == self.population_size]
        return original(self, list(generations[max(whole)].values())) if whole else None


def keep_curves_apart(curvefitting: ModuleType) -> None:
    """Curvefitting credits a finished trial with the curve that it saw last, whoever's it was, and
    dies on a diverged or complete one."""
    results = curvefitting.AssessResult

    @wrap(curvefitting.CurvefittingAssessor)
    def assess_trial(original: Function, self: Any, trial_job_id: str, history: list[Any]) -> Any:
        vars(self).setdefault("_latest", {})[trial_job_id] = score_of(history[-1])
        if any(map(is_diverged, history)):
            return results.Bad if is_diverged(history[-1]) else results.Good
        if len(history) >= self.target_pos:
            return results.Good  # nothing is left to predict
        return original(self, trial_job_id, history) or results.Good

    @wrap(curvefitting.CurvefittingAssessor)
    def trial_end(original: Function, self: Any, trial_job_id: str, success: bool) -> None:
        latest = vars(self).get("_latest", {}).pop(trial_job_id, None)
        self.trial_history = [latest]
        original(self, trial_job_id, success and latest is not None)

"""Repairs of Grid, Batch, TPE, Evolution, PBT, Curvefitting, Hyperband and BOHB.

The advisors, Hyperband and BOHB, talk to the manager without the dispatcher.
"""

import os
import sys
from types import ModuleType
from typing import Any

import nni
import numpy as np

from trialyard.core.objective import Objective, is_diverged, score_of
from trialyard.core.space import as_in_space, contains
from trialyard.engine.nni_fixes.hook import Function, replace, wrap


def restart_grid(grid: ModuleType) -> None:
    """Restart the grid when the space changes.

    After a change of space GridSearch keeps its old position, and so skips points or dies.
    """

    @wrap(grid.GridSearchTuner)
    def update_search_space(original: Function, self: Any, space: Any) -> None:
        self.vector = None  # its history keeps it from repeating points
        original(self, space)


def end_at_a_bound(grid: ModuleType) -> None:
    """Make the grid of a `quniform` finite.

    Where a bound of a `quniform` rounds to another value than all its neighbours, GridSearch halves
    the interval beside it for ever. TPE and Random fall back on GridSearch.
    """
    margin = 1e-12

    @wrap(grid)
    def _less(original: Function, x: float, y: float, spec: Any) -> Any:
        if spec.q is not None and not spec.normal_distributed:
            x, y = max(x, margin), min(y, 1 - margin)
        return original(x, y, spec)


def restart_batch(batch: ModuleType) -> None:
    """Restart the batch when the space changes.

    Batch counts refused requests too, and so skips the first points added to its list. The
    dispatcher keeps it from repeating the old ones.
    """

    @wrap(batch.BatchTuner)
    def update_search_space(original: Function, self: Any, space: Any) -> None:
        self._count = -1
        original(self, space)


def forget_old_space(tpe: ModuleType) -> None:
    """Clear TPE's history when the space changes.

    TPE remembers a choice by its position, which means another option once the space changes. The
    dispatcher tells it the results again.
    """

    @wrap(tpe.TpeTuner)
    def update_search_space(original: Function, self: Any, space: Any) -> None:
        self._history.clear()
        self._running_params.clear()
        original(self, space)


def import_past_a_zero(tpe: ModuleType) -> None:
    """Let TPE import a result of 0 on a log scale.

    TPE issues 0 for a `qlognormal`, and dies of its logarithm when that result is imported.
    """

    @wrap(tpe)
    def format_parameters(original: Function, point: Any, space: Any) -> Any:
        try:
            return original(point, space)
        except ValueError:
            return {}  # so nothing is learnt from it


def refill_population(evolution: ModuleType) -> None:
    """Add an individual when the whole population is running, where Evolution dies."""

    @wrap(evolution.EvolutionTuner)
    def generate_parameters(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.population:
            self._random_generate_individual()
        return original(self, *args, **kwargs)


def resume_from_whole_generation(pbt: ModuleType) -> None:
    """Resume PBT from its last complete generation.

    PBT dies on resume if its last generations lack the score of a failed trial.
    """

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
    """Make Curvefitting keep each trial's curve apart.

    Curvefitting credits a finished trial with the curve that it saw last, whoever's it was, and
    dies on a diverged or complete one.
    """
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


def _advisor(module: ModuleType) -> Any:
    return getattr(module, "Hyperband", None) or module.BOHB


def _objective(owner: Any) -> Objective:
    return Objective.to(owner.optimize_mode.value)


def rank_every_trial(module: ModuleType) -> None:
    """Make Hyperband and BOHB rank failed and diverged trials last.

    Both die when a round has fewer scores than it must promote, or on a trial added in the web UI,
    and may promote a diverged trial.
    """

    @wrap(module.Bracket)
    def inform_trial_end(original: Function, self: Any, i: int) -> Any:
        if self.num_finished_configs[i] + 1 >= self.num_configs_to_run[i]:
            worst = _objective(self).worst
            for parameter_id in self.hyper_configs[i]:
                self.configs_perf[i].setdefault(parameter_id, [sys.maxsize, worst])
        return original(self, i)

    @wrap(_advisor(module))
    def handle_report_metric_data(original: Function, self: Any, data: dict[str, Any]) -> None:
        metric = _objective(self).worst_if_diverged(nni.load(data["value"]))
        if data["parameter_id"] is not None and score_of(metric) is not None:
            original(self, {**data, "value": nni.dump(metric)})

    @wrap(_advisor(module))
    def handle_trial_end(original: Function, self: Any, data: dict[str, Any]) -> None:
        if nni.load(data["hyper_params"])["parameter_id"] is not None:
            original(self, data)


def continue_ids(module: ModuleType) -> None:
    """Make Hyperband and BOHB go on counting their ids after a resume.

    After a resume both issue their old ids again, and take a resumed trial for a new one.
    """

    @replace(_advisor(module))
    def handle_add_customized_trial(self: Any, data: list[dict[str, Any]]) -> None:
        earlier = {t["parameter_id"]: t["parameters"] for t in data if t["parameter_id"]}
        self.recovered_trial_params.update(earlier)
        serials = [int(parameter_id.rpartition("_")[2]) for parameter_id in earlier]
        module._next_parameter_id = max(serials, default=-1) + 1  # type: ignore[attr-defined]
        if hasattr(self, "generate_new_bracket"):  # BOHB has drawn a bracket already
            self.generate_new_bracket()


def send_plain_parameters(module: ModuleType) -> None:
    """Make Hyperband and BOHB send values of the space's own types.

    Both send 64.0 for a whole step, and BOHB sends numpy scalars that the web UI cannot show.
    """

    @wrap(_advisor(module))
    def handle_update_search_space(original: Function, self: Any, data: Any) -> None:
        self.nni_space = data
        original(self, data)

    @wrap(_advisor(module))
    def _get_one_trial_job(original: Function, self: Any) -> Any:
        if job := original(self):
            plain = {
                name: value.item() if isinstance(value, np.generic) else value
                for name, value in job["parameters"].items()
            }
            job["parameters"] = as_in_space(self.nni_space, plain)
        return job


def finish_bohb_brackets(bohb: ModuleType) -> None:
    """Make BOHB finish a bracket before it starts the next.

    BOHB starts a bracket after every trial of a last round, throwing away the brackets of trials
    that still run. It also dies on stored results and on a changed space.
    """

    @replace(bohb.BOHB)
    def _handle_trial_end(self: Any, parameter_id: str) -> None:
        size, round_ = map(int, parameter_id.split("_")[:2])
        bracket = self.brackets[size]
        if promoted := bracket.inform_trial_end(round_):
            self.generated_hyper_configs += promoted
        elif bracket.num_finished_configs[round_] == bracket.num_configs_to_run[round_]:
            self.curr_s -= 1
            self.generate_new_bracket()
        self._send_new_trial()

    @replace(bohb.BOHB)
    def handle_import_data(self: Any, data: list[dict[str, Any]]) -> None:
        for result in data:
            point, value = dict(result["parameter"]), result["value"]
            metric = nni.load(value) if isinstance(value, str) else value
            utility = _objective(self).utility(metric)
            budget = point.pop("TRIAL_BUDGET", self.max_budget)
            if utility is not None and contains(self.nni_space, point):
                self.cg.new_result(-utility, budget, point)

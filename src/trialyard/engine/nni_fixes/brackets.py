"""Repairs of Hyperband and BOHB, which talk to the manager without the dispatcher."""

import sys
from types import ModuleType
from typing import Any

import nni
import numpy as np

from trialyard.core.objective import Objective, score_of
from trialyard.core.space import as_in_space, contains
from trialyard.engine.nni_fixes.tools import Function, replace, wrap


def _advisor(module: ModuleType) -> Any:
    return getattr(module, "Hyperband", None) or module.BOHB


def _objective(owner: Any) -> Objective:
    return Objective.to(owner.optimize_mode.value)


def rank_every_trial(module: ModuleType) -> None:
    """Both die when a round has fewer scores than it must promote, or on a trial added in the web
    UI, and may promote a diverged trial."""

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
    """After a resume both issue their old ids again, and take a resumed trial for a new one."""

    @replace(_advisor(module))
    def handle_add_customized_trial(self: Any, data: list[dict[str, Any]]) -> None:
        earlier = {t["parameter_id"]: t["parameters"] for t in data if t["parameter_id"]}
        self.recovered_trial_params.update(earlier)
        serials = [int(parameter_id.rpartition("_")[2]) for parameter_id in earlier]
        module._next_parameter_id = max(serials, default=-1) + 1  # type: ignore[attr-defined]
        if hasattr(self, "generate_new_bracket"):  # BOHB has drawn a bracket already
            self.generate_new_bracket()


def send_plain_parameters(module: ModuleType) -> None:
    """Both send 64.0 for a whole step, and BOHB sends numpy scalars that the web UI cannot show."""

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
    """BOHB starts a bracket after every trial of a last round, throwing away the brackets of trials
    that still run. It also dies on stored results and on a changed space."""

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

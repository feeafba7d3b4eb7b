"""Replaces NNI's dispatcher, which stands between the manager and the tuner and assessor.

NNI's hands NaN to both, keeps a stopped trial's score from the tuner, and on resume restarts its
ids, repeats points, forgets the assessor's history and imports points that have left the space.
Ours also answers the manager's questions about slots, where the tuner and the assessor are ours.
"""

import enum
import json
import logging
import os
from collections import Counter
from types import ModuleType
from typing import Any

import nni
from nni.assessor import AssessResult
from nni.runtime import msg_dispatcher
from nni.runtime.tuner_command_channel import CommandType

from trialyard.core.objective import DIRECTION_VARIABLE, Objective, is_diverged, score_of
from trialyard.core.space import as_in_space, contains, point_key
from trialyard.core.status import Status
from trialyard.search.history import MultiFidelityTuner, Outcome, Progress, TrialObserver

_logger = logging.getLogger("nni.dispatcher")

# Tuners that go through the same points again when they restart.
_REPLAYING = ("TpeTuner", "RandomTuner", "GridSearchTuner", "BatchTuner")
# Tuners that must be told all results again when their space changes.
_RELEARNING = ("TpeTuner", "GPTuner", "HyperoptTuner", "MetisTuner", "DNGOTuner")


class Scheduling(enum.Enum):
    """The two commands of a scheduler, which NNI's `CommandType` lacks."""

    Decide = "DE"
    Decision = "DN"


def _objective(algorithm: Any) -> Objective | None:
    mode = getattr(algorithm, "optimize_mode", getattr(algorithm, "_optimize_mode", None))
    return Objective.if_stated(mode)


class Dispatcher(msg_dispatcher.MsgDispatcher):
    """Passes the manager's commands on to a tuner and an assessor, and their answers back."""

    def __init__(self, command_channel_url: str, tuner: Any, assessor: Any = None) -> None:
        super().__init__(command_channel_url, tuner, assessor)
        lineage = (c for c in type(tuner).__mro__ if c.__module__.startswith("nni.algorithms."))
        self._builtin = next((c.__name__ for c in lineage), None)  # or the one that it extends
        self._takes_any_metric = type(tuner).__name__ != self._builtin
        configured = Objective.if_stated(os.environ.get(DIRECTION_VARIABLE))
        self._objective = _objective(tuner) or configured or _objective(assessor)
        self._multi_fidelity = tuner if isinstance(tuner, MultiFidelityTuner) else None
        self._schedules = bool(self._multi_fidelity and self._multi_fidelity.take_over(assessor))
        self.assessor: Any = None if self._schedules else assessor  # the tuner then does its work
        if self._schedules:
            self._channel._receive = self._receive
        self._observer = self.assessor if isinstance(self.assessor, TrialObserver) else None
        self._keys: dict[str, Any] = {}  # by which the tuner knows each trial that has reported
        self._space: Any = None
        self._next_id = 0
        self._issued: dict[Any, Any] = {}  # id -> parameters, of trials that the tuner awaits
        self._inherited: dict[Any, Any] = {}  # the same, of running trials that it doesn't know
        self._finals: dict[str, Any] = {}  # by trial, since queued ones have no parameter id
        self._scored: set[Any] = set()
        self._curves: dict[str, dict[int, Any]] = {}
        # Each curve's usable values and last step, so that a report costs no pass over it.
        self._histories: dict[str, tuple[list[Any], int]] = {}
        self._stopped: set[str] = set()
        self._tried: Counter[str] = Counter()
        self._tried_before: Counter[str] = Counter()  # those that the tuner may offer again
        self._results: list[dict[str, Any]] = []

    def _receive(self) -> tuple[Any, Any]:
        """Return the next command and its content. NNI's channel would refuse a question."""
        if (command := self._channel._channel.receive()) is None:
            return None, None
        kinds = Scheduling if command["type"] == Scheduling.Decide.value else CommandType
        return kinds(command["type"]), command.get("content", "")

    def process_command(self, command: Any, data: Any) -> None:
        if command is Scheduling.Decide:
            self.handle_decide(data)
        else:
            super().process_command(command, data)

    def handle_initialize(self, data: Any) -> None:
        self._space = data
        _logger.info("Initial search space: %s", data)
        self.tuner.update_search_space(data)
        self.send(CommandType.Initialized, '{"schedules": true}' if self._schedules else "")

    def handle_decide(self, data: dict[str, Any]) -> None:
        """Ask the tuner who gets a slot. It knows trials by other keys than the manager."""
        assert self._multi_fidelity
        ids = {self._keys[id_]: id_ for id_ in [data["trial"], *data["paused"]] if id_ is not None}
        keys = {"trial": self._keys.get(data["trial"])}
        keys["paused"] = [self._keys[id_] for id_ in data["paused"]]
        run, stop = self._multi_fidelity.decide(data | keys)
        decision = {"run": ids.get(run, run), "stop": [ids[key] for key in stop]}
        self.send(Scheduling.Decision, json.dumps(decision))

    def handle_update_search_space(self, data: Any) -> None:
        self._space = data
        super().handle_update_search_space(data)
        self._tried_before = self._tried.copy()
        if self._builtin in _RELEARNING:
            self._inherited.update(self._issued)
            self._issued.clear()
            results, self._results = self._results, []
            self._import(results)

    def handle_request_trial_jobs(self, data: int) -> None:
        while data > 0:
            ids = list(range(self._next_id, self._next_id + data))
            self._next_id += data
            points = self.tuner.generate_multiple_parameters(
                ids, st_callback=self.send_trial_callback
            )
            for parameter_id, point in zip(ids, points, strict=False):
                if self._was_tried(point):
                    self.tuner.trial_end(parameter_id, False)
                else:
                    self.send_trial_callback(parameter_id, point)
                    data -= 1
            if len(points) < len(ids):
                self.send(CommandType.NoMoreTrialJobs, "")
                return

    def _key(self, point: Any) -> str:
        return point_key(as_in_space(self._space, point))

    def _was_tried(self, point: Any) -> bool:
        # Counted, because a Batch space may list one point several times on purpose.
        if self._tried_before and self._tried_before[key := self._key(point)] > 0:
            self._tried_before[key] -= 1
            return True
        return False

    def _note_tried(self, point: Any) -> None:
        if self._builtin in _REPLAYING:
            self._tried[self._key(point)] += 1

    def send_trial_callback(self, id_: Any, params: Any) -> None:
        self._issued[id_] = params
        self._note_tried(params)
        record = {
            "parameter_id": id_,
            "parameter_source": "algorithm",
            "parameters": as_in_space(self._space, params),
            "parameter_index": 0,
        }
        self.send(CommandType.NewTrialJob, nni.dump(record))

    def handle_report_metric_data(self, data: dict[str, Any]) -> None:
        trial_id, metric = data.get("trial_job_id", ""), nni.load(data["value"])
        if "asked" in data:
            self._take_point(data["parameter_id"], trial_id, data["asked"])
        if data["type"] == "PERIODICAL":
            if data.get("replaces_rest"):
                self._forget_lost_run(trial_id, data["sequence"])
            id_, is_late = data["parameter_id"], bool(data.get("is_late"))
            point = self._issued.get(id_, self._inherited.get(id_, data.get("parameters")))
            progress = Progress(data.get("progress"), is_late, data.get("seconds"))
            self._add_reports(trial_id, id_, point, [(data["sequence"], metric)], progress)
            is_losing = trial_id not in self._stopped and self._should_stop(trial_id)
            if is_losing and self._may_stop(data):
                self._stopped.add(trial_id)
                self.send(CommandType.KillTrialJob, nni.dump(trial_id))
        elif data["type"] == "FINAL" and trial_id not in self._finals:
            self._finals[trial_id] = metric
            if self._multi_fidelity and (id_ := data["parameter_id"]) in self._issued:
                outcome = Outcome(Status.RUNNING, final=metric, seconds=data.get("seconds"))
                self._multi_fidelity.observe_trial(id_, self._issued[id_], outcome)
            self._tell_score(data["parameter_id"], trial_id, metric)

    def _take_point(self, parameter_id: Any, trial_id: str, point: Any) -> None:
        """Put the values that an Optuna objective has asked for in place of the tuner's."""
        for points in (self._issued, self._inherited):
            if parameter_id in points:
                points[parameter_id] = point
        if self._multi_fidelity:
            self._multi_fidelity.observe_point(_key_for_tuner(parameter_id, trial_id), point)

    def _add_reports(
        self, trial_id: str, parameter_id: Any, point: Any, reports: list[Any], progress: Progress
    ) -> None:
        """Add pairs of a step and a metric to a curve, and show it to those who follow curves."""
        if self._observer:
            if trial_id not in self._curves:
                self._observer.observe_start(trial_id, self._space, point)
            self._observer.observe_progress(trial_id, progress.share, progress.is_late)
        for step, metric in reports:
            self._add_point(trial_id, step, metric)
        if self._multi_fidelity:
            key = self._keys[trial_id] = _key_for_tuner(parameter_id, trial_id)
            self._multi_fidelity.observe_curve(key, point, self._histories[trial_id][0], progress)

    def _may_stop(self, report: dict[str, Any]) -> bool:
        """Return whether a report allows a stop. A trial that a user has queued runs to its end."""
        id_, tuner = report["parameter_id"], self._multi_fidelity
        if id_ is None or report.get("is_late") or report.get("progress") == 1:
            return False
        return not tuner or tuner.may_stop_early(id_)

    def _add_point(self, trial_id: str, step: int, metric: Any) -> None:
        curve = self._curves.setdefault(trial_id, {})
        curve[step] = metric
        history, last = self._histories.get(trial_id, (None, step))
        if history is not None and step > last:
            added = [metric]
        else:
            history, added, step = [], self._curve(trial_id), max(curve)
        history += (value for value in map(self._usable, added) if value is not None)
        self._histories[trial_id] = history, step

    def _forget_lost_run(self, trial_id: str, first: int) -> None:
        self._histories.pop(trial_id, None)
        curve = self._curves.get(trial_id, {})
        self._curves[trial_id] = {step: metric for step, metric in curve.items() if step < first}
        if type(self.assessor).__module__.startswith("nni.algorithms."):
            self.assessor.trial_end(trial_id, False)  # or it would read only the history's new end

    def handle_trial_end(self, data: dict[str, Any]) -> None:
        record = nni.load(data["hyper_params"])
        parameter_id, trial_id = record["parameter_id"], data["trial_job_id"]
        status, curve = Status(data["event"]), self._curve(trial_id)
        self._observe(record, trial_id, status, self._finals.get(trial_id))
        if status is Status.EARLY_STOPPED and curve and trial_id not in self._finals:
            self._tell_score(parameter_id, trial_id, curve[-1])
        self._end_assessment(trial_id, status, self._finals.pop(trial_id, None))
        if parameter_id in self._issued:
            # Tuners such as NNI's own take a failure to mean that no score came.
            success = parameter_id in self._scored or (
                status is Status.SUCCEEDED and not self._builtin
            )
            self.tuner.trial_end(parameter_id, success)
        self._issued.pop(parameter_id, None)
        self._inherited.pop(parameter_id, None)
        self._scored.discard(parameter_id)

    def _curve(self, trial_id: str) -> list[Any]:
        return [metric for _, metric in sorted(self._curves.get(trial_id, {}).items())]

    def _observe(self, record: Any, trial_id: str, status: Status, final: Any) -> None:
        if record.get("asked"):
            self._take_point(record["parameter_id"], trial_id, record["parameters"])
            if status is Status.EARLY_STOPPED and trial_id not in self._curves:
                status = Status.FAILED  # the objective has refused its point
        if self._multi_fidelity:
            key = _key_for_tuner(record["parameter_id"], trial_id)
            outcome = Outcome(status, final=final)
            self._multi_fidelity.observe_trial(key, record.get("parameters"), outcome)

    def _usable(self, metric: Any) -> Any:
        """Return the metric as an algorithm may see it, or None."""
        if is_diverged(metric):
            return self._objective.worst_if_diverged(metric) if self._objective else None
        return metric if self._takes_any_metric or score_of(metric) is not None else None

    def _tell_score(self, parameter_id: Any, trial_id: str, metric: Any) -> None:
        if parameter_id in self._inherited:
            point = self._inherited[parameter_id]
            if self._multi_fidelity:
                outcome = Outcome(Status.RUNNING, final=metric)
                self._multi_fidelity.observe_trial(parameter_id, point, outcome)
            self._import([{"parameter": point, "value": metric}])
        elif parameter_id in self._issued and (value := self._usable(metric)) is not None:
            point = self._issued[parameter_id]
            self._scored.add(parameter_id)
            self._remember([{"parameter": point, "value": value}])
            self.tuner.receive_trial_result(
                parameter_id, point, value, customized=False, trial_job_id=trial_id
            )

    def _remember(self, results: list[dict[str, Any]]) -> None:
        if self._builtin in _RELEARNING:
            self._results += results

    def _should_stop(self, trial_id: str) -> bool:
        if self.assessor is None:
            return False
        history = list(self._histories[trial_id][0])
        verdict = self.assessor.assess_trial(trial_id, history) if history else True
        if not isinstance(verdict, bool | AssessResult):
            raise TypeError(f"assess_trial must return an AssessResult, not {verdict!r}")
        return verdict in (False, AssessResult.Bad)

    def _end_assessment(self, trial_id: str, status: Status, final: Any) -> None:
        self._stopped.discard(trial_id)
        self._keys.pop(trial_id, None)
        self._histories.pop(trial_id, None)
        curve = self._curves.pop(trial_id, None)
        if curve and self.assessor is not None:
            # A diverged curve is no yardstick for the others.
            is_sound = not any(map(is_diverged, [final, *curve.values()]))
            if self._observer:
                self._observer.observe_result(trial_id, final)
            self.assessor.trial_end(trial_id, status is Status.SUCCEEDED and is_sound)

    def handle_import_data(self, data: list[Any]) -> None:
        results = [entry for entry in data if isinstance(entry, dict) and "value" in entry]
        self._import([{**entry, "value": _decoded(entry["value"])} for entry in results])

    def _import(self, results: list[dict[str, Any]]) -> None:
        self._remember(results)
        usable = [{**entry, "value": self._usable(entry["value"])} for entry in results]
        usable = [entry for entry in usable if entry["value"] is not None]
        if self._builtin == "BatchTuner":
            self._tried_before |= Counter({self._key(entry.get("parameter")) for entry in usable})
            return
        if self._builtin:
            usable = [entry for entry in usable if contains(self._space, entry.get("parameter"))]
        if len(usable) < len(results):
            skipped = len(results) - len(usable)
            _logger.warning("Skipped %d results outside the space or without a score", skipped)
        if usable:
            self.tuner.import_data(usable)

    def handle_add_customized_trial(self, data: list[dict[str, Any]]) -> None:
        """Learn every trial so far, which the manager sends on resume."""
        for trial in data:
            parameter_id, trial_id = trial["parameter_id"], trial.get("trial_job_id", "")
            if isinstance(parameter_id, int):
                self._next_id = max(self._next_id, parameter_id + 1)
            self._note_tried(trial["parameters"])
            status, final = (
                Status(trial.get("event") or Status.RUNNING),
                _decoded(trial.get("final")),
            )
            if reports := [(step, _decoded(text)) for step, text in trial.get("curve") or ()]:
                progress = Progress(trial.get("progress"), is_late=True)
                self._add_reports(trial_id, parameter_id, trial["parameters"], reports, progress)
            self._observe(trial, trial_id, status, final)
            if status is not Status.RUNNING and trial.get("curve"):
                self._should_stop(trial_id)
                self._end_assessment(trial_id, status, final)
            if status is Status.RUNNING and parameter_id is not None:
                self._inherited[parameter_id] = trial["parameters"]
        self._tried_before = self._tried.copy()


def _key_for_tuner(parameter_id: Any, trial_id: str) -> Any:
    """Return a trial's parameter id, or its own id if a user has queued it and it has none."""
    return trial_id if parameter_id is None else parameter_id


def _decoded(value: Any) -> Any:
    try:
        return nni.load(value) if isinstance(value, str) else value
    except Exception:  # stock NNI stored whatever a trial sent
        return None


def install(module: ModuleType) -> None:
    """Put our dispatcher in the place of NNI's."""
    module.MsgDispatcher = Dispatcher  # type: ignore[attr-defined]

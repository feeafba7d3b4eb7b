"""Repairs of the two engines, which train models as the manager's trials or in this process."""

import dataclasses
import math
import os
import sys
import threading
import time
from types import ModuleType
from typing import Any

from trialyard.core.errors import TrialyardError
from trialyard.core.status import SearchStatus, Status
from trialyard.engine.nni_fixes.hook import Function, replace, wrap

_RECHECK_SECONDS = 0.5  # only for what the manager sends no word of, such as its own death

_FAILURES_ALLOWED = 10  # as in the manager

_VARIABLE = "TRIALYARD_IMPORT_PATH"  # not PYTHONPATH, before which the working directory would come


def unwrap_engine(engine: Any) -> Any:
    """Return the engine behind any middleware."""
    while getattr(engine, "_engine", None) is not None:
        engine = engine._engine
    return engine


def wait_for_event(engine: Any) -> None:
    """Sleep until the manager sends a command, or for a short while."""
    wakeup = getattr(unwrap_engine(engine), "_wakeup", None)
    if wakeup is None:
        time.sleep(0.01)
    elif wakeup.wait(_RECHECK_SECONDS):
        wakeup.clear()


def manager_get(experiment: Any, api: str) -> Any:
    """Return the manager's answer to a GET request."""
    from nni.experiment import rest

    try:
        return rest.get(experiment.port, api, experiment.url_prefix)
    except OSError as error:
        raise TrialyardError(
            f"NNI's manager has died; resume experiment {experiment.id} to go on"
        ) from error


def _nni_status(engine: Any) -> str:
    """Return the manager's status. Raise what killed the listener, which nothing else notices."""
    if engine._channel_listen_stop_event.is_set():
        return SearchStatus.STOPPED
    if engine._failure:
        raise engine._failure
    status = manager_get(engine.nodejs_binding, "/check-status")["status"]
    return SearchStatus.STOPPED if status == "STOPPING" else status


def manager_status(engine: Any) -> SearchStatus:
    return SearchStatus(_nni_status(engine))


def keep_models(module: ModuleType) -> None:
    """Finished models are dropped and rebuilt from the manager, data sets and all.
    So the export is slow, and fails once the experiment has stopped.
    """
    engine = module.TrainingServiceExecutionEngine

    @replace(engine)
    def _invalidate_submitted_cache(self: Any, parameter_id: int) -> None:
        """The cache keeps every model; a sampled model is small."""

    @replace(engine)
    def list_models(self: Any, status: Any = None) -> list[Any]:
        models = dict.fromkeys(list(self._submitted_cache.values()))  # a retried one is in twice
        return [model for model in models if status in (None, model.status)]

    @wrap(engine)
    def submit_models(original: Function, self: Any, *models: Any) -> None:
        original(self, *models)
        self._trial_count += len(models)


def wake_on_events(module: ModuleType) -> None:
    """Nothing tells a waiting strategy that a trial has ended. An error in one of its
    callbacks kills the listening thread, and the search waits for ever.
    """
    engine = module.TrainingServiceExecutionEngine

    @wrap(engine)
    def __init__(
        original: Function, self: Any, experiment: Any, *args: Any, **options: Any
    ) -> None:
        self._wakeup, self._listening = threading.Event(), threading.Event()
        self._failure, self._trial_count = None, 0
        if experiment._action != "resume":  # else commands must wait for the history
            self._listening.set()
        original(self, experiment, *args, **options)

    def notify(original: Function, self: Any, command: Any) -> None:
        self._listening.wait()
        try:
            original(self, command)
        except Exception as error:
            self._failure = self._failure or error
        self._wakeup.set()

    for command in ("request_trial_jobs", "report_metric_data", "trial_end"):
        wrap(engine, f"_{command}_callback")(notify)


def notice_the_end(module: ModuleType) -> None:
    """The engine submits models beyond the budget and waits for them for ever, idles 7 s
    after the last trial, and hangs in `shutdown` if the manager has died.
    """
    engine = module.TrainingServiceExecutionEngine

    @replace(engine)
    def budget_available(self: Any) -> bool:
        status = _nni_status(self)
        if status == "NO_MORE_TRIAL" or SearchStatus(status) is not SearchStatus.RUNNING:
            return False
        config = manager_get(self.nodejs_binding, "/experiment")[
            "params"
        ]  # the web UI can change it
        return self._trial_count < config.get("maxTrialNumber", math.inf)

    @replace(engine)
    def wait_models(self: Any, *models: Any) -> None:
        awaited = models or self.list_models()
        while not all(model.status.completed() for model in awaited):
            status = manager_status(self)
            if status is SearchStatus.STOPPED:
                return
            if status is not SearchStatus.RUNNING:  # some will never run; await only the ended
                trials = self.nodejs_binding.list_trial_jobs()
                ended = (one for one in trials if Status(one.status).has_ended)
                ids = [one.hyperParameters[0].parameter_id for one in ended]
                awaited = [
                    self._submitted_cache[id_] for id_ in ids if id_ in self._submitted_cache
                ]
            wait_for_event(self)

    @replace(engine)
    def shutdown(self: Any) -> None:
        self._stopped = True
        self._channel_listen_stop_event.set()
        self._listening.set()
        self._channel.disconnect()


def wait_through_middleware(module: ModuleType) -> None:
    """Middleware polls the models itself, so it waits for ever on one that will never run."""

    @replace(module.Middleware)
    def wait_models(self: Any, *models: Any) -> None:
        if not models or not all(model.status.completed() for model in models):
            self.engine.wait_models()


def keep_first_final_result(module: ModuleType) -> None:
    """A second final result replaces the first here, while under the manager the first counts."""

    @wrap(module.SequentialTrialCommandChannel)
    def send_metric(original: Function, self: Any, type: str, *args: Any, **options: Any) -> None:
        if type != "FINAL" or self.model.metric is None:
            original(self, type, *args, **options)


def give_up_on_failures(module: ModuleType) -> None:
    """With `continue_on_failure`, a search in which every model fails burns its whole budget."""

    @wrap(module.SequentialExecutionEngine)
    def budget_available(original: Function, self: Any) -> bool:
        failed = self.list_models(module.ModelStatus.Failed)
        all_failed = len(failed) == len(self._history) >= _FAILURES_ALLOWED
        return not all_failed and original(self)


def limit_the_whole_search(module: ModuleType) -> None:
    """The engine takes its time limit from `max_trial_duration`, and ignores the experiment's."""

    @wrap(module.SequentialEngineConfig)
    def _canonicalize(original: Function, self: Any, parents: list[Any]) -> None:
        limit = parents[0].max_experiment_duration
        if self.max_duration is None and limit is not None:
            self.max_duration = float(module.parse_time(limit))
        original(self, parents)


def drop_unused_service(module: ModuleType) -> None:
    """NNI's own default config for one-shot strategies draws a dozen warnings from NNI,
    about the local training service that it put there.
    """

    @wrap(module.NasExperimentConfig)
    def _canonicalize(original: Function, self: Any, parents: list[Any]) -> None:
        local = getattr(self.training_service, "platform", None) == "local"
        if local and isinstance(self.execution_engine, module.SequentialEngineConfig):
            self.training_service = dataclasses.MISSING
        original(self, parents)


def pass_to_the_manager(module: ModuleType) -> None:
    """A trial looks for its classes' modules only in the working directory.

    So it misses those beside a script started from another folder. This passes the script's
    `sys.path` to the manager, whose local trials inherit its environment.
    """

    @wrap(module.NasExperiment)
    def _start_nni_manager(original: Function, self: Any, *args: Any, **options: Any) -> None:
        os.environ[_VARIABLE] = os.pathsep.join(map(os.path.abspath, sys.path))
        try:
            original(self, *args, **options)
        finally:
            del os.environ[_VARIABLE]


def use_in_trials(module: ModuleType) -> None:
    """Extend a trial's `sys.path` before it fetches its parameters, which imports modules."""

    @wrap(module.nni)
    def get_next_parameter(original: Function) -> Any:
        if path := os.environ.get(_VARIABLE):
            sys.path[:] = dict.fromkeys([*path.split(os.pathsep), *sys.path])
        return original()

"""The engine that runs each model as a trial of NNI's manager."""

import math
import threading
import time
from types import ModuleType
from typing import Any

from trialyard.core.status import Status
from trialyard.errors import TrialyardError
from trialyard.patches.tools import Function, replace, wrap

ENDED = (
    Status.SUCCEEDED,
    Status.FAILED,
    Status.USER_CANCELED,
    Status.SYS_CANCELED,
    Status.EARLY_STOPPED,
)
OVER = ("DONE", "ERROR", "STOPPING", "STOPPED")
_RECHECK_SECONDS = 0.5  # only for what the manager sends no word of, such as its own death


def innermost(engine: Any) -> Any:
    """The engine behind any middleware."""
    while getattr(engine, "_engine", None) is not None:
        engine = engine._engine
    return engine


def pause(engine: Any) -> None:
    """Return as soon as the manager has news."""
    news = getattr(innermost(engine), "_news", None)
    if news is None:
        time.sleep(0.01)
    elif news.wait(_RECHECK_SECONDS):
        news.clear()


def ask(experiment: Any, api: str) -> Any:
    from nni.experiment import rest

    try:
        return rest.get(experiment.port, api, experiment.url_prefix)
    except OSError as error:
        raise TrialyardError(
            f"NNI's manager has died; resume experiment {experiment.id} to go on"
        ) from error


def manager_status(engine: Any) -> str:
    """Raises what killed the engine's listener, which nothing else would notice."""
    if engine._channel_listen_stop_event.is_set():
        return "STOPPED"
    if engine._failure:
        raise engine._failure
    return ask(engine.nodejs_binding, "/check-status")["status"]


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


def wake_on_news(module: ModuleType) -> None:
    """Nothing tells a waiting strategy that a trial has ended. An error in one of its
    callbacks kills the listening thread, and the search waits for ever.
    """
    engine = module.TrainingServiceExecutionEngine

    @wrap(engine)
    def __init__(
        original: Function, self: Any, experiment: Any, *args: Any, **options: Any
    ) -> None:
        self._news, self._listening = threading.Event(), threading.Event()
        self._failure, self._trial_count = None, 0
        if experiment._action != "resume":  # else news must wait for the history
            self._listening.set()
        original(self, experiment, *args, **options)

    def hear(original: Function, self: Any, command: Any) -> None:
        self._listening.wait()
        try:
            original(self, command)
        except Exception as error:
            self._failure = self._failure or error
        self._news.set()

    @wrap(engine)
    def _request_trial_jobs_callback(original: Function, self: Any, command: Any) -> None:
        hear(original, self, command)

    @wrap(engine)
    def _report_metric_data_callback(original: Function, self: Any, command: Any) -> None:
        hear(original, self, command)

    @wrap(engine)
    def _trial_end_callback(original: Function, self: Any, command: Any) -> None:
        hear(original, self, command)


def notice_the_end(module: ModuleType) -> None:
    """The engine submits models beyond the budget and waits for them for ever, idles 7 s
    after the last trial, and hangs in `shutdown` if the manager has died.
    """
    engine = module.TrainingServiceExecutionEngine

    @replace(engine)
    def budget_available(self: Any) -> bool:
        if manager_status(self) in (*OVER, "NO_MORE_TRIAL"):
            return False
        config = ask(self.nodejs_binding, "/experiment")["params"]  # the web UI can change it
        return self._trial_count < config.get("maxTrialNumber", math.inf)

    @replace(engine)
    def wait_models(self: Any, *models: Any) -> None:
        awaited = models or self.list_models()
        while not all(model.status.completed() for model in awaited):
            status = manager_status(self)
            if status in ("STOPPING", "STOPPED"):
                return
            if status in OVER:  # some will never run; wait only for news that is on its way
                trials = self.nodejs_binding.list_trial_jobs()
                ids = [one.hyperParameters[0].parameter_id for one in trials if one.status in ENDED]
                awaited = [
                    self._submitted_cache[id_] for id_ in ids if id_ in self._submitted_cache
                ]
            pause(self)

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

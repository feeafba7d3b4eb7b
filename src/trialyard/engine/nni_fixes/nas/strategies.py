"""Multi-trial strategies: how they wait, what they tell a tuner, and which cannot run."""

from types import ModuleType
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.objective import Direction, is_diverged
from trialyard.engine.nni_fixes.nas.direction import objective_of
from trialyard.engine.nni_fixes.nas.engine import pause
from trialyard.engine.nni_fixes.tools import Function, replace, wrap


def wait_without_polling(module: ModuleType) -> None:
    """A strategy looks for a free worker only once a second."""

    @replace(module.Strategy)
    def wait_for_resource(self: Any) -> bool:
        while self.engine.budget_available():
            if self.engine.idle_worker_available():
                return True
            pause(self.engine)
        return False


def survive_empty_population(module: ModuleType) -> None:
    """Evolution dies if it must breed while its first models are still running, or have failed."""

    @wrap(module.RegularizedEvolution)
    def new_individual(original: Function, self: Any) -> Any:
        return original(self) if self._population else self.random()


def drive_the_tuner(module: ModuleType) -> None:
    """The tuner strategy sleeps a second after each model, hands NaN to the tuner,
    and after a resume tells it nothing of the models already tried.
    """
    strategy = module.HPOTunerStrategy

    def score_for_tuner(self: Any, model: Any) -> float | None:
        if not is_diverged(model.metric):
            return model.metric
        objective = objective_of(self)
        if isinstance(self, module.TPE):  # it only ranks, so it can take an infinity
            return objective.worst
        scores = (other.metric for other in self.engine.list_models())
        finite = [score for score in scores if score is not None and not is_diverged(score)]
        return max(finite, key=objective.losses, default=None)

    def tell(self: Any, model: Any, trained: bool) -> None:
        score, number = score_for_tuner(self, model), self._model_to_id.pop(model, None)
        if number is not None:
            if score is not None:
                self.tuner.receive_trial_result(number, model.sample, score)
            self.tuner.trial_end(number, trained)
        elif score is not None:  # submitted before the resume
            self.tuner.import_data([{"parameter": model.sample, "value": score}])

    @wrap(strategy)
    def _initialize(original: Function, self: Any, model_space: Any, engine: Any) -> Any:
        choices = model_space.simplify().items()
        self.tuner.update_search_space({label: one.as_legacy_dict() for label, one in choices})
        self._tried_before = []
        return original(self, model_space, engine)

    @replace(strategy)
    def _run(self: Any) -> None:
        while self.wait_for_resource():
            with self._thread_lock:
                number, self._model_count = self._model_count, self._model_count + 1
                try:
                    sample = self.tuner.generate_parameters(number)
                except module.nni.NoMoreTrialError:
                    return
                if sample in self._tried_before:  # a seeded tuner starts its sequence again
                    self._tried_before.remove(sample)
                    self.tuner.trial_end(number, False)
                    continue
                model = self.model_space.freeze(sample)
                self._model_to_id[model] = number
            self.engine.submit_models(model)

    @replace(strategy)
    def on_metric(self: Any, event: Any) -> None:
        """The tuner hears of a score when its model ends."""

    @replace(strategy)
    def on_training_end(self: Any, event: Any) -> None:
        with self._thread_lock:
            tell(self, event.model, event.status == module.ModelStatus.Trained)

    @replace(strategy)
    def load_state_dict(self: Any, state_dict: dict[str, Any]) -> None:
        self._model_count = state_dict.get("model_count", 0)

    def replay(self: Any, models: list[Any]) -> None:
        self._tried_before = [model.sample for model in models]
        for model in models:
            if model.status.completed():
                tell(self, model, model.status == module.ModelStatus.Trained)

    strategy._replay = replay


def refuse_enas(module: ModuleType) -> None:
    """ENAS crashes in its first step, or earlier with advice that does not help."""

    @replace(module.ENAS)
    def __init__(self: Any, **options: Any) -> None:
        raise InputError(
            "ENAS cannot run: it misreads the batches of current Lightning and needs "
            "tianshou 0.5. Use DARTS, GumbelDARTS or RandomOneShot."
        )


def refuse_policy_rl(module: ModuleType) -> None:
    """PolicyBasedRL says to install tianshou, whose current releases it cannot use.
    It also takes any score for a reward.
    """
    instead = "Use RegularizedEvolution or TPE."

    @wrap(module.PolicyBasedRL)
    def __init__(original: Function, self: Any, **options: Any) -> None:
        if not module.has_tianshou:
            raise InputError(f"PolicyBasedRL needs tianshou 0.5 and gym. {instead}")
        original(self, **options)

    @wrap(module.PolicyBasedRL)
    def _initialize(original: Function, self: Any, model_space: Any, engine: Any) -> Any:
        if objective_of(self).direction is Direction.MINIMIZE:
            raise InputError(f"PolicyBasedRL can only maximize. {instead}")
        return original(self, model_space, engine)

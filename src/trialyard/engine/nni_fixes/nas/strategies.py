"""Repairs of the strategies: their direction, how they wait, and what they tell a tuner.

A search has one direction: the evaluator's, else the strategy's, else maximize.
"""

from types import ModuleType
from typing import Any

from trialyard.core.errors import InputError, suggest
from trialyard.core.objective import ASSUMED, DIRECTIONS, Direction, Objective, is_diverged
from trialyard.engine.nni_fixes.hook import Function, replace, wrap
from trialyard.engine.nni_fixes.nas.engines import wait_for_event


def main_strategy(strategy: Any) -> Any:
    """Return the strategy that samples the models, which a Chain keeps inside."""
    while hasattr(strategy, "_middlewares"):
        strategy = strategy._strategy
    return strategy


def _evaluator_mode(evaluator: Any) -> str | None:
    module = getattr(evaluator, "module", None)
    for part in (evaluator, module):
        if mode := getattr(part, "optimize_mode", None):
            return mode
    for callback in getattr(getattr(evaluator, "trainer", None), "callbacks", []):
        if hasattr(callback, "optimize_mode"):
            if callback.optimize_mode is None:
                raise InputError(
                    f"an architecture search needs a direction: give {type(callback).__name__} "
                    "optimize_mode='maximize' or 'minimize'"
                )
            return callback.optimize_mode
    metrics = getattr(module, "metrics", {})  # NNI's supervised modules report the first
    first = next(iter(metrics.values()), None) if hasattr(metrics, "values") else None
    higher_is_better = getattr(first, "higher_is_better", None)
    return None if higher_is_better is None else "maximize" if higher_is_better else "minimize"


def objective_for(strategy: Any, evaluator: Any) -> Objective:
    """Return the search's objective. Refuse a strategy and an evaluator that disagree."""
    wanted = _evaluator_mode(evaluator)
    asked = getattr(main_strategy(strategy), "optimize_mode", None)
    for mode in (wanted, asked):
        if mode not in (None, *DIRECTIONS):
            raise InputError(f"unknown optimize_mode {mode!r}: {suggest(mode, DIRECTIONS)}")
    if wanted and asked and wanted != asked:
        raise InputError(f"optimize_mode is {asked!r}, but the evaluator's is {wanted!r}")
    return Objective.if_stated(wanted or asked) or ASSUMED


def objective_of(strategy: Any) -> Objective:
    """Return the objective of a strategy that has been given its model space."""
    return objective_for(strategy, strategy.model_space.evaluator)


def rank_models(module: ModuleType) -> None:
    """The top models are always those with the highest score, the worst if it is an error.
    A NaN among the scores leaves them unsorted.
    """

    @wrap(module.Strategy)
    def list_models(
        original: Function, self: Any, sort: bool = True, limit: int | None = None
    ) -> Any:
        if not sort:
            return original(self, sort, limit)
        models, losses = list(original(self)), objective_of(self).losses
        return iter(sorted(models, key=lambda model: losses(model.metric))[:limit])


def pick_the_best_parent(module: ModuleType) -> None:
    """Evolution breeds from the highest score, or from a NaN, and refuses `optimize_mode`."""

    @wrap(module.RegularizedEvolution)
    def __init__(
        original: Function, self: Any, *, optimize_mode: str | None = None, **options: Any
    ) -> None:
        original(self, **options)
        self.optimize_mode = optimize_mode

    @replace(module.RegularizedEvolution)
    def best_parent(self: Any) -> Any:
        population, losses = list(self._population), objective_of(self).losses
        drawn = self._random_state.permutation(len(population))[: self.sample_size]
        return min((population[index] for index in drawn), key=lambda one: losses(one.y)).x


def steer_the_tuner(module: ModuleType) -> None:
    """TPE minimises by default, whatever is measured, while the export maximises."""

    @wrap(module.HPOTunerStrategy)
    def __init__(original: Function, self: Any, tuner: Any) -> None:
        original(self, tuner)
        mode = getattr(tuner, "optimize_mode", None)
        self.optimize_mode = getattr(mode, "value", mode)

    @wrap(module.HPOTunerStrategy)
    def _initialize(original: Function, self: Any, model_space: Any, engine: Any) -> Any:
        if isinstance(self, module.TPE):
            self.tuner.optimize_mode = type(self.tuner.optimize_mode)(objective_of(self).direction)
        return original(self, model_space, engine)

    _let_tpe_follow(module.TPE)


def _let_tpe_follow(tpe: type) -> None:
    @wrap(tpe)
    def __init__(original: Function, self: Any, *args: Any, **options: Any) -> None:
        original(self, *args, **options)
        if not args and "optimize_mode" not in options:
            self.optimize_mode = None


def tell_the_manager(module: ModuleType) -> None:
    """The web UI and `nnictl` rank by the stored config's tuner, and a NAS config has none."""
    from nni.experiment.config.algorithm import _AlgorithmConfig

    def name_the_tuner(self: Any) -> None:
        direction = objective_for(self.strategy, self.evaluator).direction
        self.config.tuner = _AlgorithmConfig(
            name=type(main_strategy(self.strategy)).__name__,
            class_args={"optimize_mode": direction.value},
        )

    @wrap(module.NasExperiment)
    def start(original: Function, self: Any, *args: Any, **options: Any) -> None:
        name_the_tuner(self)
        original(self, *args, **options)

    @wrap(module.NasExperiment)
    def load_checkpoint(original: Function, self: Any) -> None:
        name_the_tuner(self)  # or the stored config would seem to differ
        original(self)


def export_in_the_given_direction(module: ModuleType) -> None:
    """`export_top_models(optimize_mode=...)` is ignored, with a warning that Python hides."""

    @wrap(module.NasExperiment)
    def export_top_models(
        original: Function, self: Any, *args: Any, optimize_mode: str | None = None, **options: Any
    ) -> Any:
        strategy = main_strategy(self.strategy)
        before = getattr(strategy, "optimize_mode", None)
        strategy.optimize_mode = optimize_mode or before
        try:
            return original(self, *args, **options)
        finally:
            strategy.optimize_mode = before


def wait_without_polling(module: ModuleType) -> None:
    """A strategy looks for a free worker only once a second."""

    @replace(module.Strategy)
    def wait_for_resource(self: Any) -> bool:
        while self.engine.budget_available():
            if self.engine.idle_worker_available():
                return True
            wait_for_event(self.engine)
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

"""Resuming a search that was stopped or killed."""

import collections
import sys
import weakref
from pathlib import Path
from types import ModuleType
from typing import Any

from trialyard.core.files import atomic_write
from trialyard.core.status import SearchStatus
from trialyard.engine.nni_fixes.listing import is_manager
from trialyard.engine.nni_fixes.nas import history
from trialyard.engine.nni_fixes.nas.direction import main_strategy
from trialyard.engine.nni_fixes.nas.engine import ask, innermost
from trialyard.engine.nni_fixes.tools import Function, replace, wrap
from trialyard.results.nas import read_models


def read_own_checkpoints(module: ModuleType) -> None:
    """`torch.load` now refuses the NumPy state in NNI's own checkpoint.
    A kill during the write leaves half a file.
    """

    @replace(module.TorchSerializer)  # its constructor has imported torch
    def save(self: Any, checkpoint: Any, path: Path) -> None:
        with atomic_write(Path(f"{path}{self.suffix}")) as file:
            sys.modules["torch"].save(checkpoint, file)

    @replace(module.TorchSerializer)
    def load(self: Any, path: Path) -> Any:
        found = module._find_path_with_prefix(path, self.suffix)
        return sys.modules["torch"].load(found, self._map_location, weights_only=False)

    @wrap(module.JsonSerializer, "save")
    def save_json(_: Function, self: Any, checkpoint: Any, path: Path) -> None:
        _write_json(Path(f"{path}{self.suffix}"), checkpoint)


def save_the_config_whole(module: ModuleType) -> None:
    """Each checkpoint rewrites the config in place, and a resume fails on half of one."""

    @replace(module.NasExperiment)
    def save_checkpoint(self: Any) -> None:
        folder = self._checkpoint_directory
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _write_json(folder / "config.json", self.config.json())
            if self._engine is not None:
                module.get_default_serializer().save(self.state_dict(), folder / "state.ckpt")
        except Exception:  # the search is worth more than its checkpoint
            module._logger.exception("The checkpoint in %s was not saved.", folder)
        else:
            module._logger.info("Checkpoint saved to %s.", folder)


def _write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as file:
        file.write(sys.modules["nni"].dump(content, indent=2).encode())


def order_architecture_weights(module: ModuleType) -> None:
    """DARTS lists its weights in the order of a set, which differs in the next process:
    a resumed optimiser gets the state of other weights.
    """

    @wrap(module.DartsLightningModule)
    def arch_parameters(original: Function, self: Any) -> list[Any]:
        chosen = set(original(self))
        return [weight for weight in self.parameters() if weight in chosen]


def replace_the_old_manager(module: ModuleType) -> None:
    """A resume starts a second manager on the database, even if the first is still there,
    as it is after the search's own process was killed.
    """

    @wrap(module.NasExperiment)
    def start(original: Function, self: Any, *args: Any, **options: Any) -> None:
        from nni.experiment import rest
        from nni.tools.nnictl.command_utils import kill_command

        old = module.Experiments().get_all_experiments().get(self.id, {})
        if self._action == "resume" and old.get("pid") and is_manager(old["pid"], self.id):
            status = rest.get(old["port"], "/check-status", old.get("prefixUrl"))["status"]
            if status in (SearchStatus.ERROR, "VIEWED"):
                kill_command(old["pid"])
        original(self, *args, **options)


def continue_from_history(module: ModuleType) -> None:
    """Strategies save their state only at a clean stop, and it is the wrong state: the grid
    counts points that it never ran, and the others forget scores. A raised budget is ignored.
    """

    @replace(module.NasExperiment)
    def _start_engine_and_strategy(self: Any) -> None:
        config, folder = self.config.canonical_copy(), self._checkpoint_directory
        managed, resuming = self._nni_manager_required(), self._action == "resume"
        records = []
        if resuming and managed:  # before the engine connects, while the manager stands still
            _update_budget(self, config)
            records = history.from_database(folder.parent)
        elif resuming:
            records = read_models(folder.parent)

        self._engine = self.execution_engine_factory(config.execution_engine)
        self._exec_model_space = self.executable_model_factory(config.model_format)
        self.strategy.initialize(self._exec_model_space, self._engine)
        engine = innermost(self._engine)
        if resuming:
            self.load_checkpoint()
            models = [history.to_model(record, self._exec_model_space) for record in records]
            if skipped := sum(model is None for model in models):
                module._logger.warning("%d earlier models are outside the space.", skipped)
            _replay(self.strategy, [model for model in models if model is not None])
            (_restore_managed if managed else _restore_sequential)(engine, records, models)
        _checkpoint_supernet(self.strategy, folder / "supernet.ckpt", resuming)
        if managed:
            self._send_space_to_nni_manager()
        else:
            engine.register_model_event_callback("training_end", _recorder(engine, folder.parent))
        self.save_checkpoint()
        self.strategy.run()


def _update_budget(experiment: Any, config: Any) -> None:
    stored = ask(experiment, "/experiment")["params"]
    for key, value in (
        ("maxTrialNumber", config.max_trial_number),
        ("maxExperimentDuration", config.max_experiment_duration),
    ):
        if value is not None and value != stored.get(key):
            experiment._update_experiment_profile(key, value)


def _recorder(engine: Any, folder: Path) -> Function:
    def record(event: Any) -> None:
        event.model.status = event.status  # NNI sets it only after the callbacks
        history.write(folder, engine.list_models())

    return record


def _restore_managed(engine: Any, records: list[history.Record], models: list[Any]) -> None:
    ids = [record["id"] for record in records]
    for id_, model in zip(ids, models, strict=True):
        if id_ is not None and model is not None:  # a trial added in the web UI has no id
            engine._submitted_cache[id_], engine._models[id_] = model, weakref.ref(model)
    engine._current_parameter_id = max((id_ for id_ in ids if id_ is not None), default=-1)
    engine._trial_count = len(records)
    engine._listening.set()


def _restore_sequential(engine: Any, records: list[history.Record], models: list[Any]) -> None:
    engine._history = [model for model in models if model is not None]
    engine._model_count = len(records)


def _replay(strategy: Any, models: list[Any]) -> None:
    """Bring a strategy in line with the models that were really submitted."""
    for middleware in getattr(strategy, "_middlewares", []):
        getattr(middleware, "_history", []).extend(models)
    strategy = main_strategy(strategy)
    if seen := getattr(strategy, "_dedup", None) or getattr(strategy, "_dedup_helper", None):
        to_hashable = sys.modules["nni.nas.strategy.utils"]._to_hashable
        seen._history = {to_hashable(model.sample) for model in models}
    if hasattr(strategy, "_population"):
        individual = sys.modules["nni.nas.strategy.evolution"].Individual
        ended = [model for model in models if model.status.completed()]
        scored = [individual(one.sample, one.metric) for one in ended if one.metric is not None]
        strategy._population = collections.deque(scored[-strategy.population_size :])
        strategy._running_models = [model for model in models if not model.status.completed()]
    if hasattr(strategy, "_replay"):
        strategy._replay(models)


def _checkpoint_supernet(strategy: Any, path: Path, resuming: bool) -> None:
    """A one-shot search has one model, and goes on from the last epoch that it finished."""
    supernet = getattr(strategy, "_mutated_model_space", None)
    if supernet is None:
        return
    if resuming and path.exists():
        supernet.evaluator.fit_kwargs["ckpt_path"] = str(path)

    def save(trainer: Any, _: Any) -> None:
        draft = path.with_suffix(".draft")
        trainer.save_checkpoint(draft)
        if trainer.is_global_zero:
            draft.replace(path)

    callbacks = sys.modules["pytorch_lightning"].callbacks
    supernet.evaluator.trainer.callbacks.append(callbacks.LambdaCallback(on_train_epoch_end=save))
    strategy.state_dict = dict  # NNI's own would look for a checkpoint callback, and warn

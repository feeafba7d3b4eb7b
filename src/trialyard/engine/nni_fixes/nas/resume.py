"""Resumes an architecture search that was stopped or killed.

The models that it has tried are in NNI's database, or under the sequential engine in
`history.json`. `evaluator.json` says what their scores mean, so that a resume cannot mix two kinds.
"""

import collections
import contextlib
import json
import os
import re
import sys
import weakref
from pathlib import Path
from types import ModuleType
from typing import Any

import nni

from trialyard.core.errors import InputError
from trialyard.core.files import NAS_HISTORY, NAS_IDENTITY, atomic_write
from trialyard.core.process import PRECISION_VARIABLE, usable_cores
from trialyard.core.status import SearchStatus, Status
from trialyard.engine.config import TIME, TRIALS
from trialyard.engine.nni_fixes.hook import Function, replace, wrap
from trialyard.engine.nni_fixes.nas.engines import manager_get, unwrap_engine
from trialyard.engine.nni_fixes.nas.strategies import main_strategy, objective_for
from trialyard.engine.nni_fixes.python_api import hide_traceback
from trialyard.engine.nni_fixes.registries import is_manager
from trialyard.results.database import Database
from trialyard.results.history import NAS_VERSION, History, read_identity, read_models
from trialyard.results.provenance import record_start, search_precision

Record = dict[str, Any]  # sample, status, final, intermediates; from the manager also its id

# Arguments that say where a model trains, or what is written and shown meanwhile.
SCORE_NEUTRAL = re.compile(
    "accelerator|devices?|gpus|strategy|compile|checkpoints|output|export_onnx|optimize_mode|logger"
    "|num_workers|verbose|(enable|log|progress)_.*|.*(dir|folder|path)"
)


def write_history(folder: Path, models: list[Any]) -> None:
    """Write the finished models to `history.json`."""
    records = [
        {
            "sample": model.sample,
            "status": model.status.value,
            "final": model.metric,
            "intermediates": model.metrics.intermediates,
        }
        for model in models
        if model.sample is not None and model.status in ("trained", "failed")
    ]
    with atomic_write(folder / NAS_HISTORY) as file:
        file.write(nni.dump({"version": NAS_VERSION, "models": records}).encode())


def from_database(folder: Path) -> list[Record]:
    """Return a record of each model that the manager was given."""
    history, records = History(), []
    history.add(Database(folder).read())
    for job in sorted(history.jobs.values(), key=lambda job: job.number):
        ended = "trained" if job.events[-1][1] is Status.SUCCEEDED else "failed"
        records.append(
            {
                "id": job.issued["parameter_id"],
                "sample": job.issued["parameters"].get("sample"),
                "status": ended if job.has_ended else "training",
                "final": next(iter(job.finals), None),
                "intermediates": list(job.curve.values()),
            }
        )
    return records


def to_model(record: Record, model_space: Any) -> Any:
    """Return the recorded model, or None if the space no longer holds it."""
    sample = nni.load(json.dumps(record["sample"]))  # a choice may be a class or an object
    if sample is None or not model_space.contains(sample):
        return None
    model = model_space.freeze(sample)
    model.status = type(model.status)(record["status"])
    for value in record["intermediates"]:
        model.metrics.add_intermediate(value)
    if record["final"] is not None:
        model.metrics.final = record["final"]
    return model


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
            records = from_database(folder.parent)
        elif resuming:
            records = read_models(folder.parent)

        self._engine = self.execution_engine_factory(config.execution_engine)
        self._exec_model_space = self.executable_model_factory(config.model_format)
        self.strategy.initialize(self._exec_model_space, self._engine)
        engine = unwrap_engine(self._engine)
        if resuming:
            self.load_checkpoint()
            models = [to_model(record, self._exec_model_space) for record in records]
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
    """Give the manager the script's limits, which the search may have used up already."""
    from nni.experiment import rest

    stored = manager_get(experiment, "/experiment")["params"]
    given = {TRIALS: config.max_trial_number, TIME: config.max_experiment_duration}
    if changes := {key: x for key, x in given.items() if x not in (None, stored.get(key))}:
        rest.put(experiment.port, "/limits?is_resume=1", changes, experiment.url_prefix)


def _recorder(engine: Any, folder: Path) -> Function:
    def record(event: Any) -> None:
        event.model.status = event.status  # NNI sets it only after the callbacks
        write_history(folder, engine.list_models())

    return record


def _restore_managed(engine: Any, records: list[Record], models: list[Any]) -> None:
    ids = [record["id"] for record in records]
    for id_, model in zip(ids, models, strict=True):
        if id_ is not None and model is not None:  # a trial added in the web UI has no id
            engine._submitted_cache[id_], engine._models[id_] = model, weakref.ref(model)
    engine._current_parameter_id = max((id_ for id_ in ids if id_ is not None), default=-1)
    engine._trial_count = len(records)
    engine._listening.set()


def _restore_sequential(engine: Any, records: list[Record], models: list[Any]) -> None:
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
    """Make a one-shot search save each epoch, and go on from the last one saved."""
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


def refuse_another_evaluator(module: ModuleType) -> None:
    """A resume takes any evaluator, and ranks the old accuracies among the new errors."""

    @wrap(module.NasExperiment)
    def _start_engine_and_strategy(original: Function, self: Any) -> None:
        self._checkpoint_directory.mkdir(parents=True, exist_ok=True)
        folder, strategy = self._checkpoint_directory.parent, main_strategy(self.strategy)
        for_reports = {"strategy": type(strategy).__name__, "seed": _seed_of(strategy)}
        with atomic_write(folder / NAS_IDENTITY) as file:
            identity = {**_describe(self), "settings": _settings_of(self), **for_reports}
            file.write(json.dumps({"version": NAS_VERSION, **identity}).encode())
        if not self._nni_manager_required():  # else its launcher has done so
            precision = search_precision(folder, is_new=self._action != "resume")
            record_start(folder, usable_cores(), precision)
            if precision != "auto":
                os.environ[PRECISION_VARIABLE] = precision
        original(self)

    @wrap(module.NasExperiment)
    def resume(original: Function, self: Any, *args: Any, **options: Any) -> bool | None:
        try:
            _require_the_same(self)
        except InputError:
            hide_traceback()
            raise
        return original(self, *args, **options)


def _require_the_same(experiment: Any) -> None:
    stored = read_identity(experiment._checkpoint_directory.parent)
    pairs = [(name, stored.get(name, now), now) for name, now in _describe(experiment).items()]
    settings = _settings_of(experiment)
    before = stored.get("settings", settings)  # the first files have none
    if search_precision(experiment._checkpoint_directory.parent) == "fp32":  # also if not given
        before, settings = ({"precision": "32-true"} | one for one in (before, settings))
    for name in {**before, **settings}:
        pairs.append((name, before.get(name, "not given"), settings.get(name, "not given")))
    for name, then, now in pairs:
        if then != now:
            raise InputError(
                f"cannot resume {experiment.id}: the {name} was {then} and is {now}; use another id"
            )


def _seed_of(strategy: Any) -> int | None:
    """Return a strategy's seed. NNI keeps none, but an unused generator still shows its own."""
    if rng := getattr(getattr(strategy, "tuner", None), "rng", None):
        return int(rng.bit_generator.seed_seq.entropy)
    if generator := getattr(strategy, "_random_state", None):
        key = generator.get_state()[1]
        if (type(generator)(key[0]).get_state()[1] == key).all():
            return int(key[0])
    return None


def _describe(experiment: Any) -> dict[str, str]:
    evaluator = experiment.evaluator
    inner = getattr(evaluator, "function", None) or getattr(evaluator, "module", None)
    sources = [
        getattr(evaluator, name, None)
        for name in ("train_dataloaders", "val_dataloaders", "datamodule")
    ]
    sources += map(getattr(evaluator, "arguments", {}).get, ("dataset", "data"))
    name = getattr(inner, "__name__", type(inner).__name__)
    return {
        "direction": objective_for(experiment.strategy, evaluator).direction.value,
        "evaluator": type(evaluator).__name__ + ("" if inner is None else f"({name})"),
        "data": " and ".join(dict.fromkeys(_data_names(sources))) or "unnamed",
    }


def _settings_of(experiment: Any) -> dict[str, str]:
    """Return the evaluator's arguments that bear on a score and are numbers, names or classes."""
    evaluator = experiment.evaluator
    parts = evaluator, getattr(evaluator, "module", None), getattr(evaluator, "trainer", None)
    given = {
        name: value
        for part in (parts if "lightning_module" in _arguments(evaluator) else parts[:1])
        for name, value in _arguments(part).items()
    }
    if hasattr(type(main_strategy(experiment.strategy)), "oneshot_module"):  # may train longer
        given = {name: value for name, value in given.items() if not name.startswith("max_")}
    return {
        name: value.__name__ if isinstance(value, type) else str(value)
        for name, value in given.items()
        if isinstance(value, int | float | str | type) and not SCORE_NEUTRAL.fullmatch(name)
    }


def _arguments(traced: Any) -> dict[str, Any]:
    return getattr(traced, "trace_kwargs", {})


def _data_names(source: Any) -> list[str]:
    """Name the data sets in `source`, as well as is possible without reading an example."""
    if source is None:
        return []
    if isinstance(source, list | tuple):
        return [name for one in source for name in _data_names(one)]
    if name := source if isinstance(source, str) else getattr(source, "data_identity", None):
        return [name]
    data = getattr(source, "dataset", source)
    with contextlib.suppress(TypeError, NotImplementedError):  # a stream has no length
        return [f"{type(data).__name__} of {len(data)}"]
    return [type(data).__name__]

"""What a search's scores mean, kept in `evaluator.json` so that a resume does not mix two kinds."""

import contextlib
import json
import re
from types import ModuleType
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.files import NAS_IDENTITY, atomic_write
from trialyard.core.process import usable_cores
from trialyard.engine.nni_fixes.experiment import hide_traceback
from trialyard.engine.nni_fixes.nas.direction import main_strategy, objective_for
from trialyard.engine.nni_fixes.tools import Function, wrap
from trialyard.results.nas import VERSION, read_identity
from trialyard.results.provenance import record_start

# Arguments that say where a model trains, or what is written and shown meanwhile.
HARMLESS = re.compile(
    "accelerator|devices?|gpus|strategy|compile|checkpoints|output|export_onnx|optimize_mode|logger"
    "|num_workers|verbose|(enable|log|progress)_.*|.*(dir|folder|path)"
)


def refuse_another_evaluator(module: ModuleType) -> None:
    """A resume takes any evaluator, and ranks the old accuracies among the new errors."""

    @wrap(module.NasExperiment)
    def _start_engine_and_strategy(original: Function, self: Any) -> None:
        self._checkpoint_directory.mkdir(parents=True, exist_ok=True)
        folder, strategy = self._checkpoint_directory.parent, main_strategy(self.strategy)
        for_reports = {"strategy": type(strategy).__name__, "seed": _seed_of(strategy)}
        with atomic_write(folder / NAS_IDENTITY) as file:
            identity = {**_describe(self), "settings": _settings_of(self), **for_reports}
            file.write(json.dumps({"version": VERSION, **identity}).encode())
        if not self._nni_manager_required():  # else its launcher has done so
            record_start(folder, usable_cores())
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
    for name in {**before, **settings}:
        pairs.append((name, before.get(name, "not given"), settings.get(name, "not given")))
    for name, then, now in pairs:
        if then != now:
            raise InputError(
                f"cannot resume {experiment.id}: the {name} was {then} and is {now}; use another id"
            )


def _seed_of(strategy: Any) -> int | None:
    """NNI keeps no seed, but a generator that is still unused shows its own."""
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
    """The arguments that bear on a score, as far as they are numbers, names or classes."""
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
        if isinstance(value, int | float | str | type) and not HARMLESS.fullmatch(name)
    }


def _arguments(traced: Any) -> dict[str, Any]:
    return getattr(traced, "trace_kwargs", {})


def _data_names(source: Any) -> list[str]:
    """As much as can be told without reading an example."""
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

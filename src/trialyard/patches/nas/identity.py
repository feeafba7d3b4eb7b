"""What a search's scores mean, kept in `evaluator.json` so that a resume does not mix two kinds."""

import contextlib
import json
from types import ModuleType
from typing import Any

from trialyard.core.layout import NAS_IDENTITY
from trialyard.errors import InputError
from trialyard.files import atomic_write
from trialyard.host import usable_cores
from trialyard.patches.experiment import hide_traceback
from trialyard.patches.nas.direction import main_strategy, objective_for
from trialyard.patches.tools import Function, wrap
from trialyard.results.nas import VERSION, read_identity
from trialyard.results.provenance import record_start


def refuse_another_evaluator(module: ModuleType) -> None:
    """A resume takes any evaluator, and ranks the old accuracies among the new errors."""

    @wrap(module.NasExperiment)
    def _start_engine_and_strategy(original: Function, self: Any) -> None:
        self._checkpoint_directory.mkdir(parents=True, exist_ok=True)
        folder, strategy = self._checkpoint_directory.parent, main_strategy(self.strategy)
        for_reports = {"strategy": type(strategy).__name__, "seed": _seed_of(strategy)}
        with atomic_write(folder / NAS_IDENTITY) as file:
            file.write(json.dumps({"version": VERSION, **_describe(self), **for_reports}).encode())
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
    for name, now in _describe(experiment).items():
        if (then := stored.get(name, now)) != now:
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

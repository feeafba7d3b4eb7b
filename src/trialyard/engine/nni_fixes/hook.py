"""Patches each NNI module right after its first import.

`trialyard_hook.pth` sends imports of `nni` and of `huggingface_hub` here, and loads nothing in
other programs.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_BRACKETS = ["tuners.continue_ids", "tuners.rank_every_trial", "tuners.send_plain_parameters"]
_METIS = "nni.algorithms.hpo.metis_tuner"

# NNI's module -> the functions in this package that repair it, as "module.function".
PATCHES: dict[str, list[str]] = {
    "huggingface_hub": ["runtime.drop_half_made_locks"],  # which suffers from one of NNI's pins
    "nni": ["runtime.shorten_spins"],
    "nni.algorithms.hpo.batch_tuner": ["tuners.restart_batch"],
    "nni.algorithms.hpo.bohb_advisor.bohb_advisor": [*_BRACKETS, "tuners.finish_bohb_brackets"],
    "nni.algorithms.hpo.curvefitting_assessor.curvefitting_assessor": ["tuners.keep_curves_apart"],
    "nni.algorithms.hpo.dngo_tuner": ["surrogate_tuners.order_dngo_columns"],
    "nni.algorithms.hpo.evolution_tuner": ["tuners.refill_population"],
    "nni.algorithms.hpo.gp_tuner.gp_tuner": [
        "surrogate_tuners.learn_from_every_score",
        "surrogate_tuners.suggest_within_the_space",
    ],
    "nni.algorithms.hpo.gridsearch_tuner": ["tuners.restart_grid", "tuners.end_at_a_bound"],
    "nni.algorithms.hpo.hyperband_advisor": _BRACKETS,
    "nni.algorithms.hpo.hyperopt_tuner": [
        "surrogate_tuners.give_hyperopt_plain_numbers",
        "surrogate_tuners.import_into_hyperopt",
    ],
    f"{_METIS}.Regression_GP.CreateModel": ["surrogate_tuners.fit_metis_sooner"],
    f"{_METIS}.lib_acquisition_function": ["surrogate_tuners.call_scipy_for_metis"],
    f"{_METIS}.metis_tuner": ["surrogate_tuners.keep_metis_in_the_space"],
    "nni.algorithms.hpo.pbt_tuner": ["tuners.resume_from_whole_generation"],
    "nni.algorithms.hpo.tpe_tuner": ["tuners.forget_old_space", "tuners.import_past_a_zero"],
    "nni.common.serializer": ["runtime.skip_the_hooks"],
    "nni.experiment.config.experiment_config": [
        "python_api.read_spaces_as_meant",
        "python_api.need_no_manager_address",
    ],
    "nni.experiment.config.training_services.local": ["python_api.allow_spreading_over_gpus"],
    "nni.experiment.config.training_services.remote": ["python_api.drop_password_warning"],
    "nni.experiment.data": ["python_api.describe_every_trial"],
    "nni.experiment.experiment": [
        "python_api.check_before_start",
        "python_api.check_new_limits",
        "python_api.notice_the_end",
        "python_api.show_true_address",
        "python_api.stop_only_its_own",
        "python_api.resume_with_the_scripts_config",
    ],
    "nni.experiment.launcher": ["launcher.start_patched_manager"],
    "nni.experiment.rest": ["access.authorize_requests"],
    "nni.recoverable": ["runtime.accept_text_ids"],
    "nni.runtime.command_channel.http": ["reporting.confirm_delivery"],
    "nni.runtime.command_channel.websocket.connection": ["access.authorize_websocket"],
    "nni.runtime.config": ["registries.create_whole"],
    "nni.runtime.log": ["runtime.only_on_terminals"],
    "nni.runtime.msg_dispatcher": ["dispatcher.install"],
    "nni.runtime.msg_dispatcher_base": ["runtime.handle_in_order"],
    "nni.runtime.trial_command_channel.standalone": ["reporting.quiet_plain_runs"],
    "nni.runtime.trial_command_channel.v3": ["reporting.add_progress"],
    "nni.tools.nnictl.algo_management": ["nnictl.explain_bad_algorithms"],
    "nni.tools.nnictl.command_utils": ["registries.notice_exit_at_once"],
    "nni.tools.nnictl.common_utils": ["registries.lock_exclusively", "nnictl.count_errors"],
    "nni.tools.nnictl.config_utils": ["registries.write_list_atomically"],
    "nni.tools.nnictl.launcher": [
        "nnictl_lifecycle.create_checked",
        "nnictl_lifecycle.reopen_safely",
    ],
    "nni.tools.nnictl.nnictl": ["nnictl.exit_truthfully", "nnictl.refuse_what_is_gone"],
    "nni.tools.nnictl.nnictl_utils": [
        "registries.notice_dead_managers",
        "nnictl.export_whole",
        "nnictl_lifecycle.delete_whole",
        "nnictl_lifecycle.save_and_load",
        "nnictl.clean_any_config",
        "nnictl.find_logs_and_address",
        "nnictl.rank_trials",
        "nnictl.reach_the_right_manager",
    ],
    "nni.tools.nnictl.rest_utils": ["access.authorize_requests"],
    "nni.tools.nnictl.ts_management": ["registries.change_services_in_turn"],
    "nni.tools.nnictl.updater": [
        "nnictl.check_new_space",
        "nnictl.check_other_updates",
        "nnictl.update_the_right_manager",
    ],
    "nni.tools.package_utils.config_manager": ["registries.change_algorithms_in_turn"],
    "nni.trial": ["reporting.check_metrics", "reporting.watch_for_io_errors"],
}


def _patches(name: str) -> list[str]:
    """Return the repairs of one of NNI's modules."""
    if name.startswith("nni.nas"):
        from trialyard.engine.nni_fixes import nas

        return [f"nas.{patch}" for patch in nas.PATCHES.get(name, [])]
    return PATCHES.get(name, [])


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with deferring(self.name):
            super().exec_module(module)
        for patch in _patches(self.name):
            home, _, function = patch.rpartition(".")
            getattr(importlib.import_module(f"{__package__}.{home}"), function)(module)


def find_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """Return a spec that patches the module as it loads, or None if it needs no repair."""
    if name == "nni.nas.nn.pytorch._layers":
        from trialyard.engine.nni_fixes.nas import find_layers_spec

        return find_layers_spec(name)
    if name.startswith(("nni.retiarii", "nni.runtime.platform")):
        from trialyard.engine.nni_fixes import retiarii

        return retiarii.find_spec(name)
    spec = PathFinder.find_spec(name, path) if _patches(name) or name in DEFERRED else None
    if spec and spec.origin:
        spec.loader = _PatchingLoader(name, spec.origin)
    return spec


# NNI's module -> the library that it imports, and the functions that it takes from there.
DEFERRED = {
    "nni.mutable.mutable": ("scipy.stats", ["norm", "lognorm", "uniform", "loguniform"]),
    "nni.algorithms.hpo.gridsearch_tuner": ("scipy.special", ["erfinv"]),
    "nni.tools.nnictl.nnictl": ("pkg_resources", ["get_distribution"]),
    "nni.experiment.config.utils.internal": ("typeguard", []),
    "nni.experiment.rest": ("requests", []),
    "nni.tools.nnictl.rest_utils": ("requests", []),
    "nni.runtime.command_channel.http": ("requests", []),
    "nni.common.serializer": ("pandas", []),  # json_tricks only asks whether it is installed
}


def _attribute(library: str, name: str) -> Any:
    return getattr(importlib.import_module(library), name)


def _call(library: str, function: str, *args: Any, **kwargs: Any) -> Any:
    return _attribute(library, function)(*args, **kwargs)


@contextmanager
def deferring(module: str) -> Iterator[None]:
    """While one of NNI's modules loads, put a stand-in in the place of its slow library.

    `import nni` would spend most of its time on scipy.stats and pandas, which few runs use.
    `benchmarks/nni_shortcuts.py` measures the gain.
    """
    library, functions = DEFERRED.get(module, ("sys", []))
    if library in sys.modules:
        yield
        return
    stand_in = sys.modules[library] = ModuleType(library)
    for function in functions:
        setattr(stand_in, function, partial(_call, library, function))
    try:
        yield
    finally:
        del sys.modules[library]
        vars(stand_in)["__getattr__"] = partial(_attribute, library)


# The decorators with which a repair swaps one of NNI's functions. They fail if it is missing.

Function = Callable[..., Any]


def _original(owner: Any, name: str) -> Function:
    if not hasattr(owner, name):
        raise ImportError(
            f"trialyard cannot patch {owner.__name__}.{name}, which is missing. It needs nni==3.0; "
            "set TRIALYARD_PATCHES=0 to run another version unrepaired."
        )
    return getattr(owner, name)


def replace(owner: Any) -> Callable[[Function], Function]:
    """Put the decorated function in the place of the owner's function of the same name."""

    def install(function: Function) -> Function:
        _original(owner, function.__name__)
        setattr(owner, function.__name__, function)
        return function

    return install


def wrap(owner: Any, name: str = "") -> Callable[[Function], Function]:
    """Replace a function as `replace` does, and give the new one the original as first argument."""

    def install(function: Function) -> Function:
        target = name or function.__name__
        original = _original(owner, target)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        setattr(owner, target, wrapper)
        return wrapper

    return install

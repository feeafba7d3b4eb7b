"""Repairs of `nni.nas`. They reach torch and Lightning only through the modules that they patch.

The docstring of each repair says what is wrong upstream.
"""

import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType

# NNI's module -> the functions in this package that repair it, as "file.function".
PATCHES: dict[str, list[str]] = {
    "nni.nas.evaluator.evaluator": ["lightning.execute_any_model"],
    "nni.nas.evaluator.pytorch.lightning": [
        "lightning.fit_any_model",
        "lightning.infer_classes",
        "lightning.translate_trainer_arguments",
        "lightning.survive_missing_onnx",
        "lightning.accept_both_packages",
        "lightning.score_every_row",
        "lightning.report_from_one_process",  # before those that renew or reuse the Trainer
        "supervised.report_every_run",
        "supervised.keep_the_best",
        "supervised.refuse_own_steps",
        "supervised.align_regression_targets",
        "supervised.take_several_loaders",
        "supervised.write_loadable_checkpoints",
        "lightning.start_each_use_fresh",
        "lightning.pass_on_interrupts",
        "supervised.keep_the_scored_model",
    ],
    "nni.nas.execution.engine": ["engines.wait_through_middleware"],
    "nni.nas.execution.sequential": [
        "engines.keep_first_final_result",
        "engines.give_up_on_failures",
    ],
    "nni.nas.execution.training_service": [
        "engines.keep_models",
        "engines.wake_on_events",
        "engines.notice_the_end",
        "engines.use_in_trials",
    ],
    "nni.nas.experiment.config.engine": ["engines.limit_the_whole_search"],
    "nni.nas.experiment.config.experiment": [
        "lifecycle.start_trials_warm",
        "lifecycle.accept_stored_configs",
        "engines.drop_unused_service",
    ],
    "nni.nas.experiment.experiment": [
        "strategies.tell_the_manager",
        "strategies.export_in_the_given_direction",
        "lifecycle.check_serialisation_first",
        "lifecycle.end_truthfully",
        "lifecycle.show_the_whole_space",
        "lifecycle.search_alone",
        "engines.pass_to_the_manager",
        "resume.save_the_config_whole",
        "resume.replace_the_old_manager",
        "resume.continue_from_history",
        "resume.refuse_another_evaluator",  # after the one above, which replaces what it wraps
        "supervised.keep_the_best_model",
    ],
    "nni.nas.nn.pytorch.base": ["lifecycle.import_quietly"],
    "nni.nas.oneshot.pytorch.differentiable": ["resume.order_architecture_weights"],
    "nni.nas.oneshot.pytorch.strategy": ["lightning.spare_the_evaluator", "strategies.refuse_enas"],
    "nni.nas.space.space": ["lifecycle.show_each_architecture"],
    "nni.nas.strategy.base": ["strategies.rank_models", "strategies.wait_without_polling"],
    "nni.nas.strategy.evolution": [
        "strategies.pick_the_best_parent",
        "strategies.survive_empty_population",
    ],
    "nni.nas.strategy.hpo": ["strategies.steer_the_tuner", "strategies.drive_the_tuner"],
    "nni.nas.strategy.rl": ["strategies.refuse_policy_rl"],
    "nni.nas.utils.serializer": ["resume.read_own_checkpoints"],
}


_GENERATOR = "nni.nas.nn.pytorch.layers"


class _FromMemory(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(sys.modules[_GENERATOR].code, self.path, "exec", dont_inherit=True)


def find_layers_spec(name: str) -> ModuleSpec | None:
    """Return a spec that loads NNI's generated mutable layers from memory.

    NNI writes that code into its package, and imports the file. A program that starts during the
    write reads half of it. If the writer is killed, the half stays and still passes as current.
    """
    path = str(sys.modules[_GENERATOR].nn_cache_file_path)
    return spec_from_file_location(name, path, loader=_FromMemory(name, path))

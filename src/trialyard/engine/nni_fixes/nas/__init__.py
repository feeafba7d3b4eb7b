"""Repairs of `nni.nas`. They reach torch and Lightning only through the modules they patch."""

# NNI's module -> the functions in this package that repair it, as "file.function".
PATCHES: dict[str, list[str]] = {
    "nni.nas.evaluator.evaluator": ["nni2.execute_any_model"],
    "nni.nas.evaluator.pytorch.lightning": [
        "nni2.fit_any_model",
        "nni2.infer_classes",
        "nni2.translate_trainer_arguments",
        "nni2.survive_missing_onnx",
        "lightning_package.accept_both_packages",
        "distributed.score_every_row",
        "distributed.report_from_one_process",  # before those that renew or reuse the Trainer
        "supervised.report_every_run",
        "supervised.keep_the_best",
        "supervised.refuse_own_steps",
        "supervised.align_regression_targets",
        "supervised.take_several_loaders",
        "supervised.write_loadable_checkpoints",
        "reuse.start_each_use_fresh",
        "reuse.pass_on_interrupts",
        "weights.keep_the_scored_model",
    ],
    "nni.nas.execution.engine": ["engine.wait_through_middleware"],
    "nni.nas.execution.sequential": [
        "sequential.keep_first_final_result",
        "sequential.give_up_on_failures",
    ],
    "nni.nas.execution.training_service": [
        "engine.keep_models",
        "engine.wake_on_events",
        "engine.notice_the_end",
        "import_path.use_in_trials",
    ],
    "nni.nas.experiment.config.engine": ["sequential.limit_the_whole_search"],
    "nni.nas.experiment.config.experiment": [
        "experiment.start_trials_warm",
        "experiment.accept_stored_configs",
        "sequential.drop_unused_service",
    ],
    "nni.nas.experiment.experiment": [
        "direction.tell_the_manager",
        "direction.export_in_the_given_direction",
        "experiment.check_serialisation_first",
        "experiment.end_truthfully",
        "experiment.show_the_whole_space",
        "lock.search_alone",
        "import_path.pass_to_the_manager",
        "resume.save_the_config_whole",
        "resume.replace_the_old_manager",
        "resume.continue_from_history",
        "identity.refuse_another_evaluator",  # after the one above, which replaces what it wraps
        "weights.keep_the_best_model",
    ],
    "nni.nas.nn.pytorch.base": ["experiment.import_quietly"],
    "nni.nas.oneshot.pytorch.differentiable": ["resume.order_architecture_weights"],
    "nni.nas.oneshot.pytorch.strategy": ["reuse.spare_the_evaluator", "strategies.refuse_enas"],
    "nni.nas.space.space": ["experiment.show_each_architecture"],
    "nni.nas.strategy.base": ["direction.rank_models", "strategies.wait_without_polling"],
    "nni.nas.strategy.evolution": [
        "direction.pick_the_best_parent",
        "strategies.survive_empty_population",
    ],
    "nni.nas.strategy.hpo": ["direction.steer_the_tuner", "strategies.drive_the_tuner"],
    "nni.nas.strategy.rl": ["strategies.refuse_policy_rl"],
    "nni.nas.utils.serializer": ["resume.read_own_checkpoints"],
}

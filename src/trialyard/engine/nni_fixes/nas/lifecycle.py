"""Repairs of how a NAS experiment starts and ends."""

import atexit
import contextlib
import json
import os
import shlex
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.files import FolderInUse
from trialyard.core.status import SearchStatus
from trialyard.engine.nni_fixes.hook import Function, replace, wrap
from trialyard.engine.nni_fixes.nas.engines import manager_get, manager_status, unwrap_engine
from trialyard.engine.nni_fixes.python_api import hide_traceback
from trialyard.results.folders import lock_experiment, write_last_status


def import_quietly(module: ModuleType) -> None:
    """Each import warns that torch may be unsupported: `torch.nn` has more than layers now."""
    warnings.filterwarnings("ignore", ".* not a nn.Module", module="nni.nas.nn.pytorch.layers")


def show_the_whole_space(module: ModuleType) -> None:
    """The web UI is not told of the evaluator's choices."""

    @replace(module.NasExperiment)
    def _send_space_to_nni_manager(self: Any) -> None:
        space = {}
        for label, mutable in self._exec_model_space.simplify().items():
            with contextlib.suppress(NotImplementedError, TypeError):  # it has no form in JSON
                space[label] = json.loads(json.dumps(mutable.as_legacy_dict()))
        self._update_experiment_profile("searchSpace", space)  # for show: no tuner reads it


def show_each_architecture(module: ModuleType) -> None:
    """The web UI looks for a model's choices under NNI 2's key, or else plots its pickles."""

    @wrap(module.SimplifiedModelSpace)
    def _dump(original: Function, self: Any) -> dict[str, Any]:
        return original(self) | ({"mutation_summary": self.sample} if self.sample else {})


def start_trials_warm(module: ModuleType) -> None:
    """Every trial starts a new Python, which imports torch and Lightning for several seconds."""

    @wrap(module.NasExperimentConfig)
    def _canonicalize(original: Function, self: Any, parents: list[Any]) -> None:
        launcher, given = (
            Path(sys.executable).with_name("trialyard-exec"),
            self._trial_command_params,
        )
        if getattr(self.training_service, "platform", None) == "local":
            python = launcher if launcher.exists() else sys.executable
            self._trial_command_params = {"python": shlex.quote(str(python)), **(given or {})}
        original(self, parents)
        self._trial_command_params = given


def accept_stored_configs(module: ModuleType) -> None:
    """NNI fills in the search space and the code folder, then refuses them as customised
    when `nnictl view` reads them back.
    """

    @wrap(module.NasExperimentConfig)
    def _canonicalize(original: Function, self: Any, parents: list[Any]) -> None:
        if not self.trial_command:  # only a stored config has one
            return original(self, parents)
        space, folder = self.search_space, self.trial_code_directory
        self.search_space, self.trial_code_directory = {}, Path.cwd()
        original(self, parents)
        self.search_space, self.trial_code_directory = space, folder


def _unsendable(nni: Any, value: Any, path: str) -> str | None:
    """Name the innermost argument that cannot be sent to a trial, and say why."""
    from nni.common.serializer import PayloadTooLarge

    try:
        nni.dump(value, pickle_size_limit=int(os.getenv("PICKLE_SIZE_LIMIT", 64 * 1024)))
    except Exception as error:
        if isinstance(value, list | tuple):
            parts = {f"{path}[{index}]": item for index, item in enumerate(value)}
        else:
            traced = "_nni_kwargs" in getattr(value, "__dict__", {}) or hasattr(value, "function")
            arguments = getattr(value, "trace_kwargs", {}) if traced else {}
            parts = {f"{path}.{name}": item for name, item in arguments.items()}
        inner = (_unsendable(nni, item, name) for name, item in parts.items())
        reason = "it is too large" if isinstance(error, PayloadTooLarge) else str(error)
        own = f"{path} ({type(value).__name__}) cannot be sent to a trial: {reason}"
        return next(filter(None, inner), own)
    return None


def check_serialisation_first(module: ModuleType) -> None:
    """A loader that cannot be serialised is found only once the manager runs,
    and the error does not say which argument it is.
    """

    @wrap(module.NasExperiment)
    def start(original: Function, self: Any, *args: Any, **options: Any) -> None:
        if getattr(self.evaluator, "checkpoints", None):
            raise InputError("every model of the search would resume from the same `checkpoints`")
        sends_trials = self._action != "view" and self._nni_manager_required()
        if sends_trials and (problem := _unsendable(module.nni, self.evaluator, "evaluator")):
            raise InputError(
                f"{problem}. Build data sets with nni.trace(TheClass)(...) from small arguments, "
                "and loaders with trialyard.evaluators.DataLoader."
            )
        original(self, *args, **options)


def end_truthfully(module: ModuleType) -> None:
    """`run` returns True whatever happened. The manager is never told that the strategy
    has finished or died, so it stays RUNNING.
    """

    def last_error(self: Any) -> str:
        errors = manager_get(self, "/check-status")["errors"]
        messages = [trial.get("message") for trial in manager_get(self, "/trial-jobs")]
        return next(filter(None, reversed(messages + errors)), "")

    @replace(module.NasExperiment)
    def _wait_completion(self: Any) -> bool:
        engine, status, cause = unwrap_engine(self._engine), SearchStatus.DONE, ""
        self._engine.wait_models()
        if self._nni_manager_required():
            if manager_status(engine) is SearchStatus.RUNNING:
                engine._channel.send_no_more_trial_jobs()
            while (status := manager_status(engine)) is SearchStatus.RUNNING:
                time.sleep(0.02)
            if status is SearchStatus.STOPPED:
                module._logger.warning("Experiment %s was stopped. It can be resumed.", self.id)
                return False
            cause = last_error(self)
        has_result = any(one.status == "trained" for one in engine.list_models())
        if status is SearchStatus.ERROR or not has_result:
            module._logger.error("The search failed. %s", cause or "No model was trained.")
            return False
        module._logger.info("Experiment is completed.")
        return True

    @wrap(module.NasExperiment)
    def _run_impl(original: Function, self: Any, *args: Any, **options: Any) -> bool | None:
        try:
            return original(self, *args, **options)
        except Exception:
            hide_traceback()
            if self._proc is not None or self._engine is not None:
                self.stop()
            raise


@contextlib.contextmanager
def _searching(folder: Path, action: str) -> Iterator[None]:
    """Hold the experiment's lock and record how the search ends, as a manager would."""
    if action == "view":
        yield
        return
    with lock_experiment(folder):
        write_last_status(folder, SearchStatus.RUNNING)
        try:
            yield
        except Exception:
            write_last_status(folder, SearchStatus.ERROR)
            raise
        write_last_status(folder, SearchStatus.DONE)


def search_alone(module: ModuleType) -> None:
    """Two scripts with one id write over each other's checkpoints. A manager holds the folder's
    lock; without one the script does, while it searches."""

    @wrap(module.NasExperiment)
    def start(original: Function, self: Any, *args: Any, **options: Any) -> None:
        is_extra_rank = os.environ.get("LOCAL_RANK", "0") != "0"  # DDP runs the script again
        self._was_refused = False
        try:
            with contextlib.ExitStack() as held:
                if not (self._nni_manager_required() or is_extra_rank):
                    held.enter_context(_searching(self._checkpoint_directory.parent, self._action))
                original(self, *args, **options)
        except FolderInUse:
            self._was_refused = self._engine is None
            hide_traceback()
            raise

    @wrap(module.NasExperiment)
    def stop(original: Function, self: Any) -> None:
        if getattr(self, "_was_refused", False):  # the checkpoint and the entry are the other's
            return atexit.unregister(self.stop)
        original(self)

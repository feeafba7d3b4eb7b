"""Call shapes that NNI 2's evaluators took and NNI 3's refuse."""

from types import ModuleType
from typing import Any

from trialyard.engine.nni_fixes.tools import Function, replace, wrap


def execute_any_model(module: ModuleType) -> None:
    """`_execute` took the model itself; now it takes only a sampled model space."""

    @wrap(module.Evaluator)
    def _execute(original: Function, self: Any, model: Any) -> Any:
        return original(self, model) if hasattr(model, "executable_model") else self.evaluate(model)


def fit_any_model(module: ModuleType) -> None:
    """`fit` refuses a model class or a function that returns a model, and warns when called."""

    @wrap(module.LightningModule)
    def set_model(original: Function, self: Any, model: Any) -> None:
        builds_a_model = callable(model) and not isinstance(model, module.nn.Module)
        original(self, model() if builds_a_model else model)

    @replace(module.Lightning.__wrapped__)
    def fit(self: Any, model: Any) -> Any:
        return self.evaluate(model)


def infer_classes(module: ModuleType) -> None:
    """`num_classes` is required, though accuracy over all samples does not depend on it."""

    @wrap(module.ClassificationModule.__wrapped__)
    def __init__(
        original: Function, self: Any, *args: Any, num_classes: int | None = None, **options: Any
    ) -> None:
        original(self, *args, num_classes=num_classes or 2, **options)
        if num_classes is None:
            accuracy = module.torchmetrics.classification.MulticlassAccuracy
            self.metrics["acc"] = accuracy(average="micro")


def translate_trainer_arguments(module: ModuleType) -> None:
    """Lightning 2 removed Trainer arguments that most NNI 2 scripts pass."""

    @wrap(module.Trainer)
    def __init__(original: Function, self: Any, **options: Any) -> None:
        if "gpus" in options:
            gpus = options.pop("gpus")
            if gpus in (None, 0, "0", []):
                options.setdefault("accelerator", "cpu")
            else:
                options.update(accelerator="gpu", devices=gpus)
        if (rate := options.pop("progress_bar_refresh_rate", None)) is not None:
            options["enable_progress_bar"] = rate > 0
        if "weights_summary" in options:
            options["enable_model_summary"] = options.pop("weights_summary") is not None
        if "checkpoint_callback" in options:
            options["enable_checkpointing"] = bool(options.pop("checkpoint_callback"))
        for without_successor in ("auto_select_gpus", "flush_logs_every_n_steps"):
            options.pop(without_successor, None)
        original(self, **options)


def survive_missing_onnx(module: ModuleType) -> None:
    """A failed `export_onnx` is meant to be a warning, but a missing package ends the training."""

    @wrap(module.LightningModule)
    def to_onnx(original: Function, self: Any, *args: Any, **options: Any) -> Any:
        try:
            return original(self, *args, **options)
        except ImportError as error:
            raise RuntimeError(str(error)) from error  # the kind that NNI turns into a warning

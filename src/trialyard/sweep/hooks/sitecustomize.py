"""Has an adapter wrap each tracking library as the user's program imports it.

Python runs this file at its start, which must stay quick. It leaves the import path as it would
be without us, and then runs the user's own `sitecustomize`.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PRIVATE_NAME = "_trialyard"  # of our package here; the libraries beside it are for our Python
# A library's module -> the module of `sweep` and the function that wraps it.
_ADAPTERS = {
    "torch.utils.tensorboard.writer": "hooks.trackers:wrap_tensorboard",
    "tensorboardX.writer": "hooks.trackers:wrap_tensorboard",
    "wandb": "hooks.trackers:wrap_wandb",
    "mlflow.tracking.client": "hooks.trackers:wrap_mlflow",
}
if sys.version_info >= (3, 10):
    for _name in ("lightning.pytorch", "pytorch_lightning"):
        _ADAPTERS[_name] = "lightning_callback:wrap_lightning"

TYPE_CHECKING = False  # importing typing would slow every start
if TYPE_CHECKING:
    from typing import Any


class _Finder:
    """Finds a library as the other finders do, and wraps it once it has loaded."""

    is_searching = False  # another library's finder may ask all finders in turn, as we do

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _ADAPTERS or self.is_searching:
            return None
        self.is_searching = True
        try:
            finders = [one for one in sys.meta_path if hasattr(one, "find_spec")]
            spec = next(filter(None, (one.find_spec(name, path, target) for one in finders)), None)
        finally:
            self.is_searching = False
        if spec and spec.origin and hasattr(spec.loader, "exec_module"):
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_wrap(module: "Any") -> None:
                execute(module)
                if module.__name__ == name:  # one loader may serve a whole archive
                    _adapter_for(name)(module)

            loader.exec_module = execute_and_wrap
        return spec


def _adapter_for(library: str) -> "Any":
    module, _, function = _ADAPTERS[library].partition(":")
    return getattr(__import__(f"{_PRIVATE_NAME}.sweep.{module}", fromlist=[function]), function)


def _install() -> None:
    # Empty packages, since their own `__init__` files need our Python.
    root = os.path.dirname(os.path.dirname(_FOLDER))
    for package in ("", ".sweep", ".evaluators"):
        module = sys.modules[_PRIVATE_NAME + package] = type(sys)(_PRIVATE_NAME + package)
        module.__path__ = [root + package.replace(".", os.sep)]
    sys.meta_path.insert(0, _Finder())


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if folder != _FOLDER]
    if sys.version_info >= (3, 8):
        _install()
    _this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = _this  # the user has none

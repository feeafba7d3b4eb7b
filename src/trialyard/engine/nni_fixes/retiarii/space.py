"""NNI 2's decorators for a model space, which NNI 3 replaced with base classes."""

import json
from pathlib import Path
from typing import Any

from nni.mutable import label_scope
from nni.nas.nn.pytorch import base
from nni.nas.space import model_context


class _NumberedLabels(base.strict_label_scope):
    """A given label stays as it is, and the others are `model_1` and so on."""

    def next_label(self) -> str:
        return f"model_{label_scope.next_label(self)}"


class _Space(base.ModelSpace, disable_init_wrapper=True):  # type: ignore[call-arg]
    def __new__(cls, *args: Any, **options: Any) -> Any:
        space = super().__new__(cls, *args, **options)
        space._label_scope = _NumberedLabels("model")
        return space


def model_wrapper(kind: type) -> type:
    return _derive(kind, _Space)


def basic_unit(kind: type, basic_unit_tag: bool = True) -> type:
    """Its arguments may be choices."""
    return _derive(kind, base.ParametrizedModule)


def _derive(kind: Any, parent: type) -> type:
    """In place, since `super(Net, self).__init__()` would never end in a subclass named Net."""
    if not issubclass(kind, base.nn.Module):
        raise TypeError(f"{kind.__name__} must be a subclass of torch.nn.Module")
    if kind.__module__.startswith("torch."):  # others use that class too
        return type(kind.__name__, (parent, kind), {}, wraps=kind)
    if not issubclass(kind, parent):
        kind.__bases__ = (*(one for one in kind.__bases__ if one is not base.nn.Module), parent)
        super(kind, kind).__init_subclass__()
    return kind


def fixed_arch(fixed_arch: str | Path | dict[str, Any], verbose: bool = True) -> Any:
    """A context in which a space builds this architecture, given as a dict or a JSON file."""
    is_file = isinstance(fixed_arch, str | Path)
    return model_context(json.loads(Path(str(fixed_arch)).read_bytes()) if is_file else fixed_arch)

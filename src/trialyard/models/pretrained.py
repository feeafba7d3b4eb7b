"""A network from timm with a new last layer. Building one downloads nothing."""

import re
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from trialyard.core.errors import InputError, TrialyardError, install_command, suggest
from trialyard.core.process import cache_folder
from trialyard.data.download import ask_relay
from trialyard.models.architectures import image_shape


class Pretrained(nn.Module):
    """A timm `architecture` on pixels in 0..1. Its weights are random until `fetch_weights`."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, in_shape: tuple[int, ...], outputs: int, architecture: str = "resnet18.a1_in1k"
    ) -> None:
        super().__init__()
        image_shape("pretrained", in_shape)
        self.architecture = timm_name(architecture)
        self.body = _timm().create_model(self.architecture, num_classes=0)
        features = getattr(self.body, "head_hidden_size", self.body.num_features)
        self.head = nn.Linear(features, outputs)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(self.body.pretrained_cfg[name]).view(-1, 1, 1))

    def features(self, images: Tensor) -> Tensor:
        return self.body((images - self.mean) / self.std)  # grey broadcasts to three channels

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def fetch_weights(self) -> None:
        """Fill the body with its published weights, from Hugging Face's hub or its cache."""
        try:
            published = _timm().create_model(
                self.architecture,
                pretrained=True,
                pretrained_cfg_overlay=_weights_from_relay(self.architecture),
                num_classes=0,
            )
        except Exception as error:  # the hub's client has errors of many kinds
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise TrialyardError(
                f"cannot get the weights of {self.architecture}: {reason}"
            ) from None
        self.body.load_state_dict(published.state_dict())


def _weights_from_relay(architecture: str) -> dict[str, Any] | None:
    """On a Ray node, return timm's settings for the weights that the manager sent."""
    name = f"timm/{architecture}"
    path = cache_folder() / "downloads" / name / "model.safetensors"
    if path.exists() or ask_relay(name, path):
        return {"file": str(path), "custom_load": False}
    return None


def timm_name(typed: str) -> str:
    """Return the full name in timm's registry. Refuse any other, which might name a host."""
    timm = _timm()
    name = re.sub(r"^(hf[-_]hub:)?timm/", "", typed.strip().lower())
    known = timm.list_pretrained()
    if name not in known and timm.is_model_pretrained(name):
        name = f"{name}.{timm.get_pretrained_cfg(name).tag}".removesuffix(".None")
    if name not in known:
        hint = suggest(name, known)
        hint = hint if hint.startswith("did") else "timm.list_pretrained() lists them"
        raise InputError(f"timm has no pretrained network {typed!r}; {hint}")
    return name


def published_settings(architecture: str) -> Any:
    """Return timm's record of how the network was trained, such as its `input_size`."""
    return _timm().get_pretrained_cfg(architecture)


def _timm() -> ModuleType:
    try:
        import timm
    except ImportError:
        raise TrialyardError(
            f"a pretrained network needs timm; run: {install_command('pretrained')}"
        ) from None
    return timm

"""The stored form of a fitted thing that is nothing but arrays."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
import safetensors.numpy


@dataclass
class Arrays:
    """A dataclass of arrays, which is stored as safetensors."""

    suffix: ClassVar[str]

    def dump(self) -> bytes:
        arrays = {one.name: np.array(getattr(self, one.name), order="C") for one in fields(self)}
        return safetensors.numpy.save(arrays)

    @classmethod
    def parse(cls, content: bytes) -> Self:
        arrays: dict[str, Any] = safetensors.numpy.load(content)
        return cls(**arrays)

"""Boosted trees, in their libraries' own formats. Each library loads only if it is needed."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from trialyard.tables.features import Features


@dataclass
class LightGBMModel:
    suffix = "lightgbm.txt"
    booster: Any
    is_binary: bool  # LightGBM 4.6 does not tell this of a model that it read from a text

    def outputs(self, features: Features) -> np.ndarray:
        outputs = self.booster.predict(features.with_words(), num_threads=1)
        if self.is_binary:
            return np.column_stack([1 - outputs, outputs])
        return outputs.reshape(len(features), -1)

    def dump(self) -> bytes:
        return self.booster.model_to_string().encode()

    @classmethod
    def parse(cls, content: bytes) -> Self:
        import lightgbm

        return cls(lightgbm.Booster(model_str=content.decode()), b"\nobjective=binary" in content)


@dataclass
class CatBoostModel:
    """As a table of version 2 has it. Later ones have `SymmetricTrees`."""

    suffix = "catboost.cbm"
    model: Any

    @staticmethod
    def pool(features: Features, **more: Any) -> Any:
        import catboost
        import pandas as pd

        numbers, count = features.numbers.shape[1], features.codes.shape[1]
        if not count:
            return catboost.Pool(features.numbers.copy(), thread_count=1, **more)
        parts = pd.DataFrame(features.numbers), pd.DataFrame(features.codes)
        categories = list(range(numbers, numbers + count))
        frame = pd.concat(parts, axis=1, ignore_index=True)
        return catboost.Pool(frame, cat_features=categories, thread_count=1, **more)

    def outputs(self, features: Features) -> np.ndarray:
        is_class = self.model.get_all_params()["loss_function"] in ("Logloss", "MultiClass")
        kind = "Probability" if is_class else "RawFormulaVal"
        outputs = self.model.predict(self.pool(features), kind, thread_count=1)
        return outputs.reshape(len(features), -1)

    @classmethod
    def parse(cls, content: bytes) -> Self:
        import catboost

        return cls(catboost.CatBoost().load_model(blob=content))

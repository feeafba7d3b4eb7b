"""Evaluators: one object trains and scores a model directly, under a tuner, or in NAS."""

from typing import TYPE_CHECKING

from trialyard.core.imports import export_lazily

if TYPE_CHECKING:
    from nni.nas.evaluator.pytorch import DataLoader, Lightning, LightningModule, Trainer

    from trialyard.evaluators.functional import FunctionalEvaluator
    from trialyard.evaluators.report import Report
    from trialyard.evaluators.supervised import Classification, Regression

__all__ = [
    "Classification",
    "DataLoader",
    "FunctionalEvaluator",
    "Lightning",
    "LightningModule",
    "Regression",
    "Report",
    "Trainer",
]

export_lazily(
    __name__,
    {
        "Classification": ".supervised",
        "DataLoader": "nni.nas.evaluator.pytorch",
        "FunctionalEvaluator": ".functional",
        "Lightning": "nni.nas.evaluator.pytorch",
        "LightningModule": "nni.nas.evaluator.pytorch",
        "Regression": ".supervised",
        "Report": ".report",
        "Trainer": "nni.nas.evaluator.pytorch",
    },
)

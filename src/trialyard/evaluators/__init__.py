"""Evaluators: one object trains and scores a model directly, under a tuner, or in NAS."""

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

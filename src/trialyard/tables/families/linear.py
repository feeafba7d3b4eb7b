"""Linear models: of the numbers and categories, or of the words too."""

import warnings
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import LinearSVC

from trialyard.tables.encoder import Scaling
from trialyard.tables.families.base import (
    Family,
    FitJob,
    Fitted,
    Positive,
    Rows,
    affordable_rows,
    fit_temperature,
)
from trialyard.tables.learners import SCALINGS, LinearModel

ITERATIONS = 200
FIRST_ROWS = 1000
NEVER = -30  # the score of a class that training lacked


class Linear(Family):
    """Logistic or ridge regression."""

    l2: Positive = 1.0
    scaling: Scaling = "plain"

    def fit(self, job: FitJob) -> Fitted:
        rows = affordable_rows(job, lambda some: self._fit(some, job), FIRST_ROWS)
        return Fitted([self._fit(fold.train[:rows], job) for fold in job.folds], rows, ITERATIONS)

    def _fit(self, rows: Rows, job: FitJob) -> LinearModel:
        logistic = LogisticRegression(C=1 / self.l2, max_iter=ITERATIONS)
        inputs = rows.features.dense(self.scaling)
        if not job.classes:
            return _fitted(Ridge(self.l2), inputs.astype(float), rows, job, self.scaling)
        return _fitted(logistic, inputs, rows, job, self.scaling)


class Words(Linear):
    """A support vector machine or a ridge regression on TF-IDF, beside the other features."""

    scaling: Scaling = "squashed"
    others: Positive = 0.5  # the length of a row's other features, where its words have 1

    def fit(self, job: FitJob) -> Fitted:
        fitted = super().fit(job)
        if job.classes:
            fit_temperature(fitted.learners, job)
        return fitted

    def _fit(self, rows: Rows, job: FitJob) -> LinearModel:
        dense = rows.features.dense(self.scaling)
        scale = self.others / (np.sqrt((dense**2).sum(1).mean()) or 1)
        inputs = sparse.hstack([sparse.csr_matrix(dense * scale), rows.features.words], "csr")
        machine = LinearSVC(C=0.5 / self.l2, tol=0.05, max_iter=ITERATIONS, random_state=job.seed)
        estimator = machine if job.classes else Ridge(self.l2, tol=1e-3)
        model = _fitted(estimator, inputs, rows, job, self.scaling)
        model.weights[: dense.shape[1]] *= scale
        return model


def _fitted(estimator: Any, inputs: Any, rows: Rows, job: FitJob, scaling: Scaling) -> LinearModel:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        estimator.fit(inputs, rows.targets, sample_weight=rows.weights)
    weights = np.zeros((inputs.shape[1], job.classes or 1), np.float32)
    bias = np.full(job.classes or 1, NEVER, np.float32)
    present = estimator.classes_ if job.classes else [0]
    bias[present] = 0
    scored = present[1:] if len(present) == 2 else present  # of two classes, the first scores 0
    weights[:, scored], bias[scored] = np.atleast_2d(estimator.coef_).T, estimator.intercept_
    return LinearModel(SCALINGS.index(scaling), weights, bias)

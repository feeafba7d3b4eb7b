"""Where a model errs, from what its bundle stores. No model is loaded."""

import math
from pathlib import Path
from typing import Any

from trialyard.core.errors import InputError
from trialyard.core.files import MODEL_FOLDER
from trialyard.models.bundles.diagnostics import (
    Confusion,
    Pictured,
    read_diagnostics,
    read_mistakes,
)
from trialyard.models.bundles.folder import Exported
from trialyard.models.bundles.manifest import Manifest, read_manifest
from trialyard.results.experiment import Experiment
from trialyard.results.records import TrialRecord

MOST_CLASSES = 20  # in a matrix that can still be read
MOST_MISTAKES = 6


def manifest_of(trial: TrialRecord) -> Manifest | None:
    try:
        return read_manifest(trial.folder / MODEL_FOLDER, verify=False)
    except InputError:
        return None


def mistakes_of(
    experiment: Experiment, bundle: Exported | None, best: TrialRecord | None
) -> list[Pictured]:
    """Of the trial that trained the exported network, or else of the best."""
    if bundle and (origin := bundle.manifest.trial):
        best = next((trial for trial in experiment.trials if trial.id == origin.id), None)
    return read_mistakes(best.folder) if best else []


def errors_of(folder: Path | None) -> dict[str, Any]:
    """The `confusion` or the `residuals` of a bundle, or of the model in a trial's folder."""
    found = read_diagnostics(folder) if folder else None
    if isinstance(found, Confusion):
        return {"confusion": confusion_of(found)}
    if not found or not found.actual:
        return {}
    residuals = [
        actual - guess for actual, guess in zip(found.actual, found.predicted, strict=True)
    ]
    sizes = sorted(map(abs, residuals))
    return {
        "residuals": {
            "predicted": found.predicted,
            "residuals": residuals,
            "rmse": math.hypot(*residuals) / math.sqrt(len(residuals)),
            "mae": sum(sizes) / len(sizes),
            "median": sizes[math.ceil(0.5 * len(sizes)) - 1],
            "ninetieth": sizes[math.ceil(0.9 * len(sizes)) - 1],
        }
    }


def confusion_of(found: Confusion) -> dict[str, Any]:
    """Of many classes, those that are mistaken most often."""
    counts, names, indices = found.counts, found.classes, range(len(found.classes))
    shown = sorted(sorted(indices, key=lambda i: counts[i][i] - sum(counts[i]))[:MOST_CLASSES])
    mistakes = [(counts[i][j], names[i], names[j]) for i in indices for j in indices if i != j]
    mistakes.sort(key=lambda mistake: -mistake[0])
    return {
        "classes": [names[i] for i in shown],
        "rows": [([counts[i][j] for j in shown], sum(counts[i])) for i in shown],
        "chosen": [sum(row[i] for row in counts) for i in shown],
        "all_classes": len(names),
        "correct": sum(counts[i][i] for i in indices),
        "total": sum(map(sum, counts)),
        "mistakes": [mistake for mistake in mistakes[:MOST_MISTAKES] if mistake[0]],
    }

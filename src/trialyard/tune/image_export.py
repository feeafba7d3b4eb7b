"""After a search on images, exports the best network."""

import math
from dataclasses import replace
from pathlib import Path

from trialyard.core.layout import MODEL_FOLDER
from trialyard.results.experiment import Experiment
from trialyard.results.records import TrialRecord, flattened
from trialyard.serving.export import export
from trialyard.text import assignments, brief


def export_network(experiment: Experiment, folder: Path) -> list[str]:
    first = experiment.best()
    tied = [one for one in experiment.trials if one.succeeded and one.score == first.score]
    best = min(tied, key=_doubt)
    manifest = export(replace(experiment, trials=[best]), folder, overwrite=True)
    tie = ""
    if best is not first:
        tie = f" (trial {first.number} ties, but is shorter or has more loss)"
    return [
        f"Best: trial {best.number}, score {brief(best.score)}{tie}",
        f"  {assignments(flattened(best.parameters))}",
        *(f"  {split}: {assignments(scores)}" for split, scores in manifest.scores.items()),
    ]


def _doubt(trial: TrialRecord) -> tuple[bool, float, float]:
    """Few validation images make many ties, and the first of them is seldom the best network."""
    is_gone = not (trial.folder / MODEL_FOLDER).exists()
    return is_gone, -trial.parameters.get("seconds", 0), trial.metrics.get("val_loss", math.inf)

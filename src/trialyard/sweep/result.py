"""What `optimize` returns."""

import html
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trialyard.core.files import OUTPUT
from trialyard.core.text import assignments, brief
from trialyard.results.experiment import Experiment
from trialyard.sweep.function_space import Space

if TYPE_CHECKING:
    import pandas as pd

SHOWN_TRIALS = 5


@dataclass(frozen=True)
class Best:
    number: int
    parameters: dict[str, Any]  # as the function got them
    score: float
    metrics: dict[str, Any] = field(repr=False)
    folder: Path = field(repr=False)  # with the files that it saved


class Result:
    """`best` is None if no trial has finished within the limits. `front` is a part of `trials`."""

    def __init__(self, experiment: Experiment, space: Space) -> None:
        from trialyard.results.formats import as_frame  # no trial should wait for pandas

        self.id: str = experiment.id
        self.trials: pd.DataFrame = as_frame(experiment)
        on_front = self.trials["id"].isin([trial.id for trial in experiment.front()])
        self.front: pd.DataFrame = self.trials[on_front].reset_index(drop=True)
        self.best: Best | None = None
        self._lines = [experiment.headline()]
        self._shown = (
            self.front if len(experiment.objective.goals) > 1 else self.trials[:SHOWN_TRIALS]
        )
        if problem := experiment.why_no_best():
            self._lines.append(problem)
        else:
            best = experiment.best()
            assert best.score is not None
            folder = best.folder / OUTPUT
            parameters = space.values(best.parameters, folder)
            self.best = Best(best.number, parameters, best.score, best.metrics, folder)
            values = assignments(best.parameters)
            self._lines.append(f"Best: trial {best.number}, score {brief(best.score)}, {values}")

    def __repr__(self) -> str:
        return "\n".join(self._lines)

    def _repr_html_(self) -> str:
        shown = self._shown.drop(columns=["id", "curve", "error"])
        lines = "<br>".join(map(html.escape, self._lines))
        return f"<p>{lines}</p>{shown.to_html(index=False)}"

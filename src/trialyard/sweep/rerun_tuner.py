"""The tuner of `trialyard rerun`. Stored configs name this class and its arguments."""

from typing import Any

from nni.tuner import Tuner


class RerunTuner(Tuner):
    """Cycles through `points`. Each round has the next seed, which `seed_parameters` get too."""

    def __init__(
        self,
        points: list[Any],
        first_seed: int,
        seed_parameters: list[str],
        origin: dict[str, Any] | None = None,
        **goal: Any,
    ) -> None:
        """Store the points. Their `origin` and the `goal` are for the config's readers."""
        super().__init__()
        self.optimize_mode = goal["optimize_mode"]
        self._points, self._first_seed, self._seed_names = points, first_seed, seed_parameters

    def generate_parameters(self, parameter_id: int, **_: Any) -> Any:
        # Ids count from 0, as trials' numbers do, and go on counting when a search resumes.
        round_, place = divmod(parameter_id, len(self._points))
        return self._points[place] | dict.fromkeys(self._seed_names, self._first_seed + round_)

    def update_search_space(self, search_space: Any) -> None:
        """Do nothing, since the points are fixed."""

    def receive_trial_result(self, *_: Any, **__: Any) -> None:
        """Do nothing, since no result changes the points."""

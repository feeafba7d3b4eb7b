"""A search's own time, which stands still while the search is stopped."""

from dataclasses import dataclass

from trialyard.results.experiment import Experiment

PAUSE_SECONDS = 60  # a shorter time with no trial running counts as search


@dataclass(frozen=True)
class Clock:
    start: float
    pauses: tuple[tuple[float, float], ...]

    @classmethod
    def of(cls, experiment: Experiment) -> "Clock":
        spans = sorted(span for trial in experiment.trials for span in trial.spans)
        start = busy_until = experiment.started or (spans[0][0] if spans else 0)
        pauses = []
        for begin, end in spans:
            if begin - busy_until > PAUSE_SECONDS:
                pauses.append((busy_until, begin))
            if end > busy_until:
                busy_until = end
        return cls(start, tuple(pauses))

    def at(self, when: float) -> float:
        """The seconds of search until this time.time()."""
        paused = sum(min(when, end) - begin for begin, end in self.pauses if begin < when)
        return round(max(0, when - self.start - paused), 3)


def search_clock(experiment: Experiment) -> dict[str, float]:
    """For each trial, the seconds of search until it ended."""
    clock = Clock.of(experiment)
    return {one.id: clock.at(one.ended) for one in experiment.trials if one.ended is not None}

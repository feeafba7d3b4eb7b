"""Counts what the manager has asked of the tuner, and knows when the tuner has nothing left.

A refusal may be for good or only until more results are in, so any news earns a new request.
"""

from dataclasses import dataclass


@dataclass
class Demand:
    requested: int = 0  # trials that were asked for and have not come
    news: int = 0  # counts the events that may change the tuner's mind
    asked_at: int = -1  # the news that the tuner had at the last request
    refused_at: int = -1
    awaits_echo: bool = False
    has_ended: bool = False  # an architecture search says so when its strategy has

    @property
    def is_refused(self) -> bool:
        """Whether the tuner has refused with everything known to it."""
        return self.has_ended or (not self.awaits_echo and self.refused_at == self.news)

    def raise_to(self, wanted: int) -> int:
        """Return how many more trials to ask for."""
        if wanted <= self.requested or self.awaits_echo or self.is_refused:
            return 0
        more, self.requested, self.asked_at = wanted - self.requested, wanted, self.news
        return more

    def on_delivery(self) -> None:
        self.requested, self.has_ended = max(0, self.requested - 1), False

    def on_echo(self) -> None:
        """The echo of a ping shows that every request before it is answered."""
        self.awaits_echo, self.requested, self.refused_at = False, 0, self.asked_at

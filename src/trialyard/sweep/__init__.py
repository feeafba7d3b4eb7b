"""Searches over a user's own command or function, each written as an ordinary NNI experiment."""

from trialyard.errors import TrialyardError


class NoMetric(TrialyardError):
    """A trial ran to its end, but never gave the score."""

    exit_code = 65

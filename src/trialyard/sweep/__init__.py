"""Searches over a user's own command or function, each written as an ordinary NNI experiment.

`search` starts them. A trial of a command runs in `command_trial` and reads its score with
`output`. A trial of a function runs in `function_trial`. Both work in a `workspace` of their own.
"""

from trialyard.core.errors import TrialyardError

TRIAL_DIR = "{trial_dir}"  # stands for the folder of a trial's own files
REPEAT = "repeat"  # the folder that a repeated trial writes to, which spares the trial's own files
SETTINGS = "settings"  # in a trial's folder; it holds the settings file with the trial's values
STOPPED_THE_SEARCH = "it had to stop the search"  # stored as the cause of a trial's end


class NoMetric(TrialyardError):
    """A trial ran to its end, but never gave the score."""

    exit_code = 65


class SearchMustStop(TrialyardError):
    """A trial has found that no result of this search could be trusted. Each argument is a line."""

    exit_code = 66

    def __init__(self, *lines: str) -> None:
        super().__init__("\n".join(lines))


class UnclearScore(SearchMustStop):
    """The output of a program can be read in several ways that give different scores."""

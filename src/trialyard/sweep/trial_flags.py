"""The flags of `command_trial` and `function_trial`, which stored configs hold."""

import argparse
import functools
import os

from trialyard.core.objective import Direction
from trialyard.engine.backends.warm import worker
from trialyard.engine.backends.warm.client import dial
from trialyard.sweep.command import Command
from trialyard.sweep.scoring import LAST, Scorer

UNBUFFERED = {"PYTHONUNBUFFERED": "1"}


@functools.cache  # the warm server parses them, and its forks find them parsed
def parse_flags(*arguments: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="One trial of `sweep` or `optimize`.")
    parser.add_argument("--metric", required=True, action="append", help="the score first")
    parser.add_argument("--direction", default=Direction.MAXIMIZE, help="of the score")
    parser.add_argument("--score", default=LAST, help="the value of the curve that counts")
    parser.add_argument("--progress", help="the metric that is a share of the training")
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    parser.add_argument("--pattern")
    parser.add_argument("--distributed", action="store_true", help="it starts several ranks")
    parser.add_argument(worker.FLAG, action="store_true", help="it stays for further trials")
    parser.add_argument("words", nargs="+", help="the command, or the function's file")
    return parser.parse_args(arguments)


def scorer_of(flags: argparse.Namespace) -> Scorer:
    return Scorer(flags.metric[0], flags.score, flags.direction)


def load_function(arguments: list[str]) -> bool:
    """Return whether the libraries that one trial imports may be loaded for the next."""
    from trialyard.sweep import pickling  # which a sweep has no use for

    pickling.load(path := parse_flags(*arguments).words[0])
    return not pickling.may_change_imports(path)


def warm_up(arguments: list[str]) -> None:
    """Have the script's own server load its libraries while the tuner is still starting."""
    words = parse_flags(*arguments).words
    if (start := Command(words).python_arguments) is not None:
        dial(words[start:], os.environ | UNBUFFERED)[0].close()

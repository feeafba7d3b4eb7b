"""Finds a `{lr}` in a trialCommand, which NNI would pass to the script as it stands."""

import contextlib
import itertools
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trialyard.engine.config.findings import Findings

SWEEP = "trialyard.sweep.command_trial"  # fills in its own
WITH_OWN_BRACES = {"awk", "gawk", "mawk", "jq", "sed", "perl", "xargs", "parallel", "git", "curl"}
_PLACEHOLDER = re.compile(r"(?<![$\\{])\{([^\W\d][\w.-]*)(?::[\d.]*[defg])?\}")


def check_placeholders(config: dict[str, Any], findings: Findings) -> None:
    """Within a longer value only a parameter's name counts, as a script may take a template."""
    service, space = config.get("trainingService"), config.get("searchSpace")
    command = (config | (service if isinstance(service, dict) else {})).get("trialCommand", "")
    for word in _arguments(command):
        for found in _PLACEHOLDER.finditer(word):
            is_whole_value = found[0] == word.rpartition("=")[2]
            is_parameter = isinstance(space, dict) and found[1] in space
            if is_whole_value or is_parameter:
                return findings.error(
                    "trialCommand",
                    f"nothing fills in {found[0]}; have the script call nni.get_next_parameter(), "
                    "or tune it unedited with `trialyard sweep`",
                )
    return None


def _arguments(command: str) -> Iterator[str]:
    """Without those that are code."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    with contextlib.suppress(ValueError):  # anything but plain commands is left to the shell
        for _, group in itertools.groupby(lexer, lambda word: word in ("|", "||", "&&", ";", "&")):
            words = list(group)
            if SWEEP not in words and WITH_OWN_BRACES.isdisjoint(Path(one).name for one in words):
                for before, word in itertools.pairwise(["", *words]):
                    is_code = before == "-c" and not _PLACEHOLDER.fullmatch(word)
                    if not is_code and not re.search(r"\s", word):
                        yield word

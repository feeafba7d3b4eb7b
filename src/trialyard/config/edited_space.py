"""Checks a new search space for a running experiment.

The manager runs this module, with the config on stdin, for a space from the web UI.
"""

import json
import sys
from typing import Any

from trialyard.config.algorithms import check_space
from trialyard.config.findings import Findings
from trialyard.core.space import has_one_point
from trialyard.errors import InputError


def check_edited_space(space: Any, config: dict[str, Any], findings: Findings) -> None:
    if config.get("experimentType") != "nas":
        check_space(space, config.get("tuner") or {}, findings)
    findings.raise_errors()


if __name__ == "__main__":
    edited = json.load(sys.stdin)
    try:
        check_edited_space(edited.get("searchSpace"), edited, Findings("the new space"))
    except InputError as error:
        sys.exit(str(error))
    space = edited["searchSpace"]  # with bounds in quotes now numbers
    print(json.dumps({"space": space, "needsParameters": not has_one_point(space)}))

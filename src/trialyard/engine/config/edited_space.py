"""Checks a new search space for a running experiment."""

from typing import Any

from trialyard.engine.config.algorithms import check_space
from trialyard.engine.config.findings import Findings


def check_edited_space(space: Any, config: dict[str, Any], findings: Findings) -> None:
    if config.get("experimentType") != "nas":
        check_space(space, config.get("tuner") or {}, findings)
    findings.raise_errors()

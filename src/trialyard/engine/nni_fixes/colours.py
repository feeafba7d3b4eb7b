"""A repair of NNI's messages on stdout."""

import os
import re
from types import ModuleType
from typing import Any

from trialyard.engine.nni_fixes.tools import Function, wrap


def only_on_terminals(log: ModuleType) -> None:
    """NNI writes colour codes into files and pipes too."""

    @wrap(log._StdoutFormatter, "formatMessage")
    def format_message(original: Function, *args: Any) -> Any:
        line = original(*args)
        return line if os.isatty(1) else re.sub(r"\x1b\[\d+m", "", line)

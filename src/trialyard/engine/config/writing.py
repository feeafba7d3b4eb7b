"""Writes a config so that it is read back unchanged."""

import math
import re
import shlex
from collections.abc import Sequence
from typing import Any

import yaml

from trialyard.engine.config.cluster import Cluster

TUNER, ASSESSOR = "trialyard.search.Tuner", "trialyard.search.Assessor"


class _Dumper(yaml.SafeDumper):
    """PyYAML writes YAML 1.1, where `1e3` is text without quotes. Configs are read as 1.2."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "'" if re.match(r"[-+.\d]", data) else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def as_yaml(config: dict[str, Any]) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)


def trial_command(module: str, arguments: Sequence[str], cluster: Cluster | None) -> str:
    flags = cluster.flags() if cluster else []
    return shlex.join(["trialyard-exec", *flags, "-m", module, *arguments])

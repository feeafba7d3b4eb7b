"""Imported as `nni.runtime.platform.test`: keeps the last result reported outside an experiment."""

import copy
from typing import Any

import nni
from nni.runtime.trial_command_channel.standalone import StandaloneTrialCommandChannel

from trialyard.engine.nni_fixes.hook import Function, wrap

_params: Any = None
_last_metric: str | None = None  # JSON, and its "value" is JSON again


def init_params(params: Any) -> None:
    """Set what `nni.get_next_parameter` gets: a dict with `parameter_id` and `parameters`."""
    global _params
    _params = copy.deepcopy(params)


def get_last_metric() -> dict[str, Any]:
    metric = nni.load(_last_metric)
    return {**metric, "value": nni.load(metric["value"])}


@wrap(StandaloneTrialCommandChannel, "receive_parameter")
def _give_parameters(original: Function, self: Any) -> Any:
    return original(self) if _params is None else _params


@wrap(StandaloneTrialCommandChannel, "send_metric")
def _keep_metric(original: Function, self: Any, **metric: Any) -> None:
    global _last_metric
    _last_metric = nni.dump({**metric, "value": nni.dump(metric["value"])})
    original(self, **metric)

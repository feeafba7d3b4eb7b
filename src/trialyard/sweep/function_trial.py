"""One trial of `trialyard.optimize`. Stored configs name this module and its flags."""

import argparse
import contextlib
import random
import sys
import traceback
from collections.abc import Generator, Mapping
from typing import Any

import nni
import numpy as np

from trialyard.core.objective import SCORE
from trialyard.core.seed import trial_seed
from trialyard.patches.lost_runs import report_if_io_error
from trialyard.sweep import NoMetric, pickling

__preload__ = "trialyard.sweep.pickling:preload"  # for the warm server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("--metric", required=True)
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    flags = parser.parse_args()
    del sys.argv[1:]  # the function may parse them
    job = pickling.load(flags.job)
    parameters = job.space.values(nni.get_next_parameter())
    _seed(trial_seed(flags.seed))
    result = job.function(parameters)
    if isinstance(result, Generator):
        result = _follow(result, flags.metric)
    nni.report_final_result(_report(result, flags.metric))


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _follow(steps: Generator[Any, None, Any], metric: str) -> Any:
    """Report each step. The result is what the generator returns, or else its last step."""
    last = None
    with contextlib.closing(steps):  # so that its `finally` runs, wherever a stop arrives
        while True:
            try:
                last = next(steps)
            except StopIteration as end:
                return last if end.value is None else end.value
            nni.report_intermediate_result(last := _report(last, metric))


def _report(result: Any, metric: str) -> dict[str, Any]:
    given = result if isinstance(result, Mapping) else {metric: result}
    metrics = {str(name): x for name in given if (x := _plain(given[name])) is not None}
    if not isinstance(score := metrics.get(metric), int | float):
        raise NoMetric(
            f"the function must return or yield a number, or a dict with one under {metric!r}; "
            f"it gave {result!r:.200}"
        )
    return metrics | {SCORE: score}


def _plain(value: Any) -> Any:
    """A number or a text. Anything else, such as a model, is no metric."""
    if hasattr(value, "item"):
        with contextlib.suppress(ValueError, RuntimeError):  # it holds several numbers
            value = value.item()
    return value if isinstance(value, int | float | str) else None


if __name__ == "__main__":
    try:
        main()
    except NoMetric as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except Exception as error:
        report_if_io_error(error)
        trace = error.__traceback__
        while trace and trace.tb_next and trace.tb_frame.f_globals is globals():
            trace = trace.tb_next  # the user's own frames come first
        traceback.print_exception(type(error), error, trace)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)

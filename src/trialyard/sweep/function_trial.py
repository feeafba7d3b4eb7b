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
    parser.add_argument("--metric", required=True, action="append", help="the score first")
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    flags = parser.parse_args()
    del sys.argv[1:]  # the function may parse them
    job = pickling.load(flags.job)
    parameters = job.space.values(nni.get_next_parameter())
    _seed(trial_seed(flags.seed))
    result = job.function(parameters)
    if isinstance(result, Generator):
        result = _follow(result, flags.metric[0])
    nni.report_final_result(_report(result, *flags.metric))


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _follow(steps: Generator[Any, None, Any], metric: str) -> Any:
    """Report each step. The result is its last step, with what the generator returns."""
    last = None
    with contextlib.closing(steps):  # so that its `finally` runs, wherever a stop arrives
        while True:
            try:
                last = next(steps)
            except StopIteration as end:
                if isinstance(end.value, Mapping):
                    return {**(last or {}), **end.value}
                return last if end.value is None else {**(last or {}), metric: end.value}
            nni.report_intermediate_result(last := _report(last, metric))


def _report(result: Any, score: str, *others: str) -> dict[str, Any]:
    given = result if isinstance(result, Mapping) else {score: result}
    metrics = {str(name): x for name in given if (x := _plain(given[name])) is not None}
    for name in (score, *others):
        if not isinstance(metrics.get(name), int | float):
            form = "a dict with a number" if others else "a number, or a dict with one"
            raise NoMetric(
                f"the function must return or yield {form} under {name!r}; it gave {result!r:.200}"
            )
    return metrics | {SCORE: metrics[score]}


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

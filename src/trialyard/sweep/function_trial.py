"""One trial of `trialyard.optimize`. Stored configs name this module and its flags."""

import argparse
import contextlib
import itertools
import os
import random
import signal
import sys
import threading
import traceback
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import nni
import numpy as np
import psutil

from trialyard.core.process import current_progress, set_progress, trial_seed
from trialyard.engine.backends.warm.forks import take_next_trial
from trialyard.engine.nni_fixes.reporting import (
    PRUNED,
    encoded_report,
    report_if_io_error,
    send_command,
)
from trialyard.sweep import NoMetric, SearchMustStop
from trialyard.sweep.functions import optuna_trial, pickling
from trialyard.sweep.output.curve import Scorer
from trialyard.sweep.trial_setup import (
    TrialContext,
    output_folder,
    parse_flags,
    scorer_of,
    stopping_the_search,
)

__preload__ = "trialyard.sweep.trial_setup:load_function"  # for the warm server

PRUNING_SECONDS = 2  # of the five that a stopped trial has, so that it can still keep its files
REMEDY = (
    'Save under a relative path, or in the folder that "out": "{trial_dir}" in the space gives.'
)


def main() -> None:
    """Run one trial, and with reused workers each further one that this process is given."""
    flags = parse_flags(*sys.argv[1:])
    del sys.argv[1:]  # the function may parse them
    pickling.mark_as_trial()
    job = pickling.load(flags.words[0])
    pickling.register_definitions(job)
    _run(job, flags)
    while take_next_trial():
        _run(job, flags)


def _run(job: pickling.Job, flags: argparse.Namespace) -> None:
    """Call the function with the next parameters, and report its result."""
    interrupts, scorer = _Interrupts(), scorer_of(flags)
    set_progress(None)
    try:
        with stopping_the_search(), _in_working_copy():
            proposal = nni.get_next_parameter()
            _seed(trial_seed(flags.seed))
            with interrupts:
                if flags.returns:
                    result = _call_objective(job, proposal, flags, scorer, interrupts)
                else:
                    result = job.function(job.space.values(proposal, output_folder()))
                    if isinstance(result, Generator):
                        result = _follow(result, flags, scorer)
                    result = _metrics(result, *flags.metric)
    except Exception as error:
        if not optuna_trial.is_pruning(error):
            raise
        send_command({"type": PRUNED, "reason": str(error)})
        raise KeyboardInterrupt from None
    set_progress(None if interrupts.has_come else 1)  # so a stop from now on costs it nothing
    nni.report_final_result(scorer.result(result))


def _call_objective(
    job: pickling.Job,
    proposal: Mapping[str, Any],
    flags: argparse.Namespace,
    scorer: Scorer,
    interrupts: "_Interrupts",
) -> dict[str, Any]:
    """Call an Optuna objective with its trial, and return its metrics."""
    sequence = itertools.count()

    def send_report(metrics: dict[str, Any], may_stop: bool) -> bool:
        point = scorer.add(_checked_point(metrics, flags))
        marks = {"progress": current_progress(), "is_late": not may_stop or None}
        report = encoded_report("PERIODICAL", next(sequence), point, **marks)
        with interrupts.deferred() if may_stop else contextlib.nullcontext():
            send_command({"type": "metric", "metric": report})
        return interrupts.has_come

    number = int(os.environ.get("NNI_TRIAL_SEQ_ID") or 0)
    goals = list(map(optuna_trial.read_goal, flags.returns))
    trial = optuna_trial.Trial(number, proposal, trial_seed(flags.seed), goals, send_report)
    result = optuna_trial.call(job.function, trial)
    return result | _metrics(result, *flags.metric)


@contextlib.contextmanager
def _in_working_copy() -> Iterator[None]:
    """Work in the trial's copy of the working folder, and keep the files that it saves."""
    if not os.environ.get("NNI_OUTPUT_DIR"):  # it is repeated by hand
        output_folder().mkdir(parents=True, exist_ok=True)
        yield
        return
    context, pid = TrialContext(), os.getpid()
    context.output.mkdir(exist_ok=True)
    os.chdir(context.workspace.folder)

    def stop_writing() -> None:
        """End the whole process, since any of its threads may be waiting to write."""
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
        with contextlib.suppress(SearchMustStop), stopping_the_search():
            context.refuse_shared_writes(REMEDY)
        os._exit(SearchMustStop.exit_code)

    context.guard.on_write(stop_writing)
    try:
        yield
        context.refuse_shared_writes(REMEDY)
    finally:
        if os.getpid() == pid:
            context.keep_files()


class _Interrupts:
    """Notes a SIGINT, since a function may catch it and return an early score."""

    def __init__(self) -> None:
        self.has_come = self._is_deferred = False

    def __enter__(self) -> None:
        signal.signal(signal.SIGINT, self._interrupt)

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    def _interrupt(self, *_: object) -> None:
        self.has_come = True
        if not self._is_deferred:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Hold back a stop that comes within, so that an objective can prune itself."""
        if self.has_come:  # and it has not done so
            raise KeyboardInterrupt
        self._is_deferred = True
        try:
            yield
        finally:
            self._is_deferred = False
        if self.has_come:
            timer = threading.Timer(PRUNING_SECONDS, os.kill, [os.getpid(), signal.SIGINT])
            timer.daemon = True
            timer.start()


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _follow(steps: Generator[Any, None, Any], flags: argparse.Namespace, scorer: Scorer) -> Any:
    """Report each step, and return the last one with what the generator returns."""
    last, metric = None, flags.metric[0]
    with contextlib.closing(steps):  # so that its `finally` runs, wherever a stop arrives
        while True:
            try:
                step = next(steps)
            except StopIteration as end:
                if isinstance(end.value, Mapping):
                    return {**(last or {}), **end.value}
                return last if end.value is None else {**(last or {}), metric: end.value}
            last = _checked_point(step, flags)
            nni.report_intermediate_result(scorer.add(last))


def _checked_point(step: Any, flags: argparse.Namespace) -> dict[str, Any]:
    """Return the metrics of one point of the curve, and set the trial's progress to its own."""
    metrics = _metrics(step, flags.metric[0], *filter(None, [flags.progress]))
    if flags.progress and not 0 <= metrics[flags.progress] <= 1:
        raise SearchMustStop(
            f"progress={flags.progress!r} must be a share from 0 to 1, and was "
            f"{metrics[flags.progress]}"
        )
    set_progress(metrics[flags.progress] if flags.progress else None)
    return metrics


def _metrics(result: Any, score: str, *others: str) -> dict[str, Any]:
    """Return what the function gave as a dict, or raise `NoMetric` if it lacks a metric."""
    given = result if isinstance(result, Mapping) else {score: result}
    metrics = {str(name): x for name in given if (x := _plain(given[name])) is not None}
    for name in (score, *others):
        if not isinstance(metrics.get(name), int | float):
            form = "a dict with a number" if others else "a number, or a dict with one"
            raise NoMetric(
                f"the function must return or yield {form} under {name!r}; it gave {result!r:.200}"
            )
    return metrics


def _plain(value: Any) -> Any:
    """Return a value as a number or a text, or None for anything else, such as a model."""
    if hasattr(value, "item"):
        with contextlib.suppress(ValueError, RuntimeError):  # it holds several numbers
            value = value.item()
    return value if isinstance(value, int | float | str) else None


if __name__ == "__main__":
    try:
        main()
    except (NoMetric, SearchMustStop) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except Exception as error:
        report_if_io_error(error)
        trace, ours = error.__traceback__, (__file__, optuna_trial.__file__)
        while trace and trace.tb_next and trace.tb_frame.f_code.co_filename in ours:
            trace = trace.tb_next  # the user's own frames come first
        traceback.print_exception(type(error), error, trace)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)

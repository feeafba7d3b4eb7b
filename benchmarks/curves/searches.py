"""Each search behind one interface, and the simulator that plays a task's curves to it.

`start(number)` gives a point, `goes_on(number, losses)` judges a trial after a step, and
`end(number, losses, status)` says how it ended.
"""

import datetime
import functools
import math

from benchmarks.curves.tasks import bounds, is_log, is_whole
from trialyard.core.status import Status
from trialyard.search import Assessor, Tuner
from trialyard.search.history import Outcome


def simulate(task, search, steps, workers):
    """The workers take a step each in turn. Returns when each finished run ended, and its loss."""
    running, finished, started = [], [], 0
    for step in range(1, steps + 1):
        while len(running) < workers:
            running.append((started, task.curve(search.start(started)), []))
            started += 1
        number, curve, losses = trial = running.pop(0)
        if not math.isfinite(loss := curve[len(losses)]):
            search.end(number, losses, Status.FAILED)
            continue
        losses.append(loss)
        goes_on = search.goes_on(number, losses)
        if len(losses) == task.steps:
            finished.append((step, loss))
            search.end(number, losses, Status.SUCCEEDED)
        elif goes_on:
            running.append(trial)
        else:
            search.end(number, losses, Status.EARLY_STOPPED)
    return finished


class Trialyard:
    """With the calls that the dispatcher makes. A trial `tells` its progress, or does not."""

    def __init__(self, task, seed, tells=True):
        self.task, self.tells = task, tells
        self.tuner, self.assessor = Tuner("minimize", seed), Assessor("minimize")
        self.tuner.update_search_space(task.space)
        self.points = {}

    def start(self, number):
        self.points[number] = self.tuner.generate_parameters(number)
        self.assessor.observe_start(str(number), self.task.space, self.points[number])
        return self.points[number]

    def goes_on(self, number, losses):
        share = len(losses) / self.task.steps if self.tells else None
        self.assessor.observe_progress(str(number), share, is_late=False)
        return self.assessor.assess_trial(str(number), losses).value

    def end(self, number, losses, status):
        final = losses[-1] if status is Status.SUCCEEDED else None
        self.tuner.observe_trial(number, self.points[number], Outcome(status, losses, final))
        self.assessor.trial_end(str(number), status is Status.SUCCEEDED)


def optuna_point(trial, space):
    def suggest(name, spec):
        draw = trial.suggest_int if is_whole(spec) else trial.suggest_float
        return draw(name, *bounds(spec), log=is_log(spec))

    return {name: suggest(name, spec) for name, spec in space.items()}


class Optuna:
    def __init__(self, sampler, pruner, task, seed):
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        pruners = {
            "hyperband": optuna.pruners.HyperbandPruner(max_resource=task.steps),
            "halving": optuna.pruners.SuccessiveHalvingPruner(1, 3),
            "none": optuna.pruners.NopPruner(),
        }
        self.space, self.trials, self.states = task.space, {}, optuna.trial.TrialState
        self.study = optuna.create_study(
            study_name=f"{task.name}-{seed}",  # which Hyperband hashes to choose brackets
            sampler=getattr(optuna.samplers, sampler)(seed=seed),
            pruner=pruners[pruner],
        )

    def start(self, number):
        self.trials[number] = self.study.ask()
        return optuna_point(self.trials[number], self.space)

    def goes_on(self, number, losses):
        self.trials[number].report(losses[-1], len(losses))
        return not self.trials[number].should_prune()

    def end(self, number, losses, status):
        if status is Status.SUCCEEDED:
            self.study.tell(self.trials[number], losses[-1])
        else:
            state = self.states.FAIL if status is Status.FAILED else self.states.PRUNED
            self.study.tell(self.trials[number], state=state)


class SyneTune:
    def __init__(self, scheduler, task, seed):
        import numpy as np
        from syne_tune import config_space
        from syne_tune.optimizer import baselines

        np.random.seed(seed)
        space = {}
        for name, spec in task.space.items():
            kind = "log" * is_log(spec) + ("randint" if is_whole(spec) else "uniform")
            space[name] = getattr(config_space, kind)(*bounds(spec))
        self.scheduler = getattr(baselines, scheduler)(
            space, "loss", "step", max_t=task.steps, random_seed=seed
        )
        self.trials = {}

    def start(self, number):
        from syne_tune.backend.trial_status import Trial

        point = self.scheduler.suggest().config
        self.trials[number] = Trial(number, point, datetime.datetime.now())
        self.scheduler.on_trial_add(self.trials[number])
        return point

    def goes_on(self, number, losses):
        result = {"loss": losses[-1], "step": len(losses)}
        return self.scheduler.on_trial_result(self.trials[number], result) == "CONTINUE"

    def end(self, number, losses, status):
        if status is Status.FAILED:
            self.scheduler.on_trial_error(self.trials[number])
        else:
            self.scheduler.on_trial_remove(self.trials[number])


SEARCHES = {
    "trialyard": Trialyard,
    "trialyard-without-progress": functools.partial(Trialyard, tells=False),
    "optuna-tpe-hyperband": functools.partial(Optuna, "TPESampler", "hyperband"),
    "optuna-random-halving": functools.partial(Optuna, "RandomSampler", "halving"),
    "syne-tune-asha": functools.partial(SyneTune, "ASHA"),
    "syne-tune-cqr": functools.partial(SyneTune, "ASHACQR"),
    "random": functools.partial(Optuna, "RandomSampler", "none"),
}

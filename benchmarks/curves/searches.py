"""Each search as a function from a task to the best loss that it finishes within each budget.

Ours runs through the manager's state machine and the dispatcher, once for each budget, since it
plans for its time limit. A peer runs once, behind one interface: `start(number)` gives a point,
`goes_on(number, losses)` judges a trial after a step, and `end(number, losses, status)` ends it.
"""

import datetime
import functools
import math

from benchmarks.curves.tasks import bounds, is_log, is_whole
from tests.simulation import ManagedSearch
from trialyard.core.status import Status
from trialyard.search import Assessor, Tuner


def trialyard(task, seed, workers, budgets, knows_budget=True, **options):
    """A budget counts the steps of all workers, so a step takes as many seconds as there are."""

    def train(point):
        return [loss if math.isfinite(loss) else None for loss in task.curve(point)]

    def search(seconds):
        algorithms = Tuner("minimize", seed), Assessor("minimize")
        settings = {"workers": workers, "seconds": seconds, "pace": lambda _: workers}
        return ManagedSearch(task.space, train, *algorithms, **settings, **options)

    best, played = [], search(None)
    for budget in budgets:
        played = (search(budget) if knows_budget else played).run(until=budget)
        best.append(min((trial.final for trial in played.finished), default=math.inf))
    return best


def peer(make, *arguments):
    def search(task, seed, workers, budgets):
        finished = simulate(task, make(*arguments, task, seed), max(budgets), workers)
        found = ([loss for step, loss in finished if step <= budget] for budget in budgets)
        return [min(losses, default=math.inf) for losses in found]

    return search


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
        if len(losses) == len(curve):
            finished.append((step, loss))
            search.end(number, losses, Status.SUCCEEDED)
        elif goes_on:
            running.append(trial)
        else:
            search.end(number, losses, Status.EARLY_STOPPED)
    return finished


def optuna_point(trial, space):
    def suggest(name, spec):
        if spec["_type"] == "choice":
            return trial.suggest_categorical(name, spec["_value"])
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
    "trialyard": trialyard,
    "trialyard-without-limit": functools.partial(trialyard, knows_budget=False),
    "trialyard-without-pauses": functools.partial(trialyard, room=0),
    "trialyard-without-progress": functools.partial(trialyard, tells=False),
    "optuna-tpe-hyperband": peer(Optuna, "TPESampler", "hyperband"),
    "optuna-random-halving": peer(Optuna, "RandomSampler", "halving"),
    "syne-tune-asha": peer(SyneTune, "ASHA"),
    "syne-tune-cqr": peer(SyneTune, "ASHACQR"),
    "random": peer(Optuna, "RandomSampler", "none"),
}

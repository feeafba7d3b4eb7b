"""`trialyard.optimize` with no space, on objectives that were written for Optuna."""

import collections
import contextlib
import copy
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trialyard
from harness import Lab
from trialyard.core.errors import InputError
from trialyard.core.objective import Direction, Goal
from trialyard.core.status import Status
from trialyard.results.experiment import open_experiment
from trialyard.sweep import NoMetric
from trialyard.sweep.functions.optuna_trial import (
    OBJECTS,
    Trial,
    call,
    check_order,
    chosen_objects,
    is_pruning,
)

GOALS = [Goal(Direction.MINIMIZE, "loss"), Goal(Direction.MAXIMIZE, "speed")]
SEARCH = """
    import json, os, signal, sys, trialyard

    class TrialPruned(Exception): pass

    def objective(trial):
        def note(event):
            with open(os.environ["GOT"], "a") as log:
                print(json.dumps([trial.number, event, trial.params], default=str), file=log)

        x = trial.suggest_float("x", -1, 3)
        if trial.number == 3:
            note("crashed")
            os.kill(os.getpid(), signal.SIGSEGV)
        loss = (x - 2) ** 2
        if trial.suggest_categorical("optimizer", ["adam", "sgd"]) == "sgd":
            loss += trial.suggest_float("momentum", 0.1, 0.9, step=0.2) / 10
        loss += trial.suggest_int("below", 0, trial.suggest_int("top", 1, 40)) / 400
        note("asked")
        if trial.number == 4:
            raise TrialPruned("no good")
        trial.set_user_attr("sizes", [1, 2])
        for epoch in range(20):
            trial.report(loss + 1 / (epoch + 1), epoch)
            if trial.should_prune():
                note("pruned")
                raise TrialPruned
        return loss + 0.05

    start = [{"x": 0.25, "optimizer": "sgd"}, {"x": 9, "momentum": 0.7, "optimizer": "sgd"}]
    result = trialyard.optimize(
        objective, minimize="loss", trials=int(sys.argv[1]), seed=0, jobs=2, start=start, name="a"
    )
    print(result.id)
"""


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    """A search in two calls, and what its objective noted that it got."""
    with contextlib.closing(Lab(tmp_path_factory.mktemp("optuna"))) as lab:
        log = tmp_path_factory.mktemp("log") / "got.jsonl"
        lab.env["GOT"] = str(log)
        script = lab.write("search.py", SEARCH)
        first, second = (lab.run("python", script, trials) for trials in (12, 24))
        folder = lab.home / "nni-experiments" / second.stdout.splitlines()[-1]
        notes = list(map(json.loads, log.read_text().splitlines()))
        yield SimpleNamespace(
            lab=lab, first=first, experiment=open_experiment(folder), notes=notes, log=log
        )


def test_the_stored_parameters_are_those_that_the_objective_got(search):
    got = {number: parameters for number, _, parameters in search.notes}
    stored = {trial.number: trial.parameters for trial in search.experiment.trials}
    assert len(stored) == 24
    assert json.dumps(stored, sort_keys=True) == json.dumps(got, sort_keys=True)
    assert list(stored[3]) == ["x"]  # which crashed before it asked for more
    assert all(one["below"] <= one["top"] for one in stored.values() if "top" in one)


def test_the_space_is_learnt_with_its_conditions(search):
    space = search.experiment.space
    assert space["x"] == {"_type": "uniform", "_value": [-1, 3]}
    assert space["momentum"]["_value"] == [0.1, 0.3, 0.5, 0.7, 0.9]
    assert {name: spec["_if"] for name, spec in space.items() if "_if" in spec} == {
        "momentum": {"optimizer": ["sgd"]}
    }


def test_the_first_points_run_and_a_value_out_of_range_is_named(search):
    first, second = (trial.parameters for trial in search.experiment.trials[:2])
    assert (first["x"], first["optimizer"], second["momentum"]) == (0.25, "sgd", 0.7)
    assert "trial 1 did not get x=9 of start[1]" in search.first.stderr


def test_trials_are_pruned_by_the_search_or_by_themselves(search):
    trials = search.experiment.trials
    pruned = [trials[number] for number, event, _ in search.notes if event == "pruned"]
    assert pruned
    assert all(one.status is Status.EARLY_STOPPED and 0 < len(one.curve) < 20 for one in pruned)
    assert (trials[4].status, trials[4].score) == (Status.EARLY_STOPPED, None)
    assert trials[4].message == "Pruned by its objective: no good"
    assert [one.number for one in trials if one.status is Status.FAILED] == [3]


def test_a_result_has_the_objectives_attributes(search):
    best = search.experiment.best()
    assert best.metrics == {"sizes": [1, 2], "loss": best.score, "default": best.score}
    assert len(best.curve) == 20


def test_a_rerun_gets_the_best_trials_values(search):
    search.log.write_text("")
    search.lab.run("trialyard", "rerun", search.experiment.id, "--top", 1, "--seeds", 2)
    again = [json.loads(line)[2] for line in search.log.read_text().splitlines()]
    assert again == [search.experiment.best().parameters] * 2


def test_a_tuple_is_read_in_the_order_of_the_call_and_a_finite_space_ends(lab):
    script = """
        import json, sys, trialyard

        sys.modules["optuna"] = None  # as if it were not installed

        def objective(trial):
            sizes = trial.suggest_categorical("sizes", [(1, 2), (3, 4), (5, 6)])
            trial.set_user_attr("width", sizes[1])
            return 10 * sizes[0], sizes[0]

        result = trialyard.optimize(
            objective, minimize="cost", maximize="gain", require="width <= 4", reuse_workers=True
        )
        assert result.best.parameters == {"sizes": (3, 4)}
        print(json.dumps(sorted(result.trials[["cost", "gain"]].values.tolist())))
    """
    output = lab.run("python", lab.write("search.py", script))
    assert json.loads(output.stdout.splitlines()[-1]) == [[10, 1], [30, 3], [50, 5]]
    assert "read as (cost, gain)" in output.stderr


def test_version_1_of_a_trials_chosen_objects_is_read(request, tmp_path):
    (tmp_path / OBJECTS).write_bytes(request.path.with_name("options-v1.pickle").read_bytes())
    assert chosen_objects(tmp_path) == {"act": (1, 2)}


def trial(proposal=None, seed=0, goals=1, reports=None):
    sent = [] if reports is None else reports
    return Trial(1, proposal or {}, seed, GOALS[:goals], lambda *report: sent.append(report))


@given(
    low=st.integers(-50, 50),
    width=st.integers(0, 10**6),
    step=st.sampled_from([None, 1, 3, 7]),
    proposed=st.none() | st.text() | st.booleans() | st.integers() | st.floats(),
    seed=st.integers(0, 99),
)
def test_any_value_is_one_that_optuna_could_give(low, width, step, proposed, seed):
    width = width if width > 10**5 else width % 50  # a long list of steps is slow to make
    ours = trial(dict.fromkeys("ifl", proposed), seed)
    whole = ours.suggest_int("i", low, low + width, step=step or 1)
    assert type(whole) is int
    assert whole in range(low, low + width + 1, step or 1)
    number = ours.suggest_float("f", low / 10, (low + width) / 10, step=step and step / 10)
    assert type(number) is float
    assert low / 10 <= number <= (low + width) / 10
    assert not step or number == (low + round((10 * number - low) / step) * step) / 10
    assert 1 <= ours.suggest_int("l", 1, 1 + width, log=True) <= 1 + width
    assert ours.suggest_int("i", low, low + width, step=step or 1) == whole
    with pytest.warns(RuntimeWarning, match=f"i keeps its value {whole}"):
        assert ours.suggest_int("i", -99, -98) == whole


def test_a_proposal_is_taken_and_other_values_are_drawn_evenly():
    ours = trial({"a": 1.0, "b": 0.3, "c": True, "d": "ValueError"})
    assert ours.suggest_categorical("a", [0, 1, 2]) == 1
    assert ours.suggest_loguniform("b", np.float32(0.25), 0.3) == 0.3
    assert ours.suggest_categorical("c", [1, 1.0, True]) is True
    assert ours.suggest_categorical("d", [KeyError, ValueError]) is ValueError
    counts = np.bincount([trial(seed=seed).suggest_int("n", 0, 2) for seed in range(900)])
    assert counts.min() > 250
    logs = [trial(seed=seed).suggest_float("x", 1e-4, 1, log=True) for seed in range(900)]
    assert 0.005 < np.median(logs) < 0.02


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda t: t.suggest_float("x", 2, 1), ValueError, "low=2.0 is above high=1.0"),
        (lambda t: t.suggest_float("x", 0, 1, log=True), ValueError, "above 0"),
        (lambda t: t.suggest_float("x", 0, math.inf), ValueError, "finite"),
        (lambda t: t.suggest_int("x", 1, 9, step=2, log=True), ValueError, "step must be 1"),
        (lambda t: t.suggest_categorical("x", []), ValueError, "no choices"),
        (lambda t: t.suggest_int("x", 1, 9) + t.suggest_float("x", 1, 9), ValueError, "now with"),
        (lambda t: t.set_system_attr("a", 1), AttributeError, "Optuna's trial.set_system_attr"),
        (lambda t: t.study.best_value, AttributeError, "Optuna's trial.study.best_value"),
        (lambda t: t["lr"], TypeError, "was given no space"),
        (lambda t: t.report(1, 0), NotImplementedError, "several goals"),
        (lambda t: call(lambda _: 0.5, t), NoMetric, "each of loss, speed"),
        (lambda t: [t.suggest_categorical("x", [x]) for x in (1, True)], ValueError, "other choi"),
    ],
)
def test_what_cannot_work_is_refused_by_name(use, error, message):
    with pytest.raises(error, match=message):
        use(trial(goals=2))


def test_a_step_counts_once_and_optunas_own_types_are_understood():
    ours = trial(reports=(reports := []))
    call(lambda t: [t.report(*one) for one in [(np.float32(3), 0), (9, 0), (2, 1)]] and 0, ours)
    assert [metrics for metrics, _ in reports] == [{"loss": 3}, {"loss": 2}]
    assert ours.study.direction == 1  # Optuna's StudyDirection.MINIMIZE
    pruned = type("TrialPruned", (Exception,), {})
    assert is_pruning(type("Subclass", (pruned,), {})())
    assert not is_pruning(ValueError())


def test_a_trial_may_stop_only_where_it_asks_and_while_its_steps_rise():
    def objective(trial):
        for step, asks in [(0, False), (10, True), (30, False), (31, True), (5, True), (40, True)]:
            copy.deepcopy(trial).report(step, step)
            if asks:
                trial.should_prune()
        trial.report(50, 50)
        raise KeyError

    with pytest.raises(KeyError):
        call(objective, trial(reports=(reports := [])))
    assert [metrics["loss"] for metrics, _ in reports] == [0, 10, 30, 31, 5, 40, 50]
    assert [metrics["loss"] for metrics, may_stop in reports if may_stop] == [10, 31]


def test_an_objective_that_never_asks_whether_to_prune_keeps_every_result(lab):
    script = """
        import json, trialyard

        def objective(trial):
            loss = trial.suggest_float("x", -1, 3) ** 2
            for epoch in range(20):
                trial.report(loss + 1 / (epoch + 1), epoch)
            return loss

        trials = trialyard.optimize(objective, minimize="loss", trials=14, seed=0).trials
        print(json.dumps([[x, s, len(c)] for x, s, c in trials[["x", "score", "curve"]].values]))
    """
    rows = json.loads(lab.run("python", lab.write("search.py", script)).stdout.splitlines()[-1])
    assert [row[1:] for row in rows] == [[x**2, 20] for x, *_ in rows]
    assert len(rows) == 14


def test_a_tuple_whose_names_contradict_the_order_of_the_goals_is_refused():
    def objective(trial):
        flops, acc = trial.suggest_int("n", 1, 9), 0.5
        return flops, acc

    with pytest.raises(InputError, match=r"returns \(flops, acc\).* read as \(accuracy, flops\)"):
        trialyard.optimize(objective, maximize="accuracy", minimize="flops")
    for names in (["flops", "accuracy"], ["cost", "gain"]):
        check_order(objective, [Goal(Direction.MINIMIZE, name) for name in names])
    named = collections.namedtuple("Scores", "speed loss")(speed=1, loss=2)
    assert call(lambda _: named, trial(goals=2)) == {"speed": 1, "loss": 2}


def test_a_chosen_object_is_kept_as_it_was_handed_out(tmp_path, monkeypatch):
    monkeypatch.setenv("NNI_OUTPUT_DIR", str(tmp_path))
    ours = trial()
    ours.suggest_categorical("options", [{"depth": 1}])["fitted"] = True
    ours.suggest_categorical("function", [lambda: 0])
    assert chosen_objects(tmp_path) == {"options": {"depth": 1}}


def test_a_generator_is_told_that_it_needs_a_space():
    def steps(params):
        yield 1

    with pytest.raises(InputError, match="a generator needs a space"):
        trialyard.optimize(steps, minimize="loss")

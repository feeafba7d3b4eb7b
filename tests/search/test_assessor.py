"""The assessor, beside NNI's random tuner so that its own verdicts show."""

import math
import random
import statistics

import pytest
from nni.algorithms.hpo.random_tuner import RandomTuner

from harness import choice
from simulation import Search
from trialyard.search import Assessor, Tuner
from trialyard.search.history import Lengths

SPACE = {"x": {"_type": "uniform", "_value": [0, 1]}}


def search(train, trials=40, mode="maximize", seed=0, **options):
    return Search(SPACE, train, RandomTuner(seed=seed), Assessor(mode), **options).run(trials)


def finishes_the_best(played):
    return max(played.trials, key=lambda trial: trial.script[-1]) in played.finished


def honest(epochs):
    return lambda point: [point["x"] - 1 / (epoch + 1) for epoch in range(epochs)]


@pytest.mark.parametrize(("epochs", "share"), [(3, 0.6), (5, 0.45), (50, 0.25), (400, 0.2)])
def test_it_saves_most_epochs_and_finishes_the_best(epochs, share):
    played = search(honest(epochs))
    assert finishes_the_best(played)
    assert played.epochs < share * 40 * epochs


def test_minimising_mirrors_maximising():
    def falling(point):
        return [{"default": -score} for score in honest(9)(point)]

    lengths = [
        [len(trial.curve) for trial in played.trials]
        for played in (search(honest(9)), search(falling, mode="minimize"))
    ]
    assert lengths[0] == lengths[1]


@pytest.mark.parametrize("early", ["reversed", "noise"])
@pytest.mark.parametrize(("epochs", "misleading"), [(5, 2), (40, 2), (40, 12)])
def test_it_learns_to_wait_out_epochs_that_mislead(epochs, misleading, early):
    def train(point):
        lie = 1 - point["x"] if early == "reversed" else random.Random(point["x"]).random()
        return [lie - 2] * misleading + honest(epochs - misleading)(point)

    places = []  # of the best finished trial, among what all would have scored
    for seed in range(5):
        played = search(train, trials=60, seed=seed)
        finals = sorted((trial.script[-1] for trial in played.trials), reverse=True)
        places.append(finals.index(max(trial.final for trial in played.finished)))
        assert played.epochs < 0.9 * 60 * epochs
    assert statistics.median(places) == 0


@pytest.mark.parametrize("workers", [1, 4])
def test_the_shortest_search_finishes_a_trial(workers):
    played = Search(SPACE, honest(20), Tuner(seed=0), Assessor(), workers=workers).run(trials=4)
    assert finishes_the_best(played)


@pytest.mark.parametrize("epochs", [1, 2, 8])
def test_no_trial_is_stopped_on_its_last_epoch(epochs):
    played = search(honest(epochs))
    assert not played.killed & {trial.id for trial in played.finished}


def test_a_trial_is_not_stopped_for_a_bad_epoch_just_before_its_end():
    def train(point):
        curve = [0.8, 0.83, 0.85, 0.865, 0.87 + point["x"] / 100]
        curve[3] -= 0.04 * (point["x"] > 0.9)
        return curve

    played = search(train)
    assert max(trial.point["x"] for trial in played.trials) > 0.9
    assert finishes_the_best(played)


def test_equal_curves_are_not_stopped():
    assert not search(lambda _: honest(10)({"x": 0.1}), trials=10).killed


def test_a_trial_that_learns_wins_though_those_at_chance_start_ahead_by_a_hair():
    def train(point):
        rate = 0.02 * (point["x"] < 0.05)
        return [0.69 - 0.003 * point["x"] - rate * epoch**0.5 for epoch in range(50)]

    played = search(train, trials=60, mode="minimize")
    learners = [trial for trial in played.trials if trial.point["x"] < 0.05]
    assert min(learners, key=lambda trial: trial.script[-1]) in played.finished
    assert played.epochs < 0.3 * 60 * 50


@pytest.mark.parametrize("epochs", [3, 4, 5, 6, 8, 10, 16, 20, 32])
def test_the_first_trials_are_not_stopped_on_a_last_epoch_that_none_has_passed(epochs):
    assessor = Assessor("maximize")
    for epoch in range(1, epochs + 1):
        assessor.assess_trial("leader", [0.9 - 0.5 / n for n in range(1, epoch + 1)])
        verdict = assessor.assess_trial("other", ([0.95] * (epochs - 1) + [0.0])[:epoch])
    assert verdict.value


def test_flat_curves_that_differ_are_not_taken_for_chance():
    assert finishes_the_best(search(lambda point: [0.5 + 0.3 * point["x"]] * 20, seed=1))


def test_a_slow_start_is_not_stopped_for_trailing_runs_that_will_overfit():
    def train(point):  # as in boosting: the best rate is one of the lowest
        rate = 0.02 * 50 ** point["x"]
        return [math.exp(-rate * step) + 0.004 * rate * step for step in range(1, 51)]

    places = []  # of the best finished trial, among what all would have scored
    for seed in range(5):
        played = search(train, mode="minimize", seed=seed)
        finals = sorted(trial.script[-1] for trial in played.trials)
        places.append(finals.index(min(trial.final for trial in played.finished)))
        assert played.epochs < 0.9 * 40 * 50
    assert statistics.median(places) == 0, places


def test_a_trial_that_diverges_sets_no_standard_and_is_stopped():
    def train(point):
        return [math.inf] * 20 if point["x"] > 0.6 else honest(20)(point)

    played = search(train)
    sound = [trial for trial in played.trials if trial.point["x"] <= 0.6]
    assert max(sound, key=lambda trial: trial.point["x"]) in played.finished
    assert all(len(trial.curve) < 8 for trial in played.trials[10:] if trial not in sound)


def test_longer_recipes_are_not_judged_by_shorter_ones():
    def train(point):  # a schedule over more epochs is behind at each one, and ends better
        epochs = 4 + int(36 * point["x"])
        return [(epoch + 1) / epochs * (1 + point["x"]) / 2 for epoch in range(epochs)]

    assert max(trial.point["x"] for trial in search(train, trials=60).finished) > 0.9


def scheduled(length, final):
    """As under a schedule that stretches with the training."""
    return [0.1 + (final - 0.1) * ((step + 1) / length) ** 0.5 for step in range(length)]


LENGTHS = {
    "epochs": lambda p: p["epochs"],
    "steps": lambda p: p["epochs"] * 640 // p["batch"] // 4 + 1,
    "preset": lambda p: {5: 7, 10: 90, 20: 12, 40: 33}[p["epochs"]],
}


@pytest.mark.parametrize("tells", [True, False])
@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("law", LENGTHS)
@pytest.mark.parametrize("seed", range(3))
def test_the_best_finishes_where_parameters_set_the_length(seed, law, workers, tells):
    space = {"epochs": choice(5, 10, 20, 40), "batch": choice(16, 32, 64), "lr": choice(1, 2, 3)}

    def train(point):
        length = LENGTHS[law](point)
        return scheduled(length, 0.3 + length / 2000 + point["lr"] / 6 - point["batch"] / 1e4)

    played = Search(space, train, Tuner(seed=seed), Assessor(), workers, tells=tells).run()
    assert finishes_the_best(played)
    if tells or law != "preset":
        assert len(played.killed) > len(played.trials) / 4


def test_equal_lengths_settle_nothing_where_two_parameters_cancel():
    def settings(epochs, batch):
        return {("epochs",): epochs, ("batch",): batch}

    by_steps, by_neither = Lengths(), Lengths()
    for lengths in (by_steps, by_neither):
        lengths.add(settings(10, 32), 20)
        lengths.add(settings(20, 64), 20)
        assert lengths.predict(settings(20, 32)) is None
    by_neither.add(settings(20, 32), 20)
    assert by_neither.predict(settings(40, 16)) == 20
    by_steps.add(settings(20, 32), 40)
    by_steps.add(settings(10, 64), 10)
    assert by_steps.predict(settings(40, 16)) == 160


def test_a_metric_tells_the_progress_and_no_trial_stops_within_its_grace():
    def train(point):
        curve = scheduled(point["epochs"], point["x"])
        return [{"default": x, "done": (n + 1) / len(curve)} for n, x in enumerate(curve)]

    space = SPACE | {"epochs": choice(7, 30, 61)}
    assessor = Assessor(grace=0.4, progress="done")
    played = Search(space, train, RandomTuner(seed=0), assessor).run(20)
    shares = [trial.curve[-1]["done"] for trial in played.trials if trial.id in played.killed]
    assert len(shares) > 8
    assert 0.4 <= min(shares) < 0.45


def test_progress_that_starts_over_is_no_share_of_the_whole():
    assessor = Assessor()
    for name, offset in (("first", 0), ("better", 0.02)):
        curve = [score + offset for _ in range(4) for score in scheduled(5, 0.9)]
        for epoch in range(1, 21):
            assessor.observe_progress(name, ((epoch - 1) % 5 + 1) / 5, is_late=False)
            assert assessor.assess_trial(name, curve[:epoch]).value
        assessor.trial_end(name, success=True)


@pytest.mark.parametrize("mark", [{"parameter_id": None}, {"is_late": True}, {}])
def test_neither_a_queued_trial_nor_one_that_has_gone_on_is_stopped(mark):
    played = search(honest(20), trials=3)
    for step in range(10):
        report = {"trial_job_id": "poor", "parameter_id": 7, "type": "PERIODICAL", "value": "-9"}
        played.dispatcher.handle_report_metric_data(report | {"sequence": step} | mark)
    assert ("poor" in played.killed) == (not mark)

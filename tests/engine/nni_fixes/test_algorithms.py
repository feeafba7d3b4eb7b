"""Each of NNI's tuners and assessors works, or is refused with what to use instead."""

import importlib
import json
import math
import random
import statistics
import sys

import numpy as np
import pytest
from nni.algorithms.hpo.random_tuner import RandomTuner
from nni.tools.package_utils import create_builtin_class_instance, get_all_algo_meta

from harness import choice, free_port, wait_for
from simulation import Search
from spies import ECHO, SPY, SPY_ASSESSOR, spied
from trialyard.core.space import contains

pytestmark = pytest.mark.slow

SCRIPT = """
    import nni

    p = nni.get_next_parameter()
    number = nni.get_sequence_id()
    assert number % 5 != 2, "one trial in five fails"
    score = float("nan") if number % 5 == 1 else 0.9 - (p["x"] - 0.3) ** 2 if "x" in p else 0.5
    for epoch in range(4):
        nni.report_intermediate_result(score * (1 - 0.5 ** (epoch + 1)))
    if number % 5 != 4:
        nni.report_final_result(score)
"""
SPACE = {
    "x": {"_type": "uniform", "_value": [0, 1]},
    "rate": {"_type": "loguniform", "_value": [1e-4, 1]},
    "depth": {"_type": "randint", "_value": [1, 4]},
    "width": choice(64, 16, 32),
    "batch": {"_type": "quniform", "_value": [16, 128, 16]},
}
# The settings that bring each one past its random start within a few trials.
WORKING = {
    "TPE": {"tpe_args": {"n_startup_jobs": 4}},
    "Random": {"seed": 1},
    "GridSearch": {},
    "Batch": {},
    "Evolution": {"population_size": 1},
    "PBT": {"population_size": 4},
    "GP": {"cold_start_num": 8, "selection_num_warm_up": 1000},
    "Anneal": {},
    "TPE_legacy": {},
    "Metis": {"cold_start_num": 8, "selection_num_starting_points": 2},
    "DNGO": {"trials_per_update": 6, "num_epochs_per_training": 5, "sample_size": 20},
    "Hyperband": {"R": 9},
    "BOHB": {"max_budget": 3},
    "Medianstop": {},
    "Curvefitting": {"epoch_num": 4, "start_step": 3},
}
BUILT_IN = [meta for meta in get_all_algo_meta() if meta.is_builtin]


def config_for(lab, meta, **settings):
    space = dict(SPACE)
    if meta.name == "Batch":
        space = {"all": choice(*({"x": x / 40} for x in range(40)))}
    elif meta.name == "BOHB":
        del space["batch"], space["rate"]
    elif meta.name == "Metis":
        del space["rate"]
    role = "assessor" if meta.algo_type == "assessor" else "tuner"
    algorithm = {"name": meta.name, "classArgs": WORKING.get(meta.name, {})}
    return lab.config(SCRIPT, space, trialConcurrency=2, **{role: algorithm}, **settings)


def slow_if_seldom_used(meta):
    is_slow = meta.name in ("BOHB", "GP", "Curvefitting", "Evolution", "PBT")
    is_slow |= meta.name in ("Anneal", "TPE_legacy", "Metis", "DNGO")
    return pytest.param(meta, id=meta.name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("meta", list(map(slow_if_seldom_used, BUILT_IN)))
def test_it_finishes_and_resumes_or_is_refused(lab, meta):
    learns_nothing = meta.name in ("Random", "GridSearch", "Batch")
    count = 5 if learns_nothing else {"BOHB": 40, "Curvefitting": 4}.get(meta.name, 14)
    config = config_for(lab, meta, maxTrialNumber=count)
    if meta.name not in WORKING:
        result = lab.run("nnictl", "create", "-c", config, "-p", free_port(), check=False)
        assert result.returncode == 2
        assert f"{meta.name} " in result.stderr
        assert " use " in result.stderr
        assert not lab.processes()
        return

    experiment = lab.start(config)
    assert len(experiment.wait()) == count
    experiment.stop()
    experiment.resume()
    lab.run("nnictl", "update", "trialnum", "--value", count + 2)
    trials = experiment.wait()
    assert len({trial.parameter_id for trial in trials}) == count + 2
    assert [trial.number for trial in trials] == list(range(count + 2))
    if learns_nothing:
        assert len({json.dumps(trial.parameters, sort_keys=True) for trial in trials}) == count + 2
    for point in (trial.parameters for trial in trials if "width" in trial.parameters):
        assert point["width"] in (16, 32, 64)
        assert point["depth"] in (1, 2, 3)
        assert repr(point.get("batch", 16)) in map(repr, range(16, 129, 16))


@pytest.mark.parametrize(
    "name", ["Anneal", "TPE_legacy", "Metis", pytest.param("DNGO", marks=pytest.mark.slow)]
)
def test_an_old_tuner_learns_from_imported_results_and_stays_in_the_space(name):
    space = {
        "x": SPACE["x"],
        "depth": SPACE["depth"],
        "step": {"_type": "quniform", "_value": [1, 3, 1]},
        "batch": SPACE["batch"],
    }
    if name in ("Anneal", "TPE_legacy"):
        space["net"] = choice({"_name": "a", "width": SPACE["width"]}, {"_name": "b"})
        space["shape"] = choice([1, 2], [3], None)
    arguments = {"optimize_mode": "minimize", **WORKING[name]}
    if name == "DNGO":
        arguments |= {"trials_per_update": 30, "num_epochs_per_training": 60}
    tuner = create_builtin_class_instance(name, arguments, "tuners")
    sampler = RandomTuner(seed=0)
    for one in (tuner, tuner, sampler):
        one.update_search_space(space)
    random.seed(0)
    np.random.seed(0)
    if name == "DNGO":
        sys.modules["torch"].manual_seed(0)
        tuner.random_state.seed(0)
    elif name != "Metis":
        tuner.rval.rstate.seed(0)
    points = [sampler.generate_parameters(number) for number in range(30)]
    scores = [round(10 * point["x"]) for point in points[:-1]] + [math.inf]
    tuner.import_data([{"parameter": p, "value": s} for p, s in zip(points, scores, strict=True)])

    if name == "Metis":
        tuner.exploration_probability = 0  # so it gives the point that it expects to be best
    offers = [tuner.generate_parameters(id_) for id_ in range(1 if name == "Metis" else 41)]
    assert all(contains(space, json.loads(json.dumps(offer))) for offer in offers)
    assert statistics.median(offer["x"] for offer in offers) < 0.35


def test_hyperband_promotes_the_best_and_accepts_a_trial_added_by_hand(lab):
    script = """
        import nni

        x = nni.get_next_parameter()["x"]
        nni.report_final_result(float("nan") if nni.get_sequence_id() == 0 else x)
    """
    tuner = {"name": "Hyperband", "classArgs": {"R": 3, "exec_mode": "serial"}}
    experiment = lab.create(script, {"x": SPACE["x"]}, tuner=tuner, maxTrialNumber=4)
    *first_round, promoted = experiment.wait()
    assert promoted.parameters == {"x": max(t.final for t in first_round[1:]), "TRIAL_BUDGET": 3}

    lab.run("nnictl", "update", "trialnum", "--value", 1000)
    experiment.request("POST", "trial-jobs", json={"x": 7}).raise_for_status()
    wait_for(lambda: [7] in [trial.finals for trial in experiment.trials()[:-3]])
    assert experiment.get("check-status")["errors"] == []


def test_a_subclass_of_a_built_in_tuner_survives_stopped_trials(lab):
    lab.write("spy.py", SPY)
    base = "from nni.algorithms.hpo.evolution_tuner import EvolutionTuner"
    lab.write("mine.py", f"{base}\nclass Mine(EvolutionTuner): pass")
    script = "import time, nni; nni.report_intermediate_result(-1); time.sleep(600)"
    settings = {"tuner": {"className": "mine.Mine"}, "assessor": SPY_ASSESSOR, "maxTrialNumber": 3}
    assert [trial.status for trial in lab.create(script, **settings).wait()] == [
        "EARLY_STOPPED"
    ] * 3


def test_a_registered_tuner_may_take_metrics_of_its_own(lab):
    lab.write("spy.py", SPY)
    lab.env.update(PYTHONPATH=str(lab.folder), NNI_CONFIG_DIR=str(lab.home / "nni"))
    meta = lab.write("meta.yml", "{algoType: tuner, builtinName: Spy, className: spy.SpyTuner}")
    lab.run("nnictl", "algo", "register", "--meta", meta)
    script = "import nni; nni.report_final_result({'accuracy': 1, 'latency': 2})"
    lab.create(script, {"own": "format"}, tuner={"name": "Spy"}, maxTrialNumber=1).wait()
    assert wait_for(lambda: spied(lab, "result")) == [[0, {"accuracy": 1, "latency": 2}]]


def test_batch_runs_every_point_added_to_its_list(lab):
    def space(count):
        return {"all": choice(*({"x": x} for x in [0, *range(count)]))}

    experiment = lab.create(ECHO, space(2), tuner={"name": "Batch"})
    experiment.wait()
    lab.run("nnictl", "update", "searchspace", "-f", lab.write("s.json", json.dumps(space(5))))
    assert [trial.final for trial in experiment.wait()] == [0, 0, 1, 2, 3, 4]


@pytest.mark.parametrize("name", ["TpeTuner", "RandomTuner", "GridSearchTuner"])
@pytest.mark.parametrize(
    ("kind", "numbers", "values"),
    [
        ("quniform", [1, 7, 2], {2, 4, 6}),
        ("quniform", [0.5, 3.5, 1], {1, 2, 3}),
        ("qloguniform", [5, 40, 10], {10, 20, 30, 40}),
    ],
)
def test_a_used_up_grid_ends_the_search(name, kind, numbers, values):
    module = importlib.import_module(f"nni.algorithms.hpo.{name[:-5].lower()}_tuner")
    space = {"x": {"_type": kind, "_value": numbers}}
    played = Search(space, lambda point: [point["x"]], getattr(module, name)()).run()
    assert values <= {point["x"] for point in played.points} <= values | set(numbers[:2])

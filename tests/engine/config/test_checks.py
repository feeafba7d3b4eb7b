import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from nni.algorithms.hpo.random_tuner import RandomTuner

from harness import ROOT, choice, free_port
from trialyard.core.errors import InputError
from trialyard.core.space import SHAPES, as_in_space, contains
from trialyard.engine.config.loading import load_config


def spec(kind, *values):
    return {"_type": kind, "_value": list(values)}


def tuner(name, **arguments):
    return {"name": name, "classArgs": arguments}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            {"space": {"x": spec("unifrom", 0, 1)}},
            "x: unknown _type 'unifrom'; did you mean 'uniform'",
        ),
        ({"space": {"x": spec("uniform", 2, 1)}}, "x: low is above high; write [1, 2]"),
        ({"space": {"x": spec("loguniform", 0, 1)}}, "x: loguniform needs bounds above 0"),
        ({"space": {"x": spec("quniform", 0, 1)}}, "needs the numbers [low, high, step]"),
        ({"space": {"x": spec("quniform", 0, 1, 0)}}, "the step must be above 0"),
        ({"space": {"x": spec("randint", 3, 3)}}, "is empty"),
        ({"space": {"x": spec("normal", 0, -1)}}, "sigma"),
        ({"space": {"x": choice()}}, "x: a choice needs a list of options"),
        ({"space": {"x": choice(float("nan"))}}, "not JSON compliant"),
        ({"space": {"x": {"type": "choice", "_value": [1]}}}, "write _type for type"),
        ({"space": {"x": [1, 2]}}, "x: must be a parameter"),
        ({"space": {"x": choice({"y": choice(1)})}}, 'needs a "_name"'),
        ({"space": {"x": choice({"_name": "a", "y": choice()})}}, "x.a.y: a choice needs"),
        ({"space": {"x": choice("a")}, "tuner": tuner("GP")}, "GP takes only numbers"),
        ({"space": {"x": spec("quniform", 0, 4, 2)}, "tuner": tuner("BOHB")}, "use TPE"),
        ({"space": {"x": choice(1), "y": choice(2)}, "tuner": tuner("Batch")}, "Batch cannot use"),
        ({"tuner": tuner("TPEE")}, "tuner.name: unknown tuner 'TPEE'; did you mean 'TPE'"),
        ({"tuner": tuner("Medianstop")}, "unknown tuner"),
        ({"tuner": tuner("TPE", optimize_mode="maximise")}, "did you mean 'maximize'"),
        ({"tuner": tuner("TPE", sead=1)}, "tuner.classArgs.sead: unknown argument; did you mean"),
        ({"tuner": tuner("TPE", tpe_args={"gama": 1})}, "gama"),
        ({"tuner": tuner("Hyperband", exec_mode="parallel")}, "did you mean 'parallelism'"),
        ({"tuner": tuner("Hyperband", eta=1)}, "must be above 1"),
        ({"tuner": {"className": "nowhere.Tuner"}}, "no module 'nowhere'"),
        ({"tuner": None}, "tuner: is missing"),
        ({"assessor": tuner("Medianstop", optimize_mode="minimize")}, "the same direction"),
        ({"tuner": tuner("SMAC")}, "so use GP"),
        ({"space": {"x": spec("loguniform", 1, 2)}, "tuner": tuner("Metis")}, "use TPE"),
        ({"trainingService": [{"platform": "local"}, {"platform": "remote"}]}, "list of platforms"),
        ({"trainingService": {"platform": ["local", "remote"]}}, "list of platforms"),
        (
            {"tuner": tuner("TPE", optimize_mode="minimize"), "assessor": tuner("Curvefitting")},
            "the same direction",
        ),
        ({"maxTrialNumbr": 3}, "did you mean 'maxTrialNumber'"),
        ({"maxTrialNumber": "ten"}, "must be a whole number"),
        ({"trialConcurrency": 0}, "must be at least 1"),
        ({"maxExperimentDuration": "10 min"}, "write 30s, 10m"),
        ({"trialCommand": "python trail.py"}, "there is no trail.py"),
        ({"trialCommand": None}, "trialCommand: is missing"),
        ({"trialCodeDirectory": "nowhere"}, "there is no folder"),
        ({"searchSpaceFile": "gone.json"}, "gone.json: cannot be read"),
        ({"trainingService": {"platform": "locale"}}, "did you mean 'local'"),
        (
            {"trainingService": {"platform": "local", "gpus": 1}},
            "trainingService.gpus: unknown key",
        ),
        (
            {"trialGpuNumber": 999, "trainingService": {"platform": "local", "useActiveGpu": True}},
            "each trial asks for 999, but this machine has",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_mistake_is_one_problem(lab, settings, cause):
    with pytest.raises(InputError) as error:
        load_config(lab.config(**settings))
    lines = [line for line in str(error.value).splitlines() if "warning:" not in line]
    assert cause in lines[-1]
    assert lines[:-1] in ([], ["1 problem"])


def test_a_misspelt_direction_is_not_also_called_unset(lab):
    config = lab.config(
        tuner=tuner("TPE", optimize_mode="maximise"), assessor={"name": "Medianstop"}
    )
    with pytest.raises(InputError, match="did you mean 'maximize'") as error:
        load_config(config)
    assert "is not set" not in str(error.value)


def test_check_and_nnictl_list_the_same_problems_all_at_once(lab):
    lab.write("space.json", '{"a": {"_type": "choise", "_value": [1]}, "b": {"_type": "uniform"}}')
    lab.config(searchSpaceFile="space.json", maxTrialDuration="1 hour", tuner=tuner("TPEE"))
    checked = lab.run("trialyard", "check", "config.yml", check=False)
    created = lab.run("nnictl", "create", "-c", "config.yml", "-p", free_port(), check=False)

    assert (checked.returncode, created.returncode) == (2, 2)
    assert checked.stderr == created.stderr
    assert [line.strip().split(": ")[:2] for line in checked.stderr.splitlines()] == [
        ["error", "4 problems"],
        ["config.yml", "maxTrialDuration"],
        ["config.yml", "tuner.name"],
        ["space.json", "a"],
        ["space.json", "b"],
    ]
    assert not lab.processes()


@pytest.mark.parametrize(
    "settings",
    [
        {"space": {"x": spec("loguniform", "1e-4", "1e-1")}},
        {"space": {"x": choice({"a": 1}, {"a": 2}), "y": choice([1, 2], None)}},
        {"space": {"x": spec("uniform", 1, 1)}},
        {"space": {"group": {"x": choice(1)}, "fixed": 3}, "tuner": tuner("evolution")},
        {"space": {"own": "format"}, "tuner": {"className": "trial.Mine", "classArgs": {"a": 1}}},
        {"tuner": None, "advisor": tuner("Hyperband"), "max_trial_number": 3},
        {"tuner": tuner("Metis")},
        {"trainingService": [{"platform": "local"}]},
        {"trialCommand": "cd elsewhere && python other.py"},
    ],
)
def test_what_stock_nni_runs_is_accepted(lab, settings):
    config, _ = load_config(lab.config(**settings))
    assert config.json()["searchSpace"].keys() == settings.get("space", {"x": 0}).keys()


def test_an_unlikely_setting_is_a_warning_and_the_direction_is_written_down(lab):
    config, warnings = load_config(
        lab.config("", {"x": spec("quniform", 1, 2, 5)}, tuner=tuner("TPE"))
    )
    assert "will minimize" in warnings[0]
    assert "wider than the range" in warnings[1]
    assert config.json()["tuner"]["classArgs"] == {"optimize_mode": "minimize"}


@pytest.mark.parametrize(
    ("assessor", "mode"),
    [(tuner("Medianstop"), "minimize"), (tuner("Curvefitting", epoch_num=9), "maximize")],
)
def test_with_no_direction_tuner_and_assessor_take_the_same_and_say_so(lab, assessor, mode):
    config, [warning] = load_config(lab.config(tuner=tuner("TPE"), assessor=assessor))
    assert warning.endswith(f"both the tuner and the assessor will {mode}")
    assert config.tuner.class_args["optimize_mode"] == mode
    assert config.assessor.class_args.get("optimize_mode", "maximize") == mode


def test_the_hints_for_an_nni_1_config_mend_it(lab):
    lab.write("train.py", "")
    lab.write("search_space.json", '{"x": {"_type": "choice", "_value": [1]}}')
    with pytest.raises(InputError) as error:
        load_config(lab.write("old.yml", "trainingServicePlatform: local"))
    mended = "\n".join(["trainingServicePlatform: local", *re.findall("`(.+)`", str(error.value))])
    assert load_config(lab.write("old.yml", mended))[0].trial_command == "trialyard-exec train.py"

    wrong = mended.replace("TPE", "TPEE").replace("codeDir: .", "codeDir: gone, gpuNum: 999")
    wrong += "\nmaxTrialNum: 0\nmaxExecDuration: long\nmaxTrialNumber: 3"
    with pytest.raises(InputError) as error:
        load_config(lab.write("old.yml", wrong))
    assert set(re.findall(r"^  \S+old.yml: (\S+):", str(error.value), re.MULTILINE)) == {
        *("maxTrialNum", "maxExecDuration", "tuner.builtinTunerName"),
        *("trial.codeDir", "trial.gpuNum", "localConfig.useActiveGpu"),
    }
    assert "maxTrialNumber: is ignored in NNI 1's format; write maxTrialNum" in str(error.value)
    assert "trialGpuNumber" not in str(error.value)


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/*.yml")), ids=lambda path: path.name)
def test_shipped_experiments_are_clean_warm_and_open_with_their_command(path):
    config, warnings = load_config(path)
    assert warnings == []
    assert config.trial_command.startswith("trialyard-exec ")
    assert path.read_text().startswith(f"# nnictl create --config experiments/{path.name}\n")


numbers = st.integers(-3, 20) | st.sampled_from([0.25, 1.5, "2"])
ranges = st.fixed_dictionaries(
    {"_type": st.sampled_from(list(SHAPES)), "_value": st.lists(numbers, min_size=2, max_size=3)}
)
nested = st.builds(
    lambda a, b: choice({"_name": "a", "p": a}, {"_name": "b", "p": b}), ranges, ranges
)


@settings(
    max_examples=80, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(ranges | nested)
def test_a_space_is_refused_or_yields_only_its_own_points(lab, parameter):
    try:
        space = load_config(lab.config("", {"x": parameter}))[0].search_space
    except InputError:
        return
    sampler = RandomTuner(seed=0)
    sampler.update_search_space(space)
    point = as_in_space(space, sampler.generate_parameters(0))
    assert contains(space, point)
    assert not contains(space, {"x": "elsewhere"})
    if parameter["_type"][0] == "q" and all(isinstance(n, int) for n in parameter["_value"]):
        assert type(point["x"]) is int
